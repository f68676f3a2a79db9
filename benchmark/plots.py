"""Learning curves, fit to print."""

import math
from pathlib import Path
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

Curves = dict[str, dict[str, list[np.ndarray]]]  # by game, then by variant: a curve for each seed

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's
DASHES = ["-", "--", "-.", ":"]  # for print in grey
STYLE = {
    "font.size": 8,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def band(curves: list[np.ndarray], column: int) -> tuple[np.ndarray, np.ndarray]:
    """Points along `column`, over the stretch that every seed covers, and each seed's scores there."""
    first, last = max(curve[0, column] for curve in curves), min(curve[-1, column] for curve in curves)
    points = np.linspace(first, last, 100) if first < last else np.array([first])
    return points, np.array([np.interp(points, curve[:, column], curve[:, 2]) for curve in curves])


def draw(curves: Curves, against: Literal["steps", "time"], paths: list[Path]) -> None:
    """A panel for each game. A line is the mean over seeds, and its band runs from the least to the most."""
    names = list(dict.fromkeys(name for variants in curves.values() for name in variants))
    columns = len(curves) if len(curves) <= 3 else 3 if len(curves) <= 12 else 6
    rows = math.ceil(len(curves) / columns)
    width, height = {1: (5.0, 3.0), 2: (3.4, 2.4), 3: (2.4, 1.9), 6: (1.9, 1.45)}[columns]
    longest = max(curve[-1, 1] for variants in curves.values() for seeds in variants.values() for curve in seeds)
    unit, seconds = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60)

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((width * columns, height * rows + 0.5), layout="constrained")
        lines = {}
        for panel, (game, variants) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, columns, panel)
            for name, seeds in variants.items():
                index = names.index(name)
                colour, dash = COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)]
                points, scores = band(seeds, column=int(against == "time"))
                points = points / seconds if against == "time" else points
                dot = "o" if len(points) == 1 else ""
                (lines[name],) = axes.plot(points, scores.mean(0), color=colour, ls=dash, lw=1.2, marker=dot)
                axes.fill_between(points, scores.min(0), scores.max(0), color=colour, alpha=0.2, lw=0)
            axes.set_title(game, y=1)
            axes.set_xlim(left=0)
            axes.grid(alpha=0.3, lw=0.5)
            axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            if against == "steps":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            if panel > len(curves) - columns:
                axes.set_xlabel("Agent steps" if against == "steps" else f"Training time ({unit})")
            if (panel - 1) % columns == 0:
                axes.set_ylabel("Training score")
        side_by_side = max(1, int(width * columns / (0.6 + 0.065 * max(map(len, names)))))
        figure.legend(lines.values(), list(lines), loc="outside upper center", ncols=side_by_side, frameon=False)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # laying out 57 panels is slow, so it is done once
        for path in paths:
            figure.savefig(path, dpi=200)
