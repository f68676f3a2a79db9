"""Sorting runs into variants: the columns of a table, within which runs may be averaged."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from benchmark.report.folders import Run

MOST_NAMED = 3  # settings in a variant's name


@dataclass
class Variant:
    """Runs with one label and, on Atari or on any one other task, the same code, settings and length."""

    name: str  # the label and, if other runs share that, what sets these apart
    scores: dict[str, dict[int, float]] = field(default_factory=dict)  # by game, then seed; empty if it has only curves
    games: dict[str, list[Run]] = field(default_factory=dict)  # in the order of their seeds; empty for --scores
    whole: bool = True  # no run with this label is missing or has no score

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.games.values() for run in runs]


def group[Key: Hashable](runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def span(values: Iterable[int]) -> str:
    low, high = min(values := list(values)), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def differing(settings: list[dict[str, Any]]) -> list[str]:
    """The names whose values are not the same in all."""
    names = dict.fromkeys(name for one in settings for name in one)
    return [name for name in names if any(one.get(name) != settings[0].get(name) for one in settings)]


def split_by_length(runs: list[Run]) -> list[list[Run]]:
    """A run that is unfinished, or that --target-return ended, goes with those that had its budget."""

    def length(run: Run) -> int:
        if run.result and not run.result.get("target_reached"):
            return run.steps
        return run.result.get("stop_at") or run.config["total_timesteps"]

    pools: list[list[Run]] = []
    for run in sorted(runs, key=length):
        if not pools or length(run) - length(pools[-1][0]) >= run.slack:
            pools.append([])
        pools[-1].append(run)
    return pools


def telling(examples: list[Run]) -> list[str]:
    """For each run, the settings that differ among them. Of many, only enough to tell them apart, the preset first."""
    values = [{"preset": run.config.get("preset")} | run.settings for run in examples]

    def words(names: list[str]) -> list[str]:
        return [", ".join(f"{name}={one.get(name, 'off')}" for name in names) for one in values]

    if len(names := differing([run.settings for run in examples])) <= MOST_NAMED:
        return words(names)
    enough: list[str] = []
    for name in ["preset", *names]:
        enough += [name] * (len(set(words([*enough, name]))) > len(set(words(enough))))
    return [f"{text}, ..." for text in words(enough)]


def name_pools(runs: list[Run], pool_code: bool, name_code: bool) -> dict[str, list[Run]]:
    """Split the runs of one label on one suite into those that may be averaged, each named by what sets it apart."""
    alike = group(runs, lambda run: (json.dumps(run.settings, sort_keys=True), "" if pool_code else run.code))
    splits = [split_by_length(same) for same in alike.values()]
    pools = [pool for split in splits for pool in split]
    name_steps = len(split_by_length(runs)) > 1 or len(pools) > len(splits)
    name_code |= len({code for _, code in alike}) > 1
    named: dict[str, list[Run]] = {}
    for pool, settings in zip(pools, telling([pool[0] for pool in pools]), strict=True):
        run, apart = pool[0], [settings] * bool(settings)
        apart += [f"steps={span(run.steps for run in pool)}"] * name_steps
        apart += [f"code={run.code}"] * name_code
        apart += ["unfinished"] * (not run.result)
        named.setdefault(f"{run.label} ({', '.join(apart)})" if apart else run.label, []).extend(pool)
    return named


def sort_runs(runs: list[Run], lacking: set[str], pool_code: bool = False) -> tuple[list[Variant], list[str]]:
    """The variants, and a note for each run that repeats another. `lacking` are labels with runs that do not count.

    Runs without a score are kept, for their curves, only where their label has no run with one.
    """
    variants: dict[str, Variant] = {}
    notes = []
    for label, labelled in sorted(group(runs, lambda run: run.label).items()):
        labelled = [run for run in labelled if not run.flaw()] or labelled
        # The hash covers the module of a user's own task, so such a task's differs from the others' in any case.
        name_code = not pool_code and len({run.code for run in labelled if ":" not in run.config["env_id"]}) > 1
        for _, suite in sorted(group(labelled, lambda run: run.suite).items()):
            for name, pool in name_pools(suite, pool_code, name_code).items():
                variant = variants.setdefault(name, Variant(name, whole=label not in lacking))
                for run in sorted(pool, key=lambda run: (run.game, run.seed)):
                    seeds = variant.games.setdefault(run.game, [])
                    if seeds and seeds[-1].seed == run.seed:
                        notes.append(f"{run.path} repeats the settings and seed of {seeds[-1].path}")
                        continue
                    seeds.append(run)
                    if not run.flaw():
                        variant.scores.setdefault(run.game, {})[run.seed] = run.score
    return list(variants.values()), notes


def direction(variants: list[Variant], game: str) -> int:
    """1 if a higher score is better, -1 if the runs minimise a cost, and 0 if some do and some do not."""
    costs = {run.settings.get("reward_scale", 1) < 0 for variant in variants for run in variant.games.get(game, [])}
    return 0 if len(costs) > 1 else -1 if True in costs else 1
