"""The scripts travel: copied, from a wheel, and from a git URL."""

import ast
import os
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

from helpers import A3C, DQN, ROOT, each, first_in_ci, read, run, small

PIP = [sys.executable, "-m", "pip", "--quiet"]
SHIPPED = {"command", "games", "grid", "report"}  # of benchmark/
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def imports(*paths):
    """The dotted names that these files import, such as common.errors.UsageError."""
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


@each()
def test_a_script_imports_no_other_and_common_imports_none(script):
    tops = {name.split(".")[0] for name in imports(Path(script.__file__), *ROOT.glob("common/**/*.py"))}
    assert "common" in tops and not [top for top in tops if (ROOT / f"{top}.py").exists() or top == "benchmark"]


def test_the_grid_the_report_and_wandbs_process_do_not_wait_for_torch():
    modules = "benchmark.grid.main, benchmark.report.main, common.run.tracking"
    done = run([sys.executable, "-c", f"import sys, {modules}; print('torch' in sys.modules)"], cwd=ROOT)
    assert done.stdout == "False\n", done.stderr


def test_the_grid_and_the_report_import_no_timing_tool():
    names = imports(
        *(path for name in SHIPPED for end in (".py", "/*.py") for path in ROOT.glob(f"benchmark/{name}{end}"))
    )
    assert {name.split(".")[1] for name in names if name.startswith("benchmark.")} == SHIPPED


@first_in_ci("source", "wheel", "git")
def test_the_installed_command_trains_and_writes_a_copy_that_trains(monkeypatch, source):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "tests", "__pycache__"))
    if source == "wheel":
        assert run([*PIP, "wheel", *OFFLINE, "./source"]).returncode == 0
        (package,) = Path().glob("atari_baselines-*.whl")
        files = [Path(name) for name in zipfile.ZipFile(package).namelist()]
        assert {file.parts[0].split("-")[0] for file in files} == {"atari_baselines"}
        modules = {Path(file.parts[2]).stem for file in files if file.parts[1] == "benchmark" and file.suffix == ".py"}
        assert modules == {"__init__", *SHIPPED}
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
        ):
            assert run(["git", *words], cwd="source").returncode == 0
        package = f"git+{Path('source').resolve().as_uri()}"
    assert run([*PIP, "install", *OFFLINE, "--target", "site", package]).returncode == 0
    shutil.rmtree("source")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    installed, script = "site/bin/atari-baselines", DQN if source == "wheel" else A3C
    words = small(script, "--env-id PongNoFrameskip-v4 --total-timesteps 80 --max-episode-steps 10")
    words += ["--num-envs", "1", "--eval-episodes", "1"]

    assert run([installed, script.__name__, *words]).returncode == 0
    assert (read("run")["global_step"], read("run", "config.json")["git_commit"]) == (80, None)
    copied = run([installed, "copy", script.__name__, "my paper"])
    assert copied.returncode == 0
    if source == "wheel":  # E10: the grid that `copy` suggests, made short
        _, *grid = shlex.split(copied.stdout.splitlines()[-1])
        short = "--no-cuda --hidden-size 16 --total-timesteps 80 --eval-episodes 1 --max-episode-steps 4"
        grid = [f"{word} {short}" if ".py" in word else word for word in grid]
        assert run([installed, *grid, "--seeds", "1"]).returncode == 0
        assert "| Game | mine | original |" in Path("runs/grid/report/scores.md").read_text()
    else:
        assert run([installed, "report", "run", "--out", "out"]).returncode == 0
        assert "| Pong | 0.00 (1) † |" in Path("out/scores.md").read_text()
    assert run([installed, "ppo"]).returncode == 2

    copy = Path("my paper", f"{script.__name__}.py")
    copy.write_text(copy.read_text() + "# my edit\n")
    assert run([installed, "copy", script.__name__, "my paper"]).returncode == 2
    assert copy.read_text().endswith("# my edit\n")
    assert sorted(os.listdir("my paper")) == sorted(["common", copy.name])
    shutil.rmtree("site")
    assert run([sys.executable, copy.name, *words], cwd="my paper").returncode == 0
    assert read("my paper/run")["global_step"] == 80
