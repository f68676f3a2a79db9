"""What the variants' scores come to: human-normalised aggregates, and probabilities of improvement."""

import itertools
from typing import NamedTuple

import numpy as np

from benchmark.games import ATARI_5, RANDOM_AND_HUMAN
from benchmark.report import stats
from benchmark.report.variants import Variant, differing, direction, split_by_length

MOST_PAIRS = 45  # in a table or a figure: those of ten variants
Normalised = dict[str, np.ndarray]  # by game: a human-normalised score for each seed


class Improvement(NamedTuple):
    variant: str
    baseline: str
    games: int
    estimate: stats.Estimate


class Comparison:
    """A variant that lacks a run is in none of these: the runs that fail are seldom typical ones."""

    def __init__(self, variants: list[Variant]) -> None:
        scored = [variant for variant in variants if variant.scores]
        whole = [variant for variant in scored if variant.whole]
        self.notes = [
            f"{variant.name} has no aggregates or probabilities of improvement, because some of its runs do not count"
            for variant in scored
            if not variant.whole
        ]
        self.normalised = {variant.name: scores for variant in whole if (scores := self.normalise(variant))}
        self.aggregates = {name: stats.aggregates(scores) for name, scores in self.normalised.items()}
        self.improvements = [
            found for pair in itertools.combinations(whole, 2) for found in self.improve(pair[1], pair[0])
        ]
        self.shown_improvements = self.improvements if len(self.improvements) <= MOST_PAIRS else []
        if len(self.improvements) > MOST_PAIRS:
            self.notes.append(
                f"The {len(self.improvements):,} probabilities of improvement are in improvement.csv alone"
            )
        self.same_games = len({frozenset(scores) for scores in self.normalised.values()}) < 2
        self.explain(scored)

    def normalise(self, variant: Variant) -> Normalised:
        scores = {game: list(seeds.values()) for game, seeds in variant.scores.items() if game in RANDOM_AND_HUMAN}
        if len(set(map(len, scores.values()))) > 1:
            self.notes.append(f"{variant.name} has no aggregates, because its games have unequal numbers of seeds")
            return {}
        return {game: stats.normalise(game, scores[game]) for game in sorted(scores)}

    def improve(self, variant: Variant, baseline: Variant) -> list[Improvement]:
        """Over the games that both have. Raw scores do, so it holds off Atari too."""
        games = []
        for game in sorted(variant.scores.keys() & baseline.scores):
            if sign := direction([variant, baseline], game):
                x, y = (sign * np.array(list(one.scores[game].values())) for one in (variant, baseline))
                games.append((x, y))
        return [Improvement(variant.name, baseline.name, len(games), stats.improvement(games))] if games else []

    def explain(self, variants: list[Variant]) -> None:
        games = sorted({game for variant in variants for game in variant.scores})
        if unknown := [game for game in games if game not in RANDOM_AND_HUMAN]:
            self.notes.append(
                f"There are no random and human scores for {', '.join(unknown)}, which aggregates and profiles need"
            )
        for name, scores in self.normalised.items():
            if set(ATARI_5) <= set(scores) and "Atari-5" not in self.aggregates[name]:
                self.notes.append(
                    f"{name} has no Atari-5 estimate, which holds only for a median above {stats.ATARI_5_FLOOR}%"
                )
        unequal: dict[str, None] = {}
        for game in games:
            runs = [variant.games[game][0] for variant in variants if game in variant.games]
            unequal |= dict.fromkeys(
                differing([{name: run.settings.get(name) for name in run.protocol} for run in runs])
            )
            unequal |= {"steps": None} if len(split_by_length(runs)) > 1 else {}
        if unequal:
            self.notes.append(f"The variants that are compared differ in {', '.join(unequal)}")
        if outside := [variant.name for variant in variants if not variant.games]:
            self.notes.append(f"The protocol and steps of {', '.join(outside)}, from --scores, were not checked")
