"""The run folder: its name, its lock, and the files that are written whole or not at all."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import numpy as np

from common import flags
from common.errors import Failed, Refused

FORMAT_VERSION = 4
# The flags whose defaults or presets changed with each format.
RETUNED = {
    2: {"network", "orthogonal_init", "total_timesteps", "adam_eps"},
    3: {"anneal_lr", "anneal_fraction"},
    4: {"orthogonal_init", "optimizer_eps"},
}
PACKAGES = ("torch", "numpy", "gymnasium", "ale-py", "opencv-python-headless", "vizdoom", "box2d")
RUN_FILES = ("metrics.jsonl", "checkpoints", "model.pt", "result.json")


def script_path(args: flags.Flags) -> Path:
    return Path(sys.modules[type(args).__module__].__file__ or "").resolve()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Whatever happens meanwhile, `path` ends up with all of its old bytes or all of the new."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise Failed(f"cannot write {path}: {error.strerror}; earlier checkpoints are whole") from None


def write(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(data)


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write(path, (json.dumps(content, indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in `path`, or None if there is no such file."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read {path}: {error}") from None
    return content


def check_format(path: Path, content: dict[str, Any]) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise Refused(
            f"{path} has format {content['format_version']}, and this release reads {FORMAT_VERSION}; upgrade it"
        )


def read_config(path: Path, script: str) -> dict[str, Any] | None:
    """The config.json of the run in `path`, if there is one."""
    config = read_json(path / "config.json")
    if config is not None:
        if "format_version" not in config:
            raise Refused(f"--run-dir {path} has a config.json that is not a run's; choose another folder")
        check_format(path, config)
        if config["script"] != script:
            raise Refused(f"--run-dir {path} holds a run of {config['script']}.py; use that script, or another folder")
    return config


def git_commit(script: Path) -> str | None:
    """The commit that the script comes from, marked if there are changes beside it; None outside a repository."""
    commands = (
        ["ls-files", "--error-unmatch", script.name],
        ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
    )
    try:
        answers = [subprocess.run(["git", *c], cwd=script.parent, capture_output=True, check=True) for c in commands]
    except (OSError, subprocess.CalledProcessError):
        return None
    return answers[-1].stdout.decode().strip()


def lock(flag: str, path: Path, name: str = ".lock") -> IO[str]:
    """Make and claim the folder `path`, until the file that is returned is closed or this process ends in any way."""
    try:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        file = (path / name).open("w")
    except OSError as error:
        raise Refused(f"{flag} {path} cannot be written: {error.strerror}; choose another folder") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise Refused(f"{flag} {path} is in use by another process; stop that one, or choose another") from None
    except OSError as error:  # some cluster file systems are mounted without locks
        print(f"{path} cannot be locked ({error.strerror}): take care to start only one run in it")
    return file


def locate(args: flags.Flags) -> Path:
    """--run-dir or, under runs/, the sweep's name for this run or a new one."""
    sweep_run = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
    unique = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    return Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", sweep_run or unique)[-200:])).expanduser()


def first_preset(args: flags.Flags, preset: dict[str, Any]) -> dict[str, Any]:
    """`preset` as it was when this run began, so that the same command resumes it in a later release."""
    if not (config := read_config(locate(args), script_path(args).stem)):
        return preset
    retuned = [name for since, names in RETUNED.items() if since > config["format_version"] for name in names]
    return preset | {name: value for name, value in flags.from_json(type(args), config).items() if name in retuned}


class Folder:
    """Nothing is written before `create`, so input that is refused leaves no trace."""

    def __init__(self, args: flags.Flags, bfloat16: bool) -> None:
        """`bfloat16` is what --precision auto comes to in a new run. A resumed one keeps its first precision."""
        self.args, self.script, self.path = args, script_path(args).stem, locate(args)
        args.run_dir = str(self.path)
        self.lock: IO[str] | None = None
        self.config = read_config(self.path, self.script)
        if args.precision == "auto":
            args.precision = self.config["precision"] if self.config else "bfloat16" if bfloat16 else "float32"
        if self.config:
            self.claim()
            self.refuse_changes(self.config)
        elif taken := [name for name in RUN_FILES if os.path.exists(self.path / name)]:
            raise Refused(f"--run-dir {self.path} has a {taken[0]} and no config.json; choose another folder")

    def claim(self) -> None:
        self.lock = lock("--run-dir", self.path)

    def refuse_changes(self, config: dict[str, Any]) -> None:
        cls, now = type(self.args), flags.to_json(self.args)
        then = flags.to_json(cls(**flags.from_json(cls, config)))
        fixed = [name for name, parts in flags.traits(cls).items() if flags.FREE not in parts]
        if changes := [
            f"{flags.flag(name)} was {then[name]}, not {now[name]}" for name in fixed if then[name] != now[name]
        ]:
            self.release()
            raise Refused(
                f"the run in {self.path} cannot change: {'; '.join(changes)}. Restore that, or use a new --run-dir"
            )

    def create(self) -> dict[str, Any]:
        """Write config.json for a new run. A run that is resumed keeps its first one."""
        if not self.config:
            self.claim()
            if (self.path / "config.json").exists():
                raise Refused(f"--run-dir {self.path} was just taken by another process; choose another folder")
            installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
            self.config = flags.to_json(self.args) | {
                "script": self.script,
                "format_version": FORMAT_VERSION,
                "versions": {"python": sys.version.split()[0], **installed},
                "git_commit": git_commit(script_path(self.args)),
            }
            write_json(self.path / "config.json", self.config)
        return self.config

    def release(self) -> None:
        if self.lock:
            self.lock.close()
