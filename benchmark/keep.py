"""Keep runs in benchmark/results/: each one's config.json, result.json and thinned curve, and a plot of them all."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import tyro

from benchmark.report import drawing, metrics
from benchmark.report.comparison import Comparison
from benchmark.report.figures import Figures
from benchmark.report.folders import Run, find_runs
from benchmark.report.variants import sort_runs

RESULTS = Path(__file__).parent / "results"
POINTS = 50
SMOOTHING = metrics.Smoothing(share=1 / POINTS, min_episodes=10)


def keep(run_dir: Path, kept: Path) -> None:
    """A point of the curve is the mean step and return of the training episodes of a fiftieth of the run."""
    run = Run(run_dir, *(json.loads((run_dir / name).read_text()) for name in ("config.json", "result.json")))
    columns = metrics.read_metrics(run)
    starts = metrics.place_episodes(columns, run.steps)
    stretches = starts * POINTS // run.steps
    kept.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run_dir / "result.json", kept / "result.json")
    (kept / "config.json").write_text(json.dumps(run.config | {"run_dir": None}, indent=2) + "\n")
    with (kept / "curve.csv").open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["global_step", "mean_score", "games"])
        for stretch in np.unique(stretches[~np.isnan(stretches)]):
            rows = stretches == stretch
            writer.writerow([round(starts[rows].mean()), round(columns[metrics.RETURN][rows].mean(), 3), rows.sum()])


def main(name: str, run_dirs: list[Path], /) -> None:
    """Copy finished runs to benchmark/results/NAME/, and plot all that are there in NAME.png, as the report does."""
    for run_dir in run_dirs:
        keep(run_dir, RESULTS / name / run_dir.name)
    runs, left_out = find_runs(RESULTS / name)
    for run in runs:
        run.label = f"{run.config['script']}, {run.config['preset']}"
    variants, repeats = sort_runs([run for run in runs if not run.flaw()], set(), pool_code=True)
    logs = {run: metrics.read_log(run, SMOOTHING) for run in runs}
    figures = Figures(variants, Comparison([]), logs, SMOOTHING, ())
    for note in [note for _, note in left_out] + repeats + figures.notes:
        print(f"Not plotted: {note}")
    plot = figures.plots["curves-steps"]
    if any(len({run.code for run in variant.runs}) > 1 for variant in variants):
        plot.caption += " Seeds that ran on different versions of the code share a line."
    drawing.save(plot, [variant.name for variant in variants], [RESULTS / f"{name}.png"])


if __name__ == "__main__":
    tyro.cli(main)
