"""What the report's figures show. drawing.py draws them."""

import re
from collections.abc import Sequence

import numpy as np

from benchmark.report import published, stats
from benchmark.report.comparison import Comparison
from benchmark.report.drawing import STEPS, Band, Curves, Intervals
from benchmark.report.folders import Run
from benchmark.report.metrics import EVALUATION, ITERATION, RETURN, Log, Smoothing
from benchmark.report.variants import Variant

STEP, SECONDS, VALUE = range(3)  # the columns of a curve
OVER_SEEDS = "Line: the mean over seeds. Band: min to max."
BOOTSTRAP = "95% stratified bootstrap interval, given several seeds"
Y_LABELS = {RETURN: "Training return", EVALUATION: "Evaluation return"}


def values_at(points: np.ndarray, curves: list[np.ndarray], axis: int = STEP) -> np.ndarray:
    """(seeds, points)."""
    return np.array([np.interp(points, curve[:, axis], curve[:, VALUE]) for curve in curves])


def shared_stretch(curves: list[np.ndarray], axis: int = STEP) -> tuple[float, float]:
    return max(curve[0, axis] for curve in curves), min(curve[-1, axis] for curve in curves)


def band(curves: list[np.ndarray], axis: int = STEP) -> Band:
    """The seeds' mean, min and max, over the stretch that they all cover. If there is none, one point between them."""
    first, last = shared_stretch(curves, axis)
    if first >= last:
        first = last = (first + last) / 2
    points = np.unique(max(curves, key=len)[:, axis].clip(first, last))
    values = values_at(points, curves, axis)
    return Band(points, values.mean(0), values.min(0), values.max(0))


def estimates_band(x: np.ndarray, estimates: list[stats.Estimate]) -> Band:
    return Band(x, *np.array([(value, *(interval or (value, value))) for value, interval in estimates]).T)


class Figures:
    """`plots` by the stem of their file names, and `notes` on what could not be drawn."""

    def __init__(
        self,
        variants: list[Variant],
        comparison: Comparison,
        logs: dict[Run, Log],
        smoothing: Smoothing,
        metrics: Sequence[str],
    ) -> None:
        self.variants, self.comparison, self.logs, self.smoothing = variants, comparison, logs, smoothing
        self.notes = [f"{run.path} is in no curve: {log.damage}" for run, log in logs.items() if log.damage]
        plots: dict[str, Curves | Intervals] = {
            "curves-steps": self.against_steps(RETURN),
            "curves-time": self.against_time(),
        }
        if EVALUATION in metrics or self.has_evaluation_curves():
            plots["curves-eval"] = self.against_steps(EVALUATION)
        for metric in dict.fromkeys(metrics):
            if metric not in Y_LABELS:
                stem = "metric-" + re.sub(r"[^A-Za-z0-9]+", "-", metric).strip("-").lower()
                plots[stem + f"-{len(plots)}" * (stem in plots)] = self.against_steps(metric)
        plots |= {"curves-iqm": self.iqm(), "aggregates": self.aggregates(), "profiles": self.profiles()}
        plots["improvement"] = self.improvement()
        self.plots = {stem: plot for stem, plot in plots.items() if plot.panels}

    def curves(self, runs: list[Run], metric: str) -> list[np.ndarray]:
        """Those of all seeds whose log is whole, or none: a seed with too few episodes has long ones, and is missed."""
        logs = [self.logs[run] for run in runs if not self.logs[run].damage]
        return [log.curves[metric] for log in logs] if all(metric in log.curves for log in logs) else []

    def by_game(self, metric: str) -> dict[str, dict[str, list[np.ndarray]]]:
        found: dict[str, dict[str, list[np.ndarray]]] = {}
        for variant in self.variants:
            for game, runs in variant.games.items():
                if curves := self.curves(runs, metric):
                    found.setdefault(game, {})[variant.name] = curves
        return dict(sorted(found.items()))

    def has_evaluation_curves(self) -> bool:
        """A final evaluation alone is no curve, unless there are published scores to set beside it."""
        several = any(len(log.curves.get(EVALUATION, ())) > 1 for log in self.logs.values())
        return several or bool(self.published(EVALUATION)[0])

    def caption(self, metric: str) -> str:
        share, least = self.smoothing
        if metric.startswith("eval/"):
            return f"{OVER_SEEDS} A point is one evaluation, not smoothed."
        if any(metric in log.per_episode for log in self.logs.values()):
            return f"{OVER_SEEDS} A point averages the episodes of {100 * share:g}% of a run, and at least {least}."
        return f"{OVER_SEEDS} A point averages what was logged in {100 * share:g}% of a run."

    def explain_gaps(self, metric: str) -> None:
        for variant in self.variants:
            logs = {game: [self.logs[run] for run in runs] for game, runs in variant.games.items()}
            gaps = {
                game: min(log.episodes for log in lacking)
                for game, seeds in logs.items()
                if (lacking := [log for log in seeds if not log.damage and metric not in log.curves])
            }
            if not gaps:
                continue
            cause = "a run did not log it"
            if metric == RETURN or any(metric in log.per_episode for game in gaps for log in logs[game]):
                cause = (
                    f"a run has {min(gaps.values())} training episodes that count, and a point needs "
                    f"{self.smoothing.min_episodes} (--min-episodes)"
                )
            self.notes.append(f"{variant.name} has no curve of {metric} on {', '.join(gaps)}: {cause}")

    def against_steps(self, metric: str) -> Curves:
        self.explain_gaps(metric)
        found = self.by_game(metric)
        panels = {game: {name: band(curves) for name, curves in lines.items()} for game, lines in found.items()}
        behind, credit = self.published(metric)
        return Curves(panels, STEPS, Y_LABELS.get(metric, metric), f"{self.caption(metric)} {credit}".strip(), behind)

    def against_time(self) -> Curves:
        timed = [
            (game, name, band(curves, SECONDS))
            for game, lines in self.by_game(RETURN).items()
            for name, curves in lines.items()
            if not any(np.isnan(curve[0, SECONDS]) for curve in curves)
        ]
        longest = max((line.x[-1] for *_, line in timed), default=0)
        unit, seconds = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
        panels: dict[str, dict[str, Band]] = {}
        for game, name, line in timed:
            panels.setdefault(game, {})[name] = line._replace(x=line.x / seconds)
        return Curves(panels, f"Training time ({unit})", Y_LABELS[RETURN], self.caption(RETURN))

    def published(self, metric: str) -> tuple[dict[str, dict[str, Band]], str]:
        """The published curves of this measure, as far as the runs with their protocol went, and their credit."""
        behind: dict[str, dict[str, Band]] = {}
        credits: dict[str, dict[str, None]] = {}  # the variants that have each source's protocol
        evaluated = [source for source in published.SOURCES if source.measure == published.EVALUATED]
        for source in {RETURN: [published.DOPAMINE], EVALUATION: evaluated}.get(metric, []):
            # Dopamine's points are means over an iteration, and stand in its middle. Its first is always in view.
            offset, least = (ITERATION / 2, ITERATION) if source is published.DOPAMINE else (0, 0)
            for variant, (game, runs) in ((one, played) for one in self.variants for played in one.games.items()):
                last = max(least, *(run.steps + offset for run in runs))
                for agent, points in published.matching(runs[0], source).items():
                    shown = np.array([point for point in points if point.steps <= last], float)
                    if len(shown) and shown[-1, 0] > last / 5 and self.curves(runs, metric):
                        line = Band(shown[:, 0] - offset, *shown[:, 1:].T)
                        lines, name = behind.setdefault(game, {}), f"{source.name} {agent}"
                        lines[name] = max(line, lines.get(name, line), key=lambda line: len(line.x))
                        credits.setdefault(f"{source.name} ({source.credit})", {})[variant.name] = None
        text = "; ".join(f"{credit}, with the protocol of {' and '.join(names)}" for credit, names in credits.items())
        marks = f"A marker is the mean of the {ITERATION:,} steps around it, with a bar from min to max."
        marks = marks if metric == RETURN else "A bar, if any, runs from the 5th to the 95th percentile."
        return behind, text and f"Grey: {text}. {marks}"

    def iqm(self) -> Curves:
        """Of evaluations if every run has a curve of them, and else of training returns."""
        variants = [one for one in self.variants if one.games and one.name in self.comparison.normalised]
        evaluated = all(len(self.logs[run].curves.get(EVALUATION, ())) > 1 for one in variants for run in one.runs)
        metric, lines = EVALUATION if evaluated else RETURN, {}
        for variant in variants:
            games = {
                game: self.curves(variant.games[game], metric) for game in self.comparison.normalised[variant.name]
            }
            everyone = [curve for curves in games.values() for curve in curves]
            whole = len(everyone) == sum(len(variant.games[game]) for game in games)
            first, last = shared_stretch(everyone) if whole else (0, 0)
            if first >= last:
                self.notes.append(
                    f"{variant.name} has no IQM curve: no stretch of steps is in the curves of all its runs"
                )
                continue
            points = band(everyone).x if evaluated else np.linspace(first, last, 25)
            scores = np.array([stats.normalise(game, values_at(points, curves)) for game, curves in games.items()])
            lines[variant.name] = estimates_band(
                points, [stats.estimate(stats.iqm, at) for at in scores.transpose(2, 0, 1)]
            )
        smoothed = self.caption(metric).removeprefix(OVER_SEEDS)
        caption = f"Line: the IQM over all runs of the {Y_LABELS[metric].lower()}. Band: its {BOOTSTRAP}.{smoothed}"
        return Curves({"": lines} if lines else {}, STEPS, "IQM human-normalised score (%)", self.warned(caption))

    def aggregates(self) -> Intervals:
        panels: dict[str, dict[str, stats.Estimate]] = {}
        for name, estimates in self.comparison.aggregates.items():
            for kind, estimate in estimates.items():
                panels.setdefault(kind, {})[name] = estimate
        return Intervals(panels, self.warned(f"Human-normalised score (%). Line: the estimate. Bar: its {BOOTSTRAP}."))

    def profiles(self) -> Curves:
        tables = {name: np.array(list(scores.values())) for name, scores in self.comparison.normalised.items()}
        lines = {}
        if tables:
            scores = np.concatenate([table.ravel() for table in tables.values()])
            low, high = min(0, scores.min()), min(scores.max(), max(800, np.percentile(scores, 75)))
            margin = 0.02 * (high - low) or 1
            thresholds = np.linspace(low - margin, high + margin, 150)
            lines = {name: estimates_band(thresholds, stats.profile(one, thresholds)) for name, one in tables.items()}
        caption = self.warned(f"Performance profiles. Line: the fraction of all runs. Band: its {BOOTSTRAP}.")
        return Curves({"": lines} if lines else {}, "Human-normalised score τ (%)", "Runs that score above τ", caption)

    def improvement(self) -> Intervals:
        rows = {f"P({pair.variant} > {pair.baseline})": pair.estimate for pair in self.comparison.shown_improvements}
        caption = f"Line: the probability, for one run of each on a game that both played. Bar: its {BOOTSTRAP}."
        return Intervals({"Probability of improvement": rows} if rows else {}, caption, probabilities=True)

    def warned(self, caption: str) -> str:
        return caption + " The variants played different games." * (not self.comparison.same_games)
