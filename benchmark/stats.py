"""Human-normalised aggregates with stratified bootstrap intervals (Agarwal et al. 2021)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmark.games import ATARI_5, RANDOM_AND_HUMAN

RESAMPLES = 5_000


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%; one seed gives none


def normalise(game: str, scores: list[float]) -> np.ndarray:
    """In percent: 0 is random play, and 100 a human's."""
    random, human = RANDOM_AND_HUMAN[game]
    return 100 * (np.array(scores) - random) / (human - random)


# Each of these takes human-normalised scores, (games, ..., seeds).
def median(scores: np.ndarray) -> np.ndarray:
    return np.median(scores.mean(axis=-1), axis=0)


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=-1).mean(axis=0)


def iqm(scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all runs."""
    return stats.trim_mean(np.concatenate(list(scores), axis=-1), 0.25, axis=-1)


def atari_5(scores: np.ndarray) -> np.ndarray:
    """The median over 57 games, as Aitchison et al. 2023 estimate it from five."""
    return 10 ** np.tensordot(list(ATARI_5.values()), np.log10(1 + scores.mean(axis=-1).clip(min=0)), axes=1) - 1


def estimate(statistic: Callable[[np.ndarray], np.ndarray], scores: list[np.ndarray]) -> Estimate:
    """SciPy resamples each of several samples on its own. With one sample for each game, that is stratified."""
    value = float(statistic(np.array(scores)))
    if len(scores[0]) == 1:
        return Estimate(value, None)
    low, high = stats.bootstrap(
        scores,
        lambda *games, axis: statistic(np.array(games)),
        n_resamples=RESAMPLES,
        vectorized=True,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, (float(low), float(high)))


def aggregates(scores: dict[str, list[float]]) -> dict[str, Estimate]:
    """From each game's raw scores, one for each seed. Every game must have as many."""
    normalised = {game: normalise(game, values) for game, values in scores.items()}
    statistics = {"Median": median, "Mean": mean, "IQM": iqm}
    found = {name: estimate(statistic, list(normalised.values())) for name, statistic in statistics.items()}
    if set(ATARI_5) <= set(scores):
        found["Atari-5"] = estimate(atari_5, [normalised[game] for game in ATARI_5])
    return found
