"""Which code made a run: its script and the local modules that it imports, a hash of them, and a copy."""

import ast
import functools
import hashlib
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import flags
from common.run import folder


def script_path(cls: type[flags.Flags]) -> Path:
    """A script that lives in a notebook's cells has no file."""
    return Path(getattr(flags.script_module(cls), "__file__", None) or "notebook").resolve()


def outline(node: Any) -> Any:
    """A syntax tree without its docstrings, and without the empty fields in which versions of Python differ."""
    if isinstance(node, list):
        texts = [n for n in node if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)]
        return [outline(item) for item in node if item not in texts]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: outline(value) for name, value in ast.iter_fields(node) if value is not None}
    return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]


@functools.cache
def analyse(text: bytes) -> tuple[str, list[tuple[int, str]]]:
    """The hash of a module's code, and its imports: how many dots each begins with, and the dotted name."""
    try:
        tree = ast.parse(text)
    except SyntaxError, ValueError:  # a module that is never really imported
        return hashlib.sha256(text).hexdigest(), []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
    return hashlib.sha256(json.dumps(outline(tree), sort_keys=True).encode()).hexdigest(), imports


def module_files(root: Path, name: str) -> Iterator[Path]:
    """The files under `root` that importing this dotted name runs."""
    for word in name.split("."):
        root /= word
        yield from (path for path in (root / "__init__.py", root.with_name(f"{root.name}.py")) if path.is_file())


class Source:
    """`files` has the script and what it imports from beside it or from the current folder, by relative path."""

    def __init__(self, args: flags.Flags) -> None:
        self.script = script_path(type(args))
        self.files = {Path(self.script.name): getattr(args, "script_text", b"")}
        roots = [self.script.parent, Path.cwd()]
        module = args.env_id.rpartition(":")[0]
        wanted = [(roots, name) for _, name in analyse(*self.files.values())[1]] + [(roots, module)] * bool(module)
        while wanted:
            places, name = wanted.pop()
            for path in next(filter(None, (list(module_files(place, name)) for place in places)), []):
                relative = next((path.relative_to(root) for root in roots if path.is_relative_to(root)), None)
                if relative and relative not in self.files:
                    self.files[relative] = path.read_bytes()
                    imports = analyse(self.files[relative])[1]
                    wanted += [([path.parents[dots - 1]] if dots else roots, name) for dots, name in imports]
        hashes = sorted(analyse(text)[0] for text in self.files.values())
        self.hash = hashlib.sha256("".join(hashes).encode()).hexdigest()[:12]

    @functools.cached_property
    def git_commit(self) -> str | None:
        """The commit that the script comes from, marked if there are changes beside it; None outside a repository."""
        commands = (
            ["ls-files", "--error-unmatch", self.script.name],
            ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
        )
        try:
            answers = [
                subprocess.check_output(["git", *c], cwd=self.script.parent, stderr=subprocess.DEVNULL)
                for c in commands
            ]
        except OSError, subprocess.CalledProcessError:
            return None
        return answers[-1].decode().strip()

    def record(self, run_dir: Path, config: dict[str, Any], step: int) -> list[dict[str, Any]]:
        """Note that this code trains the run from `step` on, and return the run's whole history of code."""
        stored: Any = folder.read_json(run_dir / "code.json")
        before = stored or [{"hash": None, "git_commit": config["git_commit"], "from_step": 0}]
        history = [version for version in before if version["from_step"] < step]  # the others' steps were lost
        if history and history[-1]["hash"] == self.hash:
            place = None
        else:
            if history:
                print(f"The code differs from that which trained the first {step:,} steps; code.json records both")
            history.append({"hash": self.hash, "git_commit": self.git_commit, "from_step": step})
            place = run_dir / "source" / (f"from-step-{step}" if step else "")
        if place and history != stored:
            shutil.rmtree(place, ignore_errors=True)
            for relative, text in self.files.items():
                (place / relative).parent.mkdir(parents=True, exist_ok=True)
                (place / relative).write_bytes(text)
        if history != stored:
            folder.write_json(run_dir / "code.json", history)
        return history
