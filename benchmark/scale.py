"""At full size: a million transitions in the buffer, sixteen workers, and a report on 570 runs. Linux only."""

import itertools
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmark import runs
from benchmark.games import SETS
from benchmark.runs import last_step, wait_for_step

# Random play fills the buffer. A game's last three slots hold no transition, hence the extra 2%.
DQN = "dqn_per_nstep.py --no-cuda --eval-episodes 0 --exploration-fraction 0 --log-frequency 200"
LARGE = f"{DQN} --buffer-size 1020000 --learning-starts 1100000"
SMALL = f"{DQN} --buffer-size 102000 --learning-starts 110000"
RETURN, EVALUATION = "charts/episodic_return", "eval/return_mean"


def gigabytes(process: subprocess.Popen[str], measure: str) -> float:
    """VmRSS is the memory that a process has now, and VmHWM the most that it has had."""
    found = re.search(rf"{measure}:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 / 1e9 if found else 0.0


def fill(folder: Path) -> None:
    """The slow part of `replay`, in which nothing is timed."""
    process = runs.start(runs.command(f"{LARGE} --stop-at 1000000", folder / "large"))
    for step in (10_000, 500_000, 990_000):
        if last_step(folder / "large") < step:
            wait_for_step(process, folder / "large", step)
            print(f"Memory after {step:,} steps: {gigabytes(process, 'VmRSS'):.2f} GB", flush=True)
    runs.finish(process)
    runs.finish(runs.start(runs.command(f"{SMALL} --stop-at 110000", folder / "small")))


def replay(folder: Path, rounds: int = 5) -> None:
    """Memory, disk, stopping, resuming and speed with a million Breakout transitions. The runs are kept in FOLDER."""
    fill(folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        large, small = (shutil.copytree(folder / name, Path(scratch, name)) for name in ("large", "small"))
        process = runs.start(runs.command(LARGE, large))
        print(f"Resume, to the first logged step: {wait_for_step(process, large, 1_000_001):.1f} s")
        wait_for_step(process, large, 1_097_000)
        started = time.perf_counter()
        process.terminate()
        runs.finish(process, 143)
        stopping = time.perf_counter() - started
        print(f"SIGTERM to exit, with {last_step(large) - 1_000_000:,} steps unsaved: {stopping:.1f} s")

        speeds: dict[Path, list[float]] = {large: [], small: []}
        peak = 0.0
        for _ in range(rounds):
            for line, run_dir, warm_up in ((LARGE, large, 1_100_000), (SMALL, small, 110_000)):
                first = max(warm_up, last_step(run_dir)) + 200
                process = runs.start(runs.command(f"{line} --stop-at {first + 1000}", run_dir))
                while process.poll() is None:
                    peak = max(peak, gigabytes(process, "VmHWM"))
                    time.sleep(0.1)
                runs.finish(process)
                speeds[run_dir].append(runs.speed(run_dir, first))
        medians = [statistics.median(values) for values in speeds.values()]
        for label, values, median in zip(("1,000,000", "100,000"), speeds.values(), medians, strict=True):
            print(f"Steps/s with {label} stored: {median:.1f} ({min(values):.1f} to {max(values):.1f})")
        print(f"Ratio: {medians[0] / medians[1]:.3f}")
        print(f"Peak memory, through resuming, training and saving: {peak:.2f} GB")
        print(f"On disk, with five checkpoints: {sum(path.stat().st_size for path in large.rglob('*')) / 1e9:.2f} GB")
        print(f"A save every 100,000 steps costs at most {stopping / (100_000 / medians[0]):.2%} of training time")


def workers() -> None:
    """The time to the first step, and the memory, of the asynchronous scripts' default 16 workers."""
    for script in ("adqn_async.py", "a3c_async.py"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            process = runs.start(runs.command(f"{script} --log-frequency 1", folder))
            seconds = wait_for_step(process, folder, 1)
            wait_for_step(process, folder, 4000)
            memory = sum(member.memory_full_info().pss for member in runs.family(process)) / 1e9
            process.terminate()
            runs.finish(process, 143)
            speed = runs.speed(folder, 1000)
            print(f"{script}: first step after {seconds:.1f} s; {memory:.2f} GB (PSS); {speed:.0f} steps/s")


def report() -> None:
    """The time for a report on 57 games x 5 seeds x 2 variants: one short run's files, stretched to 10M steps.

    They have Dopamine's protocol and evaluation curves, so that every figure is drawn.
    """
    with tempfile.TemporaryDirectory() as name:
        short, root = Path(name, "short"), Path(name, "runs")
        line = "a2c_atari.py --env-id ALE/Pong-v5 --no-terminal-on-life-loss --total-timesteps 80 --eval-episodes 1"
        runs.finish(runs.start(runs.command(f"{line} --max-episode-steps 4", short)))
        config, result = (json.loads((short / file).read_text()) for file in ("config.json", "result.json"))
        result["protocol"]["max_episode_steps"] = 27_000
        episode, losses, evaluation = (runs.rows(short, key)[0] for key in (RETURN, "charts/SPS", EVALUATION))
        rows = []
        for step in range(500, 10_000_001, 500):
            began = dict.fromkeys(("episode/start", "episode/oldest_running"), max(0, step - 8000))
            due = [episode | began | {RETURN: step**0.3}, *[losses] * (step % 1000 == 0)]
            due += [evaluation | {EVALUATION: step**0.3}] * (step % 500_000 == 0)
            rows += [row | {"global_step": step, "wall_seconds": step / 999} for row in due]
        metrics = "".join(json.dumps(row) + "\n" for row in rows)
        (stretched := Path(name, "metrics.jsonl")).write_text(metrics)
        for label, game, seed in itertools.product("AB", SETS["atari57"], range(5)):
            (folder := root / label / game / str(seed)).mkdir(parents=True)
            own = {"exp_name": label, "env_id": f"ALE/{game}-v5", "seed": seed, "total_timesteps": 10**7}
            (folder / "config.json").write_text(json.dumps(config | own))
            ending = {"global_step": 10**7, "eval_returns": [100.0 * seed] * 30, "eval_truncated": 0}
            (folder / "result.json").write_text(json.dumps(result | own | ending))
            (folder / "metrics.jsonl").hardlink_to(stretched)
        seconds = runs.seconds([sys.executable, "-m", "benchmark.report", str(root)], cwd=runs.ROOT)
        print(f"570 runs, {570 * len(metrics) / 1e9:.1f} GB of metrics: {seconds:.1f} s")


if __name__ == "__main__":
    print(runs.machine(), flush=True)
    tyro.extras.subcommand_cli_from_dict({"fill": fill, "replay": replay, "workers": workers, "report": report})
