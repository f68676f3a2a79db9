"""The scripts travel: copied, from a wheel, and from a git URL."""

import ast
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import A3C, DQN, ROOT, each, read, run, small

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@each()
def test_a_script_imports_no_other_and_common_imports_none(script):
    for path in (Path(script.__file__), *(ROOT / "common").glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            names = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
                if isinstance(node, ast.Import)
                else []
            )
            assert not any((ROOT / f"{name}.py").exists() or name.startswith("benchmark") for name in names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_and_writes_a_copy_that_trains(monkeypatch, source):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "tests", "__pycache__"))
    if source == "wheel":
        assert run([*PIP, "wheel", *OFFLINE, "./source"]).returncode == 0
        (package,) = Path().glob("atari_baselines-*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()} == {"atari_baselines"}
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

    assert run([installed, script.__name__, *words]).returncode == 0
    assert (read("run")["global_step"], read("run", "config.json")["git_commit"]) == (80, None)
    if source == "wheel":
        variant = ["--variant", "a", "a2c_atari --no-cuda --total-timesteps 80 --eval-episodes 1 --max-episode-steps 4"]
        assert run([installed, "grid", *variant, "--games", "Pong", "--seeds", "1"]).returncode == 0
        assert "| Pong | 0.00 (1) |" in Path("runs/grid/report/scores.md").read_text()
    else:
        assert run([installed, script.__name__, *words, "--run-dir", "scored", "--eval-episodes", "1"]).returncode == 0
        assert run([installed, "report", "scored", "--out", "out"]).returncode == 0
        assert "| Pong | 0.00 (1) |" in Path("out/scores.md").read_text()
    assert run([installed, "ppo"]).returncode == 2
    assert run([installed, "copy", script.__name__, "paper"]).returncode == 0

    copy = Path("paper", f"{script.__name__}.py")
    copy.write_text(copy.read_text() + "# my edit\n")
    assert run([installed, "copy", script.__name__, "paper"]).returncode == 2
    assert copy.read_text().endswith("# my edit\n")
    assert sorted(os.listdir("paper")) == sorted(["common", copy.name])
    shutil.rmtree("site")
    assert run([sys.executable, copy.name, *words], cwd="paper").returncode == 0
    assert read("paper/run")["global_step"] == 80
