"""Keep runs in benchmark/results/: each one's config.json, result.json and thinned curve, and a plot of them all."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import tyro

from benchmark import plots
from benchmark.collect import find_runs, read_training, sort_runs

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


def read_curve(kept: Path) -> np.ndarray:
    """As the plots take it: steps, seconds and scores. The seconds are not kept."""
    steps, scores, _ = np.loadtxt(kept / "curve.csv", delimiter=",", skiprows=1, ndmin=2).T
    return np.array([steps, np.zeros_like(steps), scores]).T


def main(name: str, run_dirs: list[Path], /) -> None:
    """Copy finished runs to benchmark/results/NAME/, and plot all that are there in NAME.png, as the report does."""
    for run_dir in run_dirs:
        keep(run_dir, RESULTS / name / run_dir.name)
    runs, left_out = find_runs(RESULTS / name)
    for run in runs:
        run.label = f"{run.result['script']}, {run.config['preset']}"
    variants, repeats = sort_runs(runs, set())
    for note in [note for _, note in left_out] + repeats:
        print(f"Not plotted: {note}")
    curves: plots.Curves = {}
    for variant in variants:
        for seeds in variant.games.values():
            curves.setdefault(seeds[0].result["env_id"], {})[variant.name] = [read_curve(run.path) for run in seeds]
    plots.draw(curves, "steps", [RESULTS / f"{name}.png"])


if __name__ == "__main__":
    tyro.cli(main)
