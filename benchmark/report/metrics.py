"""Reading a run's metrics.jsonl into smoothed curves."""

import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from benchmark.report.folders import Run
from common.run.episodes import counted

RETURN, EVALUATION = "charts/episodic_return", "eval/return_mean"
EPISODE_KEYS = ("episode/start", "episode/oldest_running", "episode/resume")
POINTS = 100  # in a curve
ITERATION = 250_000  # steps: Dopamine publishes the mean training return of each such stretch


class Smoothing(NamedTuple):
    share: float = 0.05  # of the run's steps, in the window of one point
    min_episodes: int = 20  # to which a window is widened


@dataclass
class Log:
    """What the report keeps of a run's metrics."""

    curves: dict[str, np.ndarray] = field(default_factory=dict)  # by metric, (points, 3): step, seconds, value
    per_episode: set[str] = field(default_factory=set)  # the metrics that are logged with each training episode
    episodes: int = 0  # those that count
    iteration_returns: dict[int, float] = field(default_factory=dict)  # by the step at which the iteration ends
    damage: str | None = None  # why there are no curves


def smooth(steps: np.ndarray, values: np.ndarray, width: float, least: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean step and value in windows of `width` steps, each widened until it holds `least` values.

    Values at one step are never parted: episodes that began together are logged shortest first.
    """
    order = np.argsort(steps, kind="stable")
    steps, values = steps[order], values[order]
    centres = np.linspace(steps[0], steps[-1], POINTS)
    low, high = np.searchsorted(steps, centres - width / 2), np.searchsorted(steps, centres + width / 2, "right")
    lacking = np.maximum(0, least - (high - low))
    low = np.clip(low - lacking // 2, 0, len(steps) - least)
    high = np.maximum(high, low + least)
    low, high = np.searchsorted(steps, steps[low]), np.searchsorted(steps, steps[high - 1], "right")
    step_sums, value_sums = (np.concatenate([[0], column.cumsum()]) for column in (steps, values))
    means, windows = np.unique((step_sums[high] - step_sums[low]) / (high - low), return_index=True)
    return means, ((value_sums[high] - value_sums[low]) / (high - low))[windows]


def read_columns(lines: bytes, names: Sequence[str]) -> dict[str, np.ndarray]:
    """A column for each name, with NaN in the rows that lack it or hold no number."""
    fields = {f"column_{index}": name for index, name in enumerate(dict.fromkeys(names))}
    row = msgspec.defstruct("Row", [(key, Any, np.nan) for key in fields], rename=fields, gc=False)
    rows: list[Any] = msgspec.json.Decoder(row).decode_lines(lines)

    def column(key: str) -> np.ndarray:
        try:
            return np.fromiter(map(operator.attrgetter(key), rows), float, len(rows))
        except TypeError:  # a histogram
            return np.full(len(rows), np.nan)

    return {name: column(key) for key, name in fields.items()}


def read_metrics(run: Run, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """The columns of a run's metrics.jsonl. Raises ValueError if a finished run's is not whole."""
    whole_lines, _, rest = (run.path / "metrics.jsonl").read_bytes().rpartition(b"\n")
    columns = read_columns(whole_lines, ["global_step", "wall_seconds", RETURN, EVALUATION, *EPISODE_KEYS, *names])
    logged = int(np.nanmax(columns["global_step"], initial=0))
    if run.result and (rest or run.steps - logged >= run.slack):
        raise ValueError(f"it is cut off at step {logged:,} of {run.steps:,}")
    return columns


def place_episodes(columns: dict[str, np.ndarray], last_step: int) -> np.ndarray:
    """For each row, the step at which its episode began; NaN if it has none, or one that favours short episodes.

    Rows from before format 5 do not say when their episode began. They all count, at their last step.
    """
    end, ended = columns["global_step"], ~np.isnan(columns[RETURN])
    places = np.where(ended, end - 1, np.nan)
    if (known := ended & ~np.isnan(columns[EPISODE_KEYS[0]])).any():
        start, oldest_running, resume = (columns[key][known] for key in EPISODE_KEYS)
        places[known] = np.where(counted(start, end[known], oldest_running, resume, last_step), start, np.nan)
    return places


def read_log(run: Run, smoothing: Smoothing, names: Sequence[str] = ()) -> Log:
    """The curves of training and evaluation returns, and of the metrics in `names`."""
    if (kept := run.path / "curve.csv").exists() and not (run.path / "metrics.jsonl").exists():
        return read_kept(np.loadtxt(kept, delimiter=",", skiprows=1, ndmin=2), smoothing)
    try:
        columns = read_metrics(run, names)
    except OSError as error:
        return Log(damage=f"its metrics.jsonl cannot be read ({error.strerror})")
    except (ValueError, msgspec.MsgspecError) as error:
        return Log(damage=f"its metrics.jsonl cannot be read ({error})")

    steps, seconds = columns["global_step"], columns["wall_seconds"]
    starts = place_episodes(columns, run.steps)
    counts = ~np.isnan(starts)
    log = Log(episodes=int(counts.sum()))
    iterations = (starts[counts] // ITERATION).astype(int)
    totals, numbers = np.bincount(iterations, columns[RETURN][counts]), np.bincount(iterations)
    log.iteration_returns = {(int(i) + 1) * ITERATION: totals[i] / numbers[i] for i in np.flatnonzero(numbers)}

    for name in dict.fromkeys([RETURN, EVALUATION, *names]):
        values = columns[name]
        if not (logged := ~np.isnan(values)).any():
            continue
        if name.startswith("eval/"):  # of two evaluations at one step, the later counts
            at, later = np.unique(steps[logged][::-1], return_index=True)
            means = values[logged][::-1][later]
        elif np.isnan(columns[RETURN][logged]).any():
            at, means = smooth(steps[logged], values[logged], smoothing.share * run.steps, 1)
        else:
            log.per_episode.add(name)
            if (logged := logged & counts).sum() < smoothing.min_episodes:
                continue
            at, means = smooth(starts[logged], values[logged], smoothing.share * run.steps, smoothing.min_episodes)
        log.curves[name] = np.column_stack([at, np.interp(at, np.r_[0, steps], np.r_[0, seconds]), means])
    return log


def read_kept(points: np.ndarray, smoothing: Smoothing) -> Log:
    """A run in benchmark/results/ has only a thinned curve: steps, mean returns and numbers of episodes. No times."""
    steps, returns = (np.repeat(points[:, column], points[:, 2].astype(int)) for column in (0, 1))
    log = Log(per_episode={RETURN}, episodes=len(steps))
    if log.episodes >= smoothing.min_episodes:
        at, means = smooth(steps, returns, smoothing.share * steps[-1], smoothing.min_episodes)
        log.curves[RETURN] = np.column_stack([at, np.full_like(at, np.nan), means])
    return log


def scalar_names(run: Run) -> set[str]:
    """The metrics that a run has logged as numbers. Slow, so it is for checking names and for messages."""
    try:
        lines = (run.path / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
        return {name for line in lines for name, value in json.loads(line).items() if isinstance(value, int | float)}
    except OSError, ValueError:
        return set()
