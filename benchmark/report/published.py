"""Published scores, and whether a run has the protocol that they had. benchmark/scores/README.md has the sources."""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmark.games import read_scores
from benchmark.report.folders import Run
from benchmark.report.metrics import ITERATION, Log
from benchmark.report.variants import Variant

# What a source's scores are the mean return of.
EVALUATED, LAST_EPISODES = "evaluation episodes", "the last training episodes"
LAST_ITERATION = f"the training episodes of the {ITERATION:,} steps before"


class Point(NamedTuple):
    steps: int
    score: float
    low: float  # of the runs, where that is known; else the score
    high: float


@dataclass(frozen=True)
class Source:
    name: str
    credit: str
    measure: str
    sticky_actions: float = 0.0
    noop_max: int = 30
    fire_at_reset: bool = False
    terminal_on_life_loss: bool | None = True  # None where we do not know


FIRE_LATER = "it also presses FIRE after each lost life"
DOPAMINE = Source(
    "Dopamine",
    "Castro et al. 2018, google/dopamine at 5873f54, 5 runs",
    LAST_ITERATION,
    sticky_actions=0.25,
    noop_max=0,
    terminal_on_life_loss=False,
)
ATARI_100K = Source("Atari 100k", "Agarwal et al. 2021, 100 runs", EVALUATED)
SOURCES = [
    DOPAMINE,
    ATARI_100K,
    Source("nnabla-rl", "sony/nnabla-rl, 3 runs", EVALUATED, terminal_on_life_loss=None),
    Source("CleanRL", f"Huang et al. 2022, vwxyzjn/cleanrl; {FIRE_LATER}", LAST_EPISODES, fire_at_reset=True),
    Source("SB3 Zoo", f"DLR-RM/rl-baselines3-zoo, 1 run; {FIRE_LATER}", EVALUATED, fire_at_reset=True),
    Source(
        "MushroomRL",
        f"MushroomRL/mushroom-rl-benchmark; {FIRE_LATER}",
        EVALUATED,
        fire_at_reset=True,
        terminal_on_life_loss=None,
    ),
    Source(
        "PPO paper",
        "Schulman et al. 2017, as transcribed in seungjaeryanlee/rldb; its starts are assumed to be OpenAI Baselines'",
        LAST_EPISODES,
        fire_at_reset=True,
        terminal_on_life_loss=None,
    ),
]
USUAL = {"frame_skip": 4, "max_episode_steps": 27_000}  # in every source, which also has none of the UNUSUAL
UNUSUAL = {
    "full_action_space": "full_action_space in --env-kwargs",
    "obs_type": "obs_type in --env-kwargs",
    "wrappers": "wrappers of your own",
    "target_return": "--target-return",
    "negative_reward_limit": "--negative-reward-limit",
    "load_model": "--load-model",
}


def read_points() -> dict[tuple[str, str], dict[str, list[Point]]]:
    """By source and game, then by agent, in the order of their steps."""
    points: dict[tuple[str, str], dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))

    def add(source: str, game: str, agent: str, steps: str, *scores: str) -> None:
        points[source, game][agent].append(Point(int(steps), *map(float, scores)))

    for row in read_scores("dopamine_curves.csv"):
        agent = row["agent"] + " (IMPALA)" * (row["network"] == "impala")
        add(DOPAMINE.name, row["game"], agent, row["agent_steps"], row["mean"], row["min"], row["max"])
    for row in read_scores("atari100k.csv"):
        add(ATARI_100K.name, row["game"], row["algorithm"], "100000", row["mean"], row["p5"], row["p95"])
    for row in read_scores("published.csv"):
        add(row["system"], row["game"], row["algorithm"], row["steps"], *[row["score"]] * 3)
    return {key: {agent: sorted(curve) for agent, curve in agents.items()} for key, agents in points.items()}


POINTS = read_points()


def changes_needed(run: Run, source: Source) -> list[str]:
    """What a run would have to change to have this source's protocol; nothing if it has it."""
    settings, changes = run.settings, []
    if settings.get("sticky_actions", 0) != source.sticky_actions:
        sticky = "--env-id ALE/GAME-v5 (a grid's --sticky)"
        changes.append(sticky if source.sticky_actions else "--env-id GAMENoFrameskip-v4 (a grid without --sticky)")
    starts: dict[str, Any] = {"noop_max": source.noop_max, "use_fire_reset": source.fire_at_reset}
    if [settings.get("noop_max", 0), settings.get("fire_at_reset", False)] != list(starts.values()):
        changes.append(f"--env-kwargs '{json.dumps(starts)}'")
    if source.terminal_on_life_loss not in (None, settings.get("terminal_on_life_loss", False)):
        changes.append("--terminal-on-life-loss" if source.terminal_on_life_loss else "--no-terminal-on-life-loss")
    changes += [f"--{name.replace('_', '-')} {usual}" for name, usual in USUAL.items() if settings.get(name) != usual]
    return changes + [f"no {words}" for name, words in UNUSUAL.items() if name in settings]


def matching(run: Run, source: Source) -> dict[str, list[Point]]:
    """The source's agents on this run's game, if the protocols are the same."""
    return {} if changes_needed(run, source) else POINTS.get((source.name, run.game), {})


def at_step(source: Source, game: str, steps: int) -> dict[str, Point]:
    agents = POINTS[source.name, game]
    return {agent: point for agent, curve in agents.items() for point in curve if point.steps == steps}


def ends_at(run: Run, steps: int) -> bool:
    """A run ends with the rollout that passes its last step. More than 1% past it is another length."""
    return steps <= run.steps <= 1.01 * steps


def measure(run: Run, log: Log, source: Source, steps: int) -> float | None:
    """The run's score at `steps`, taken as the source took its own; None if there is none."""
    if source is DOPAMINE:
        return log.iteration_returns.get(steps) if run.steps >= steps else None
    if run.flaw() or not ends_at(run, steps):
        return None
    return run.score if source.measure == EVALUATED else run.result["train_return_last100"]


def latest_score(runs: list[Run], logs: dict[Run, Log], source: Source) -> tuple[int, float] | None:
    """The source's latest step at which all these seeds have a score, and their mean there."""
    for steps in sorted({point.steps for curve in matching(runs[0], source).values() for point in curve}, reverse=True):
        scores = [score for run in runs if (score := measure(run, logs[run], source, steps)) is not None]
        if len(scores) == len(runs):
            return steps, statistics.fmean(scores)
    return None


def advice(variant: Variant) -> list[str]:
    """How the variant could be set beside Dopamine's curves, and else beside scores published at its length."""
    notes = []
    has_dopamines = any(matching(run, DOPAMINE) for run in variant.runs)
    for source in [DOPAMINE] if has_dopamines else SOURCES:
        for game, (run, *_) in variant.games.items():
            steps = [point.steps for curve in POINTS.get((source.name, game), {}).values() for point in curve]
            if run.protocol and steps and (source is DOPAMINE or any(ends_at(run, at) for at in steps)):
                if changes := changes_needed(run, source):
                    notes.append(f"{variant.name} would have the protocol of {source.name} with {', '.join(changes)}")
                elif run.steps < min(steps):
                    notes.append(f"{variant.name} gets a row beside {source.name}'s agents at {ITERATION:,} steps")
                break
    return notes
