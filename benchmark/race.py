"""Score against minutes: finished runs of ours, and Stable-Baselines3's DQN given as long as the longest of them."""

import csv
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro
from stable_baselines3 import DQN

from benchmark import runs
from benchmark.peers import sb3
from benchmark.report import drawing, figures, metrics
from benchmark.report.folders import find_runs

SMOOTHING = metrics.Smoothing(share=0.025, min_episodes=1)


def peer_curve(env_id: str, seconds: float) -> np.ndarray:
    """The step, seconds and return of each training episode, on the Zoo's schedule of 10M steps."""
    with tempfile.TemporaryDirectory() as logs:
        policy, envs = sb3.make_envs(env_id, 1, monitor_dir=logs)
        model = DQN(policy, envs, seed=1, device="cpu", **sb3.ZOO_DQN)
        started = time.perf_counter()
        model.learn(10_000_000, callback=lambda *_: time.perf_counter() - started < seconds)
        envs.close()
        returns, frames, times = np.loadtxt(Path(logs, "0.monitor.csv"), delimiter=",", skiprows=2, ndmin=2).T
    return np.array([frames.cumsum() // 4, times, returns]).T


def main(run_dirs: list[Path], /, out: Path) -> None:
    """Train the peer on the game of RUN_DIRS, which are seeds of one command, and write OUT.png and OUT.csv."""
    seeds_of_ours = [run for path in run_dirs for run in find_runs(path.resolve())[0]]
    config = seeds_of_ours[0].config
    ours = [metrics.read_log(run, SMOOTHING).curves[metrics.RETURN] for run in seeds_of_ours]
    curves = {
        f"{config['script']}.py --preset {config['preset']}": ours,
        "Stable-Baselines3 DQN, RL Zoo settings": [peer_curve(config["env_id"], max(run[-1, 1] for run in ours))],
    }
    with Path(f"{out}.csv").open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["system", "run", "global_step", "wall_seconds", "score"])
        for name, seeds in curves.items():
            writer.writerows([name, run, *point] for run, curve in enumerate(seeds) for point in curve.round(1))
    lines = {name: figures.band(seeds, figures.SECONDS) for name, seeds in curves.items()}
    panels = {config["env_id"]: {name: line._replace(x=line.x / 60) for name, line in lines.items()}}
    plot = drawing.Curves(panels, "Training time (minutes)", "Training return", figures.OVER_SEEDS)
    drawing.save(plot, list(lines), [Path(f"{out}.png")])
    print(f"{runs.machine()}; wrote {out}.png")


if __name__ == "__main__":
    tyro.cli(main)
