"""The report's command: find the runs, sort them into variants, and write what can be said of them."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from benchmark.report import drawing, formats, method, published, scores_file, tables
from benchmark.report.comparison import Comparison
from benchmark.report.figures import Figures
from benchmark.report.folders import Run, find_runs
from benchmark.report.metrics import Log, Smoothing, read_log, scalar_names
from benchmark.report.variants import Variant, sort_runs
from common.errors import UsageError
from common.run import folder

WRITTEN = ".written"  # lists a report's files, so that the next one in the folder can remove those that it lacks
KINDS = ("png", "pdf")
UNLISTED = [  # what a report from before that list may have left
    *(f"curves-{against}.{kind}" for against in ("steps", "time") for kind in KINDS),
    *("aggregates.csv", "aggregates.tex", "published.tex", "scores.csv", "scores.tex", "method.md", "method.tex"),
]
DOCUMENT = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{amssymb,booktabs,graphicx,longtable}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
\begin{document}
\setlength{\LTcapwidth}{\linewidth}\setlength{\tabcolsep}{4pt}
\footnotesize\raggedright
%s
\end{document}
"""
FIGURE = r"\begin{center}\includegraphics[width=\linewidth,height=0.9\textheight,keepaspectratio]{%s.pdf}\end{center}"


def read_logs(runs: list[Run], smoothing: Smoothing, metrics: Sequence[str]) -> dict[Run, Log]:
    """Refuses a metric that no run has logged as a number."""
    logs = {run: read_log(run, smoothing, metrics) for run in runs}
    for metric in metrics:
        if not any(metric in log.curves or metric in log.per_episode for log in logs.values()):
            one_of_each = {run.label: run for run in runs if not logs[run].damage}.values()
            known = sorted({name for run in one_of_each for name in scalar_names(run) if "/" in name})
            close = difflib.get_close_matches(metric, known, n=1, cutoff=0.75)
            cure = f"did you mean {close[0]}?" if close else f"they have {', '.join(known) or 'no metrics'}"
            raise UsageError(f"--metrics: no run has logged {metric} as a number; {cure}")
    return logs


def text_files(
    variants: list[Variant], comparison: Comparison, logs: dict[Run, Log], figures: Figures, left_out: list[str]
) -> dict[str, str]:
    """By file name. A table without rows has no file."""
    shown = {
        "scores": tables.scores(variants),
        "aggregates": tables.aggregates(comparison),
        "improvement": tables.improvement(comparison),
    }
    shown = {name: table for name, table in shown.items() if len(table.rows) > 1}
    beside = [tables.beside_published(variants, logs, source) for source in published.SOURCES]
    beside = [table for table in beside if len(table.rows) > 1]
    records = {
        "scores": tables.score_records(variants),
        "seeds": tables.seed_records(variants),
        "aggregates": tables.aggregate_records(comparison),
        "improvement": tables.improvement_records(comparison),
        "settings": tables.setting_records(variants),
    }
    files = {f"{name}.tex": formats.latex(table) for name, table in shown.items()}
    files |= {"published.tex": "\n".join(map(formats.latex, beside))} if beside else {}
    files |= {f"{name}.csv": formats.as_csv(rows) for name, rows in records.items() if len(rows) > 1}

    if paragraphs := [method.paragraph(variant, variants) for variant in variants if variant.games and variant.scores]:
        files["method.md"] = "\n\n".join(map(formats.markdown_text, paragraphs)) + "\n"
        files["method.tex"] = "\n\n".join(map(formats.latex_text, paragraphs)) + "\n"

    advice = [note for variant in variants for note in published.advice(variant)]
    notes = tables.truncation_notes(variants) + comparison.notes + figures.notes + advice
    page = ["# Report\n", *map(formats.markdown, [*shown.values(), *beside])]
    body = [rf"\input{{{name.removesuffix('.tex')}}}" for name in files if name.endswith(".tex")]
    for title, lines in ("Left out of the tables", left_out), ("Notes", notes):
        page += [f"## {title}\n", *(f"- {formats.markdown_text(line)}" for line in lines), ""] if lines else []
        body += [rf"\subsection*{{{title}}}", *(rf"{formats.latex_text(line)}.\par" for line in lines)] if lines else []
    body += [FIGURE % stem for stem in figures.plots]
    return files | {"scores.md": "\n".join(page), "report.tex": DOCUMENT % "\n".join(body)}


def clear(out: Path, names: list[str]) -> None:
    """Remove an earlier report's files, which would pass for this one's, and note the `names` of the new ones."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        earlier = (out / WRITTEN).read_text().split() if (out / WRITTEN).exists() else UNLISTED
        for name in earlier if (out / "report.tex").exists() else []:
            (out / Path(name).name).unlink(missing_ok=True)
        (out / WRITTEN).write_text("\n".join(names))
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written: {error.strerror}; choose another folder") from None


def main(
    runs: Path,
    /,
    out: Path | None = None,
    scores: tuple[Path, ...] = (),
    metrics: tuple[str, ...] = (),
    smoothing: float = Smoothing().share,
    min_episodes: int = Smoothing().min_episodes,
    pool_code: bool = False,
) -> int:
    """Write tables, figures and a method paragraph for the runs in a folder.

    Args:
        runs: a run's folder, finished or not, or a folder with run folders anywhere under it
        out: the folder for the report; if None, report/ among the runs
        scores: CSV files of other libraries' scores, with the columns algorithm, game, seed and score
        metrics: more metrics to draw as curves, such as losses/entropy
        smoothing: the fraction of a run's steps that each point of a curve averages
        min_episodes: the fewest training episodes that a point of a curve averages
        pool_code: average runs that different versions of the code made; the method text then says so
    """
    if not 0 <= smoothing <= 1:
        raise UsageError(f"--smoothing must be from 0 to 1, not {smoothing}")
    if min_episodes < 1:
        raise UsageError(f"--min-episodes must be 1 or more, not {min_episodes}")
    if not (root := runs.expanduser().resolve()).is_dir():
        raise UsageError(f"{runs} is not a folder; give a run's folder, or one with runs under it")
    out = (out or root / "report").expanduser()

    found, flawed = find_runs(root)
    variants, repeats = sort_runs(found, {label for label, _ in flawed}, pool_code)
    variants += scores_file.read_variants(scores, variants)
    left_out = [note for _, note in flawed] + repeats
    if not variants:
        raise UsageError("; ".join([f"there is no run that can be read under {runs}", *left_out[:5]]))

    window = Smoothing(smoothing, min_episodes)
    logs = read_logs([run for variant in variants for run in variant.runs], window, metrics)
    comparison = Comparison(variants)
    figures = Figures(variants, comparison, logs, window, metrics)
    files = text_files(variants, comparison, logs, figures, left_out)

    clear(out, [*files, *(f"{stem}.{kind}" for stem in figures.plots for kind in KINDS)])
    for name, text in files.items():
        folder.write(out / name, text.encode(errors="replace"))
    for stem, plot in figures.plots.items():
        drawing.save(plot, [variant.name for variant in variants], [out / f"{stem}.{kind}" for kind in KINDS])
    print(f"{files['scores.md']}\nThe report is in {out}")
    return 0
