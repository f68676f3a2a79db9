"""The statistics of Agarwal et al. 2021, with 95% stratified bootstrap intervals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

from benchmark.games import ATARI_5, RANDOM_AND_HUMAN

RESAMPLES = 5_000
ATARI_5_FLOOR = 40  # percent: its weights were fitted to agents with a higher median than this


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # one seed gives none


def normalise(game: str, scores: Sequence[float] | np.ndarray) -> np.ndarray:
    """In percent: 0 is random play, and 100 a human's."""
    random, human = RANDOM_AND_HUMAN[game]
    return 100 * (np.array(scores) - random) / (human - random)


# Each of these takes human-normalised scores, (..., games, seeds).
def median(scores: np.ndarray) -> np.ndarray:
    return np.median(scores.mean(axis=-1), axis=-1)


def iqm(scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all runs."""
    return trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=(-2, -1))


def optimality_gap(scores: np.ndarray) -> np.ndarray:
    """How far runs fall short of a human, on average. Lower is better."""
    return mean(np.maximum(0, 100 - scores))


def atari_5(scores: np.ndarray) -> np.ndarray:
    """The median over 57 games, as Aitchison et al. 2023 estimate it from five."""
    return 10 ** (np.log10(1 + scores.mean(axis=-1).clip(min=0)) @ list(ATARI_5.values())) - 1


def resample(scores: np.ndarray) -> np.ndarray:
    """(games, seeds) to (RESAMPLES, games, seeds). Seeds are redrawn within each game, which is what stratifies it."""
    seeds = np.random.default_rng(0).integers(scores.shape[1], size=(RESAMPLES, *scores.shape))
    return np.take_along_axis(scores[None], seeds, axis=-1)


def interval(resampled: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def estimate(statistic: Callable[[np.ndarray], np.ndarray], scores: np.ndarray) -> Estimate:
    return Estimate(float(statistic(scores)), interval(statistic(resample(scores))) if scores.shape[1] > 1 else None)


def aggregates(normalised: dict[str, np.ndarray]) -> dict[str, Estimate]:
    """From each game's human-normalised scores, one for each seed. Every game must have as many."""
    statistics = {"Median": median, "IQM": iqm, "Mean": mean, "Optimality gap": optimality_gap}
    found = {name: estimate(statistic, np.array(list(normalised.values()))) for name, statistic in statistics.items()}
    if set(ATARI_5) <= set(normalised):
        guess = estimate(atari_5, np.array([normalised[game] for game in ATARI_5]))
        found |= {"Atari-5": guess} if guess.value > ATARI_5_FLOOR else {}
    return found


def profile(scores: np.ndarray, thresholds: np.ndarray) -> list[Estimate]:
    """The fraction of all runs, (games, seeds), that score above each threshold."""
    resampled = resample(scores)
    return [
        Estimate(float(mean(scores > tau)), interval(mean(resampled > tau)) if scores.shape[1] > 1 else None)
        for tau in thresholds
    ]


def improvement(games: list[tuple[np.ndarray, np.ndarray]]) -> Estimate:
    """P(X > Y): the chance that a run of X beats one of Y on a game drawn at random. A tie counts half.

    Each game has X's scores and Y's, in any unit and of any numbers. The two are resampled independently.
    """
    outcomes = [(np.sign(x[:, None] - y) + 1) / 2 for x, y in games]
    value = float(np.mean([wins.mean() for wins in outcomes]))
    if any(1 in wins.shape for wins in outcomes):
        return Estimate(value, None)
    rng, resampled = np.random.default_rng(0), []
    for wins in outcomes:
        x_draws, y_draws = (rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in wins.shape)
        resampled.append((x_draws @ wins * y_draws).sum(axis=1))
    return Estimate(value, interval(np.mean(resampled, axis=0)))
