"""Keep runs in benchmark/results/: each one's config.json, result.json and thinned curve, and a plot of them all."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import tyro

from benchmark import plots
from benchmark.collect import read_training

RESULTS = Path(__file__).parent / "results"
POINTS = 50


def keep(run_dir: Path, kept: Path) -> None:
    """A point of the curve is the mean of the training games that ended in a fiftieth of the run."""
    kept.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run_dir / "result.json", kept / "result.json")
    config = json.loads((run_dir / "config.json").read_text()) | {"run_dir": None}
    (kept / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    with (kept / "curve.csv").open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["global_step", "mean_score", "games"])
        for step, _, score, games in read_training(run_dir, POINTS).curve:
            writer.writerow([round(step), round(score, 3), round(games)])


def main(name: str, run_dirs: list[Path], /) -> None:
    """Copy finished runs to benchmark/results/NAME/, and plot all that are there in NAME.png, as the report does."""
    for run_dir in run_dirs:
        keep(run_dir, RESULTS / name / run_dir.name)
    curves: plots.Curves = {}
    for path in sorted((RESULTS / name).glob("*/curve.csv")):
        config = json.loads(path.with_name("config.json").read_text())
        steps, scores, _ = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2).T
        seeds = curves.setdefault(config["env_id"], {}).setdefault(f"{config['script']}, {config['preset']}", [])
        seeds.append(np.array([steps, np.zeros_like(steps), scores]).T)
    plots.draw(curves, "steps", [RESULTS / f"{name}.png"])


if __name__ == "__main__":
    tyro.cli(main)
