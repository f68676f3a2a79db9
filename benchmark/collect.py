"""Finding run folders, and sorting them into variants that may be pooled."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmark.games import atari_game
from benchmark.runs import last_step
from common import flags, folder
from common.errors import Refused

MANIFEST = "grid.json"
POINTS = 100  # in a curve
NOT_SETTINGS = {
    *(name for name, parts in flags.traits(flags.Flags).items() if flags.FREE in parts),
    *("env_id", "seed", "preset", "export_replay", "format_version", "versions", "git_commit"),
    *("eval_epsilon", "eval_greedy"),  # they may change on a resume, and the protocol has the ones that were used
}


class Row(msgspec.Struct, gc=False):
    global_step: int
    wall_seconds: float
    score: float | None = msgspec.field(default=None, name="charts/episodic_return")


@dataclass
class Training:
    """What is needed of a run's training games."""

    curve: np.ndarray  # (points, 4): the mean step, seconds and score of a stretch's games, and their number
    late_score: float | None  # the mean over the last 250,000 steps, which is what Dopamine publishes


def read_training(path: Path, points: int = POINTS) -> Training:
    try:
        rows = msgspec.json.Decoder(Row).decode_lines((path / "metrics.jsonl").read_bytes())
    except (OSError, msgspec.MsgspecError) as error:
        raise Refused(f"cannot read {path / 'metrics.jsonl'}: {error}") from None
    games = [row for row in rows if row.score is not None]
    if not games:
        return Training(np.empty((0, 4)), None)
    columns = [row.global_step for row in games], [row.wall_seconds for row in games], [row.score for row in games]
    steps, seconds, scores = np.array(columns, float)
    stretches = np.ceil(steps / rows[-1].global_step * points).astype(int)
    sums = np.array([np.bincount(stretches, column) for column in (steps, seconds, scores, None)]).T
    sums = sums[sums[:, 3] > 0]
    late = scores[steps > rows[-1].global_step - 250_000]
    return Training(np.hstack([sums[:, :3] / sums[:, 3:], sums[:, 3:]]), late.mean() if len(late) else None)


@dataclass
class Run:
    path: Path
    config: dict[str, Any]
    result: dict[str, Any]

    def __post_init__(self) -> None:
        config, result = self.config, self.result
        self.label: str = config.get("exp_name") or result["script"]
        self.seed: int = result["seed"]
        self.atari = atari_game(result["env_id"]) is not None
        self.game: str = atari_game(result["env_id"]) or result["env_id"]
        self.score = float(np.mean(result["eval_returns"]))
        # A run ends a few steps past the last that it was asked for, or anywhere before it with --target-return.
        asked = result.get("stop_at") or config["total_timesteps"]
        self.steps: int = asked if result.get("target_reached") else min(asked, result["global_step"])
        self.settings = {name: value for name, value in config.items() if name not in NOT_SETTINGS}
        self.settings |= result["protocol"] | {"steps": self.steps, "eval_games": len(result["eval_returns"])}


@dataclass
class Variant:
    """Runs with one label, one protocol and the same hyperparameters, on Atari or on one other task."""

    name: str  # the label and, if other runs share that, what sets these apart
    games: dict[str, list[Run]]  # in the order of their seeds
    whole: bool  # no run with this label is missing or unfinished

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.games.values() for run in runs]

    @property
    def example(self) -> Run:
        return next(iter(self.games.values()))[0]


def find_runs(root: Path) -> tuple[list[Run], list[tuple[str, str]]]:
    """The runs that count, and the label and the reason for each that does not."""
    runs, left_out = [], []
    expected: dict[Path, dict[str, Any]] = {}
    for name, folders, files in os.walk(root, followlinks=True):
        path = Path(name)
        folders.sort()
        if MANIFEST in files:
            expected |= {path / cell: about for cell, about in (folder.read_json(path / MANIFEST) or {}).items()}
        if "config.json" not in files:
            continue
        label, where = expected.pop(path, {}).get("label", ""), path.relative_to(root.parent)
        try:
            config = folder.read_json(path / "config.json") or {}
            if "format_version" not in config:
                continue
            folders.clear()
            label = config.get("exp_name") or label
            folder.check_format(path, config)
            if not (result := folder.read_json(path / "result.json")):
                left_out.append((label, f"{where} is unfinished, at step {last_step(path):,}"))
            elif not result["eval_returns"]:
                left_out.append((label, f"{where} has no evaluation games"))
            else:
                runs.append(Run(path, config, result))
        except (Refused, KeyError, TypeError) as error:
            left_out.append((label, f"{where} cannot be read: {error!r}"))
    for about in expected.values():
        left_out.append((about["label"], f"{about['label']}, {about['env_id']}, seed {about['seed']} is missing"))
    return runs, left_out


def sort_runs(runs: list[Run], lacking: set[str]) -> tuple[list[Variant], list[str]]:
    """The variants, and a note for each run that repeats another. `lacking` are labels with runs that do not count."""
    pools: dict[tuple[str, str], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: (run.label, not run.atari, run.game, run.seed)):
        # A switch that is off is the same as none: a run from before it was added has the same settings.
        in_force = {name: value for name, value in run.settings.items() if value is not False}
        pools[run.label, "" if run.atari else run.game][json.dumps(in_force, sort_keys=True)].append(run)

    variants, notes = [], []
    for (label, _), alike in pools.items():
        settings = [group[0].settings for group in alike.values()]
        keys = dict.fromkeys(key for one in settings for key in one)
        differing = [key for key in keys if len({json.dumps(one.get(key, False)) for one in settings}) > 1]
        for group in alike.values():
            games: dict[str, list[Run]] = defaultdict(list)
            for run in group:
                if games[run.game] and games[run.game][-1].seed == run.seed:
                    notes.append(f"{run.path} repeats the settings and seed of {games[run.game][-1].path}")
                else:
                    games[run.game].append(run)
            apart = ", ".join(f"{key}={group[0].settings.get(key, 'unset')}" for key in differing)
            variants.append(Variant(f"{label} ({apart})" if apart else label, dict(games), label not in lacking))
    return variants, notes
