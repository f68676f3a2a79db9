"""The seconds that a user waits outside training: start-up, stopping, resuming, evaluation and video."""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import tyro

from benchmark import runs
from benchmark.runs import seconds


def one_round() -> Iterator[tuple[str, float]]:
    yield "import torch", seconds([sys.executable, "-c", "import torch"])
    for script in ("dqn_per_nstep.py", "a2c_atari.py"):
        yield f"{script} --help", seconds([sys.executable, str(runs.ROOT / script), "--help"])
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for stage in ("first step", "first step of a resumed run"):
                step = runs.last_step(folder) + 1
                process = runs.start(runs.command(f"{script} --log-frequency 1", folder))
                yield f"{script}, {stage}", runs.wait_for_step(process, folder, step)
                started = time.perf_counter()
                process.terminate()
                runs.finish(process, 143)
                yield f"{script}, SIGTERM to exit", time.perf_counter() - started


def main(rounds: int = 5, evaluate: Path | None = None) -> None:
    """Time the waits in turns.

    Args:
        rounds: how often
        evaluate: a finished DQN run; a copy of it is evaluated once without video and once with
    """
    waits: dict[str, list[float]] = {}
    for _ in range(rounds):
        for name, wait in one_round():
            waits.setdefault(name, []).append(wait)
    for flags in ("--eval-only", "--eval-only --capture-video") if evaluate else ():
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(str(evaluate), Path(scratch, "run"), ignore=shutil.ignore_patterns("checkpoints"))
            waits[f"dqn_per_nstep.py {flags}"] = [seconds(runs.command(f"dqn_per_nstep.py {flags}", folder))]
    print(f"{runs.machine()}\n\n| Wait | Median seconds | Min to max |\n|---|---|---|")
    for name, values in waits.items():
        print(f"| {name} | {statistics.median(values):.2f} | {min(values):.2f} to {max(values):.2f} |")


if __name__ == "__main__":
    tyro.cli(main)
