"""Kill each script again and again at random moments, and check that the same command still finishes the run."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tyro

from benchmark import runs

# Frequent checkpoints, so that many kills land in a save.
TASK = (
    "--env-id PongNoFrameskip-v4 --preset fast --no-center-frames --num-envs 4 --max-episode-steps 50 --eval-episodes 2"
)
TASK += " --total-timesteps 2000 --checkpoint-frequency 20 --log-frequency 20 --no-cuda"
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
SCRIPTS = {
    "dqn_per_nstep": "--learning-starts 200 --buffer-size 600",
    "rainbow_atari": "--learning-starts 200 --buffer-size 600",
    "a2c_atari": "",
    "ppo_atari": "--num-steps 5",
    "adqn_async": "--num-workers 2",
    "a3c_async": "--num-workers 2",
}


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def leftovers(session: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(process.pid) == session and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def written(run_dir: Path, pattern: str, since: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return any(path.stat().st_mtime > since for path in run_dir.glob(f"checkpoints/{pattern}"))
    return False


def attempt(words: list[str], run_dir: Path, dice: random.Random | None) -> str | None:
    """Start the command and, given dice, kill it. Returns how and when, or None if it ended by itself."""
    begun = time.time()
    process = runs.start(words, stdout=subprocess.PIPE, start_new_session=True)
    number, when = signal.SIGKILL, "start-up"
    if dice:
        number, when = dice.choice(SIGNALS), dice.choice(["start-up", "training", "a save"])
        while when != "start-up" and process.poll() is None and not written(run_dir, "step-*.pt", begun):
            time.sleep(0.05)
        time.sleep(dice.uniform(0, 5 if when == "start-up" else 0.5))
        while when == "a save" and process.poll() is None and not written(run_dir, "*.tmp", begun):
            time.sleep(0.001)
        process.send_signal(number)
    output, _ = process.communicate(timeout=300)

    allowed = (0, -number, 128 + number) if dice else (0,)
    require(process.returncode in allowed, f"exit status {process.returncode} from {words}\n{output}")
    require("damaged" not in output, output)
    if process.returncode and number != signal.SIGKILL and when != "start-up" and "Finished" not in output:
        require(f"Stopped by {number.name} and saved" in output, f"{number.name} did not save the run\n{output}")
    deadline = time.monotonic() + 10
    while leftovers(process.pid):
        require(time.monotonic() < deadline, f"processes were left behind: {leftovers(process.pid)}")
        time.sleep(0.1)
    return f"{number.name} in {when}" if process.returncode else None


def check_finished(run_dir: Path) -> None:
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    steps = [line["global_step"] for line in lines]
    logs = [line["global_step"] for line in lines if "charts/SPS" in line]
    result = json.loads((run_dir / "result.json").read_text())
    require(steps == sorted(steps) and len(set(logs)) == len(logs), f"steps go back or repeat in {run_dir}")
    require(
        result["global_step"] == steps[-1] >= 2000 and len(result["eval_returns"]) == 2, f"{run_dir} is not finished"
    )


def main(kills: int = 50, scripts: tuple[str, ...] = tuple(SCRIPTS), seed: int = 0) -> None:
    """Kill each script so many times, with SIGKILL, SIGTERM or SIGHUP. When a run finishes, a new one begins."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs would ignore it too
    dice = random.Random(seed)
    for script in scripts:
        tally: collections.Counter[str] = collections.Counter()
        finished = 0
        while tally.total() < kills:
            with tempfile.TemporaryDirectory() as name:
                words = runs.command(f"{script}.py {TASK} {SCRIPTS[script]}", Path(name))
                while how := attempt(words, Path(name), dice if tally.total() < kills else None):
                    tally[how] += 1
                check_finished(Path(name))
                finished += 1
        print(f"{script}: {finished} runs finished through {kills} kills: {dict(sorted(tally.items()))}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
