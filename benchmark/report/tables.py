"""The report's tables, rounded for reading, and the unrounded rows of its CSV files."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence

from benchmark.report import published
from benchmark.report.comparison import Comparison, Normalised
from benchmark.report.folders import Run
from benchmark.report.formats import Bold, Table, number_format
from benchmark.report.method import count
from benchmark.report.metrics import Log
from benchmark.report.stats import Estimate
from benchmark.report.variants import Variant, direction

Records = list[Sequence[object]]  # the first is the header
INTERVALS = "with 95% stratified bootstrap intervals where there are several seeds"


def mean_and_std(seeds: dict[int, float]) -> tuple[float, float | None]:
    return statistics.fmean(seeds.values()), statistics.stdev(seeds.values()) if len(seeds) > 1 else None


def best[Key](values: dict[Key, float], sign: int) -> set[Key]:
    """The names with the best value, if there is anything to compare."""
    if len(values) < 2 or not sign:
        return set()
    top = max(sign * value for value in values.values())
    return {name for name, value in values.items() if sign * value == top}


def in_bold[Key](cells: dict[Key, str], winners: set[Key], columns: Iterable[Key]) -> list[str]:
    return [Bold(cells[column]) if column in winners else cells.get(column, "") for column in columns]


def with_interval(estimate: Estimate, show: Callable[[float], str]) -> str:
    return show(estimate.value) + (" [{}, {}]".format(*map(show, estimate.interval)) if estimate.interval else "")


def scores(variants: list[Variant]) -> Table:
    """A row for each game and a column for each variant."""
    variants = [variant for variant in variants if variant.scores]
    rows = [["Game", *(variant.name for variant in variants)]]
    for game in sorted({game for variant in variants for game in variant.scores}):
        played = [variant for variant in variants if game in variant.scores]
        means = {variant.name: statistics.fmean(variant.scores[game].values()) for variant in played}
        show, winners, cells = number_format(means.values()), best(means, direction(played, game)), {}
        for variant in played:
            mean, std = mean_and_std(variant.scores[game])
            text = show(mean) + ("" if std is None else f" ± {show(std)}") + f" ({len(variant.scores[game])})"
            text += " †" * any(run.truncated for run in variant.games.get(game, []))
            cells[variant.name] = text
        rows.append([game, *in_bold(cells, winners, (variant.name for variant in variants))])
    caption = "Mean evaluation return over seeds ± its sample standard deviation (number of seeds)."
    if any(isinstance(cell, Bold) for row in rows for cell in row):
        caption += " The best mean of each row is in bold."
    if any(run.truncated for variant in variants for run in variant.runs):
        caption += " †: some evaluation episodes were truncated at the step limit."
    return Table("Scores", caption, rows)


def score_records(variants: list[Variant]) -> Records:
    rows = [(game, v.name, *mean_and_std(seeds), len(seeds)) for v in variants for game, seeds in v.scores.items()]
    return [("game", "variant", "mean", "std", "seeds"), *sorted(rows, key=lambda row: row[:2])]


def seed_records(variants: list[Variant]) -> Records:
    """The first four columns are those that --scores reads."""

    def origin(run: Run) -> tuple[object, ...]:
        length = statistics.fmean(lengths) if (lengths := run.result.get("eval_lengths")) else None
        return run.steps, len(run.returns), length, run.truncated, run.code, str(run.path)

    details = ("steps", "episodes", "mean_length", "truncated", "code", "folder")
    records: Records = [("algorithm", "game", "seed", "score", *details)]
    for variant in variants:
        origins = {(run.game, run.seed): origin(run) for run in variant.runs}
        for game, seeds in sorted(variant.scores.items()):
            for seed, score in sorted(seeds.items()):
                records.append((variant.name, game, seed, score, *origins.get((game, seed), [None] * len(details))))
    return records


def setting_records(variants: list[Variant]) -> Records:
    """Every setting in force, of which the method text names only a few."""
    rows = {
        (variant.name, run.suite, name): json.dumps(value) if isinstance(value, list | dict) else value
        for variant in variants
        for run in variant.runs
        for name, value in run.settings.items()
    }
    return [("variant", "task", "setting", "value"), *((*key, value) for key, value in rows.items())]


def truncation_notes(variants: list[Variant]) -> list[str]:
    return [
        f"{variant.name} on {game}: {cut:,} of {sum(len(run.returns) for run in runs):,} evaluation episodes were "
        f"truncated, at {runs[0].protocol['max_episode_steps']:,} steps"
        for variant in variants
        for game, runs in variant.games.items()
        if (cut := sum(run.truncated or 0 for run in runs))
    ]


def aggregates(comparison: Comparison) -> Table:
    """A row for each statistic and a column for each variant."""
    normalised, found = comparison.normalised, comparison.aggregates
    rows = [["", *found]]
    for kind in dict.fromkeys(kind for estimates in found.values() for kind in estimates):
        values = {name: estimates[kind].value for name, estimates in found.items() if kind in estimates}
        show = number_format(values.values())
        winners = best(values, (-1 if kind == "Optimality gap" else 1) * comparison.same_games)
        cells = {name: with_interval(found[name][kind], show) for name in values}
        rows.append([kind, *in_bold(cells, winners, found)])
    if found:
        rows.append(["Games, seeds", *("{}, {}".format(*shape(scores)) for scores in normalised.values())])
    caption = f"Human-normalised scores in percent, {INTERVALS}. For the optimality gap, lower is better."
    if not comparison.same_games:
        caption += " The variants played different games, so their columns cannot be compared."
    return Table("Human-normalised scores", caption, rows)


def shape(scores: Normalised) -> tuple[int, int]:
    """The numbers of games and of seeds."""
    return len(scores), len(next(iter(scores.values())))


def aggregate_records(comparison: Comparison) -> Records:
    rows = [
        (name, *shape(comparison.normalised[name]), kind, estimate.value, *(estimate.interval or (None, None)))
        for name, estimates in comparison.aggregates.items()
        for kind, estimate in estimates.items()
    ]
    return [("variant", "games", "seeds", "statistic", "value", "low", "high"), *rows]


def improvement(comparison: Comparison) -> Table:
    rows = [
        [variant, baseline, str(games), with_interval(estimate, "{:.2f}".format)]
        for variant, baseline, games, estimate in comparison.shown_improvements
    ]
    caption = (
        f"The probability that a run of X beats a run of Y on a game that both played, {INTERVALS}. "
        "An interval that holds 0.5 shows no difference."
    )
    return Table("Probability of improvement", caption, [["X", "Y", "Games", "P(X beats Y)"], *rows], text_columns=2)


def improvement_records(comparison: Comparison) -> Records:
    """Each pair both ways round."""
    records: Records = [("variant", "baseline", "games", "probability", "low", "high")]
    for variant, baseline, games, (value, interval) in comparison.improvements:
        records.append((variant, baseline, games, value, *(interval or (None, None))))
        mirrored = (1 - interval[1], 1 - interval[0]) if interval else (None, None)
        records.append((baseline, variant, games, 1 - value, *mirrored))
    return records


def beside_published(variants: list[Variant], logs: dict[Run, Log], source: published.Source) -> Table:
    """A row for each game and step, and a column for each variant with the source's protocol and each of its agents."""
    ours: dict[tuple[str, int], dict[str, float]] = {}
    for variant in variants:
        for game, runs in variant.games.items():
            if latest := published.latest_score(runs, logs, source):
                ours.setdefault((game, latest[0]), {})[variant.name] = latest[1]
    theirs = {(game, steps): published.at_step(source, game, steps) for game, steps in ours}
    names = [variant.name for variant in variants if any(variant.name in scores for scores in ours.values())]
    agents = list(dict.fromkeys(agent for points in theirs.values() for agent in points))
    spread = source is published.ATARI_100K

    rows = [["Game", "Steps", *names, *agents]]
    for (game, steps), points in sorted(theirs.items()):
        # By column, since a variant may have the name of a published agent.
        values = {names.index(name): score for name, score in ours[game, steps].items()}
        values |= {len(names) + agents.index(agent): point.score for agent, point in points.items()}
        show, winners = number_format(values.values()), best(values, 1)
        cells = {column: show(value) for column, value in values.items()}
        for agent, point in points.items() if spread else ():
            cells[len(names) + agents.index(agent)] += f" [{show(point.low)}, {show(point.high)}]"
        rows.append([game, f"{steps:,}", *in_bold(cells, winners, range(len(names) + len(agents)))])
    caption = (
        f"The last {count(len(agents), 'column')}: {source.name} ({source.credit}). The steps, sticky actions, starts"
        f"{'' if source.terminal_on_life_loss is None else ' and use of lost lives'} are the same, and every score is "
        f"the mean return of {source.measure}.{' Brackets hold the 5th and 95th percentiles of the runs.' * spread}"
    )
    return Table(f"Beside {source.name}", caption, rows)
