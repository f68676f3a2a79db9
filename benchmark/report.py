"""From run folders to a paper's tables, curves and method paragraph."""

import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmark import command, formats, method, plots, stats
from benchmark.collect import Run, Training, Variant, find_runs, read_training, sort_runs
from benchmark.formats import Table
from benchmark.games import RANDOM_AND_HUMAN, read_scores
from common import folder, machine
from common.errors import Refused

FIGURES = [f"curves-{against}.{kind}" for against in ("steps", "time") for kind in ("png", "pdf")]
OPTIONAL = [*FIGURES, "aggregates.csv", "aggregates.tex", "published.tex"]
USUAL_PROTOCOL = {"frame_skip": 4, "full_action_space": False, "max_episode_steps": 27_000, "target_return": None}
DOCUMENT = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{amssymb,booktabs,graphicx,longtable}
\begin{document}
\small
%s
\end{document}
"""


def number(value: float) -> str:
    return f"{value:,.2f}" if abs(value) < 10 else f"{value:,.1f}"


def spread(scores: list[float]) -> float | None:
    return statistics.stdev(scores) if len(scores) > 1 else None


def score_tables(variants: list[Variant]) -> tuple[Table, str]:
    """A row for each game and a column for each variant, and the same as CSV, unrounded."""
    scores = {(game, v.name): [run.score for run in runs] for v in variants for game, runs in v.games.items()}
    games, names = sorted({game for game, _ in scores}), list(dict.fromkeys(variant.name for variant in variants))

    def cell(values: list[float]) -> str:
        deviation = "" if (std := spread(values)) is None else f" ± {number(std)}"
        return f"{number(statistics.fmean(values))}{deviation} ({len(values)})" if values else ""

    rows = [["Game", *names], *([game, *(cell(scores.get((game, name), [])) for name in names)] for game in games)]
    caption = "Mean evaluation score over seeds ± its sample standard deviation (number of seeds)."
    records = [(*key, statistics.fmean(values), spread(values), len(values)) for key, values in sorted(scores.items())]
    return Table("Scores", caption, rows), formats.as_csv([("game", "variant", "mean", "std", "seeds"), *records])


def aggregate_tables(variants: list[Variant]) -> tuple[Table, str, list[str]]:
    """The table, its CSV, and why any variant has no row."""
    found, notes = [], []
    for variant in variants:
        scores = {game: [run.score for run in runs] for game, runs in variant.games.items() if game in RANDOM_AND_HUMAN}
        seeds = {len(values) for values in scores.values()}
        if scores and (len(seeds) > 1 or not variant.whole):
            cause = "its games have unequal numbers of seeds" if variant.whole else "some of its runs do not count"
            notes.append(f"{variant.name} has no human-normalised scores, because {cause}")
        elif scores:
            found.append((variant.name, len(scores), seeds.pop(), stats.aggregates(scores)))

    def cell(estimate: stats.Estimate | None) -> str:
        interval = " [{:,.1f}, {:,.1f}]".format(*estimate.interval) if estimate and estimate.interval else ""
        return f"{estimate.value:,.1f}{interval}" if estimate else ""

    kinds = list(dict.fromkeys(kind for *_, estimates in found for kind in estimates))
    rows = [[name, str(games), str(seeds), *(cell(got.get(k)) for k in kinds)] for name, games, seeds, got in found]
    caption = "Human-normalised scores in percent, with 95% stratified bootstrap intervals if there are several seeds."
    if len({frozenset(RANDOM_AND_HUMAN.keys() & variant.games) for variant in variants} - {frozenset()}) > 1:
        caption += " The variants played different games, so their rows cannot be compared."
    records = [
        (name, games, seeds, kind, estimate.value, *(estimate.interval or (None, None)))
        for name, games, seeds, estimates in found
        for kind, estimate in estimates.items()
    ]
    csv = formats.as_csv([("variant", "games", "seeds", "statistic", "value", "low", "high"), *records])
    return Table("Human-normalised scores", caption, [["Variant", "Games", "Seeds", *kinds], *rows]), csv, notes


def same_protocol(run: Run, published: dict[str, str]) -> bool:
    settings = run.settings
    return (
        (run.steps, settings.get("sticky_actions")) == (int(published["steps"]), float(published["sticky_actions"]))
        and published["life_loss"] in ("", str(settings.get("terminal_on_life_loss")))
        and all(settings.get(name, usual) == usual for name, usual in USUAL_PROTOCOL.items())
    )


def published_table(variants: list[Variant], training: dict[Path, Training]) -> Table:
    """Ours is measured as the published score was."""
    rows, sources = [], {}
    for published in read_scores("published.csv"):
        for variant in variants:
            runs = variant.games.get(published["game"], [])
            if runs and same_protocol(runs[0], published):
                measures = {
                    "evaluation": [run.score for run in runs],
                    "training, at the end": [run.result["train_return_last100"] for run in runs],
                    "training, last 250,000 steps": [training[run.path].late_score for run in runs],
                }
                if None not in (ours := measures[published["measure"]]):
                    system = f"{published['system']} {published['algorithm']}"
                    figures = number(statistics.fmean(ours)), number(float(published["score"]))
                    rows.append([published["game"], variant.name, system, published["measure"], *figures])
                    sources[published["system"]] = re.sub(r"(/\S+) .*| as transcribed.*", r"\1", published["source"])
    caption = (
        "Published scores with the same steps, sticky actions and, where it is known, use of lost lives. Sources: "
    )
    caption += "; ".join(f"{system}, {source}" for system, source in sources.items())
    header = ["Game", "Variant", "Beside", "Games that are scored", "Ours", "Published"]
    return Table("Published scores", caption + ".", [header, *sorted(rows)], text_columns=4)


def read_and_plot(variants: list[Variant], out: Path) -> dict[Path, Training]:
    """The slow part, shared among the cores."""
    paths = [run.path for variant in variants for run in variant.runs]
    with ProcessPoolExecutor(min(machine.usable_cores(), len(paths), 8), get_context("spawn")) as pool:
        training = dict(zip(paths, pool.map(read_training, paths), strict=True))
        curves: plots.Curves = {}
        for variant in variants:
            for game, runs in variant.games.items():
                if all(len(training[run.path].curve) for run in runs):
                    curves.setdefault(game, {})[variant.name] = [training[run.path].curve for run in runs]
        if curves := dict(sorted(curves.items())):
            files = [out / name for name in FIGURES]
            list(pool.map(plots.draw, [curves, curves], ["steps", "time"], [files[:2], files[2:]]))
    return training


def main(runs: Path, /, out: Path | None = None) -> int:
    """Write tables, learning curves and a method paragraph for the runs in a folder.

    Args:
        runs: a folder with run folders anywhere under it
        out: the folder for the report; if None, report/ among the runs
    """
    root = runs.expanduser().resolve()
    out = (out or root / "report").expanduser()
    found, left_out = find_runs(root)
    variants, repeats = sort_runs(found, {label for label, _ in left_out})
    notes = [note for _, note in left_out] + repeats
    if not variants:
        raise Refused("; ".join([f"there is no finished run with evaluation games under {runs}", *notes[:5]]))
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in OPTIONAL:  # an earlier report's would pass for this one's
            (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise Refused(f"--out {out} cannot be written: {error.strerror}; choose another folder") from None

    training = read_and_plot(variants, out)
    scores, scores_csv = score_tables(variants)
    aggregates, aggregates_csv, withheld = aggregate_tables(variants)
    notes += withheld
    tables = {"scores": scores, "aggregates": aggregates, "published": published_table(variants, training)}
    tables = {name: table for name, table in tables.items() if len(table.rows) > 1}
    paragraphs = [method.paragraph(variant) for variant in variants]

    page = ["# Report\n", *map(formats.markdown, tables.values())]
    page += ["## Left out\n", *(f"- {formats.markdown_text(note)}" for note in notes), ""] if notes else []
    body = [rf"\input{{{name}}}" for name in (*tables, "method")]
    body += [rf"\par\textbf{{Left out:}} {formats.latex_text(note)}." for note in notes]
    figure = r"\begin{center}\includegraphics[width=\linewidth,height=0.95\textheight,keepaspectratio]{%s}\end{center}"
    body += [figure % name for name in FIGURES if name.endswith("pdf") and (out / name).exists()]
    files = {f"{name}.tex": formats.latex(table) for name, table in tables.items()} | {
        "scores.md": "\n".join(page),
        "scores.csv": scores_csv,
        "method.md": "\n\n".join(map(formats.markdown_text, paragraphs)) + "\n",
        "method.tex": "\n\n".join(map(formats.latex_text, paragraphs)) + "\n",
        "report.tex": DOCUMENT % "\n".join(body),
    }
    if "aggregates" in tables:
        files["aggregates.csv"] = aggregates_csv
    for name, text in files.items():
        folder.write(out / name, text.encode())
    print(f"{files['scores.md']}\nThe report is in {out}")
    return 0


if __name__ == "__main__":
    command.run(main)
