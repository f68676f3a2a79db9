"""Score for a minute: how much of what Dopamine's QR-DQN learns in a million steps these runs learnt, and how soon."""

import dataclasses
import statistics
from pathlib import Path

import numpy as np

from benchmark import command
from benchmark.games import RANDOM_AND_HUMAN
from benchmark.report import drawing, figures, formats, metrics, published
from benchmark.report.folders import Run, find_runs
from benchmark.report.variants import Variant, sort_runs
from common.errors import UsageError

STEPS = 1_000_000
SMOOTHING = metrics.Smoothing(share=0.1, min_episodes=10)


def share[Score: (float, np.ndarray)](game: str, score: Score) -> Score:
    """0 for random play, and 1 for QR-DQN."""
    random, _ = RANDOM_AND_HUMAN[game]
    return (score - random) / (published.at_step(published.DOPAMINE, game, STEPS)["QR-DQN"].score - random)


def check(run: Run) -> None:
    """What an agent learns from is its own affair, but the game must be Dopamine's."""
    if (published.DOPAMINE.name, run.game) not in published.POINTS:
        raise UsageError(f"{run.path} has no share: Dopamine has no curve of {run.game}")
    if changes := published.changes_needed(run, dataclasses.replace(published.DOPAMINE, terminal_on_life_loss=None)):
        raise UsageError(f"{run.path} has no share: it needs {', '.join(changes)}")


def mean_share(variant: Variant) -> float:
    """Over games, of each one's mean over seeds."""
    return statistics.fmean(share(game, statistics.fmean(seeds.values())) for game, seeds in variant.scores.items())


def minutes(variant: Variant) -> float:
    return statistics.fmean(run.result["train_seconds"] for run in variant.runs) / 60


def curve(variant: Variant) -> drawing.Band:
    """The mean share of training returns, then of the final evaluations. Steps count as evenly spaced in time."""
    logs = {run: metrics.read_log(run, SMOOTHING) for run in variant.runs}
    steps = np.array([])
    by_game = []
    if all(metrics.RETURN in log.curves for log in logs.values()):
        steps = figures.band([log.curves[metrics.RETURN] for log in logs.values()]).x
        for game, runs in variant.games.items():
            returns = figures.values_at(steps, [logs[run].curves[metrics.RETURN] for run in runs])
            by_game.append(share(game, returns.mean(axis=0)))
    x = np.append(steps / variant.runs[0].steps, 1) * minutes(variant)
    y = np.append(np.mean(by_game or [[]], axis=0), mean_share(variant))
    return drawing.Band(x, y, y, y)


def main(runs: Path, /, out: Path) -> None:
    """Print the share of each run under RUNS, and plot each variant's mean share against minutes in the file OUT."""
    found, left_out = find_runs(runs.resolve())
    if left_out or not found:
        raise UsageError("; ".join(note for _, note in left_out) or f"{runs} holds no runs")
    for run in found:
        check(run)
    variants, repeats = sort_runs(found, set())
    games = sorted({run.game for run in found})
    if gaps := [f"{one.name} has no run of {game}" for one in variants for game in games if game not in one.games]:
        raise UsageError("; ".join(gaps))

    rows = [["Variant", *games, "Mean share", "Minutes"]]
    for variant in variants:
        cells = [
            ", ".join(f"{share(game, run.score):z.2f} ({run.score:,.0f})" for run in variant.games[game])
            for game in games
        ]
        rows.append([variant.name, *cells, f"{mean_share(variant):z.2f}", f"{minutes(variant):.1f}"])
    print(formats.markdown(formats.Table("Shares", "Each seed's share, and its score.", rows)), *repeats, sep="\n")

    levels = {
        agent: statistics.fmean(
            share(game, published.at_step(published.DOPAMINE, game, STEPS)[agent].score) for game in games
        )
        for agent in published.at_step(published.DOPAMINE, games[0], STEPS)
    }
    caption = (
        f"The mean over {', '.join(games)}, with sticky actions. 0 is random play and 1 is QR-DQN. A line is of "
        f"training returns, each where its episode began, and then runs straight to the final evaluation. Grey: "
        f"Dopamine's agents after {STEPS:,} steps ({published.DOPAMINE.credit})."
    )
    lines = {variant.name: curve(variant) for variant in variants}
    plot = drawing.Curves({"": lines}, "Training time (minutes)", "Share of QR-DQN's score", caption, levels=levels)
    drawing.save(plot, list(lines), [out])


if __name__ == "__main__":
    command.run("benchmark.share")
