"""Running a script as a user does, and reading what it leaves."""

import contextlib
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent


def command(line: str, run_dir: Path, checkout: Path = ROOT) -> list[str]:
    """`line` is a script's file name and its flags."""
    script, *flags = shlex.split(line)
    return [sys.executable, str(checkout / script), *flags, "--run-dir", str(run_dir)]


def start(words: list[str], cores: int | None = None, **options: Any) -> subprocess.Popen[str]:
    """Start a process that prints only its errors, on so many of the cores."""
    if cores:
        options["preexec_fn"] = lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    options.setdefault("stdout", subprocess.DEVNULL)
    return subprocess.Popen(words, text=True, **options)


def finish(process: subprocess.Popen[str], status: int = 0) -> str:
    output, _ = process.communicate()
    if process.returncode != status:
        sys.exit(f"exit status {process.returncode}, not {status}, from {process.args!s}\n{output or ''}")
    return output


def seconds(words: list[str], **options: Any) -> float:
    """The time that a command takes."""
    started = time.perf_counter()
    finish(start(words, **options))
    return time.perf_counter() - started


def rows(run_dir: Path, key: str = "global_step") -> list[dict[str, float]]:
    """The whole lines of metrics.jsonl that have this key."""
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if f'"{key}"' in line]


def last_step(run_dir: Path) -> int:
    path = run_dir / "metrics.jsonl"
    if not path.exists():
        return 0
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 2000))
        return int([0, *re.findall(rb'"global_step": (\d+),', file.read())][-1])


def wait_for_step(process: subprocess.Popen[str], run_dir: Path, step: int) -> float:
    """Seconds until the run has logged this step."""
    started = time.perf_counter()
    while last_step(run_dir) < step:
        if process.poll() is not None:
            sys.exit(f"exit status {process.returncode}, too early, from {process.args!s}")
        time.sleep(0.05)
    return time.perf_counter() - started


def speed(run_dir: Path, after: int) -> float:
    """Steps a second, from the first log at or past this step to the last."""
    first, *_, last = (row for row in rows(run_dir, "charts/SPS") if row["global_step"] >= after)
    return (last["global_step"] - first["global_step"]) / (last["wall_seconds"] - first["wall_seconds"])


def family(process: subprocess.Popen[str]) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    facts = (
        {
            key.strip(): value.strip()
            for key, _, value in (line.partition(":") for line in cpuinfo.read_text().splitlines())
        }
        if cpuinfo.exists()
        else {}
    )
    name = f"{facts['model name']} (family {facts['cpu family']})" if "cpu family" in facts else platform.machine()
    return f"{name}, {psutil.cpu_count()} cores, Python {platform.python_version()}"
