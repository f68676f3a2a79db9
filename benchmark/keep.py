"""Keep runs in benchmark/results/: each one's config.json, result.json and thinned curve, and a plot of them all."""

import csv
import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import tyro

from benchmark import runs

RESULTS = Path(__file__).parent / "results"
POINTS = 50


def keep(run_dir: Path, kept: Path) -> None:
    """A point of the curve is the mean score of the training games that ended in a fiftieth of the run."""
    kept.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run_dir / "result.json", kept / "result.json")
    config = json.loads((run_dir / "config.json").read_text()) | {"run_dir": None}
    (kept / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    games = np.array(
        [(row["global_step"], row["charts/episodic_return"]) for row in runs.rows(run_dir, "charts/episodic_return")]
    )
    bins = np.ceil(games[:, 0] / games[-1, 0] * POINTS)
    with (kept / "curve.csv").open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["global_step", "mean_score", "games"])
        for steps, scores in (games[bins == point].T for point in np.unique(bins)):
            writer.writerow([int(steps[-1]), round(scores.mean(), 3), len(scores)])


def main(name: str, run_dirs: list[Path], /) -> None:
    """Copy finished runs to benchmark/results/NAME/, and plot all that are there in NAME.png."""
    for run_dir in run_dirs:
        keep(run_dir, RESULTS / name / run_dir.name)
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for path in sorted((RESULTS / name).glob("*/curve.csv")):
        steps, scores, _ = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2).T
        axes.plot(steps / 1000, scores, label=path.parent.name)
        axes.set_title(json.loads(path.with_name("result.json").read_text())["env_id"])
    axes.set(xlabel="agent steps (thousands)", ylabel="training score")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(RESULTS / f"{name}.png", dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
