"""Which training episodes may be averaged.

Short episodes end first, and those that a stop cuts off are the long ones, so a mean of the latest to end is too low
at the start of a run and after every resume. Episodes count by when they began instead.
"""

from typing import Any

import numpy as np

HANDFUL = 20
COLUMNS = ("episode/start", "global_step", "episode/oldest_running", "episode/resume", "charts/episodic_return")


def counted(
    start: np.ndarray, end: np.ndarray, oldest_running: np.ndarray, resume: np.ndarray, last_step: int
) -> np.ndarray:
    """A mask of the logged episodes that began before the oldest that has not ended, between two resumes.

    A mere handful of those do not count either while that one has run for over twice as long as any of them.
    """
    mask = np.zeros(len(start), bool)
    firsts = np.flatnonzero(np.diff(resume, prepend=-1)).tolist()
    for first, after in zip(firsts, [*firsts[1:], len(start)], strict=False):
        stop, oldest = resume[after] if after < len(start) else last_step, oldest_running[after - 1]
        early = start[first:after] < oldest
        durations = (end[first:after] - start[first:after])[early]
        mask[first:after] = early & (len(durations) >= HANDFUL or stop - oldest <= 2 * durations.max(initial=0))
    return mask


class Returns:
    """The latest logged episodes."""

    def __init__(self) -> None:
        self.rows: list[list[float]] = []

    def add(self, row: dict[str, Any]) -> None:
        if COLUMNS[0] in row:  # formats 1 to 4 did not log when an episode began
            self.rows.append([row[name] for name in COLUMNS])

    def latest(self, count: int, step: int) -> np.ndarray:
        """The returns of the last `count` episodes that count, 100 at most, and of any that began with the first."""
        start, end, oldest_running, resume, returns = np.array(self.rows).reshape(-1, len(COLUMNS)).T
        mask = counted(start, end, oldest_running, resume, step)
        starts = np.sort(start[mask])
        if len(starts) > 200:
            del self.rows[: np.argmax(start >= starts[-150])]
        return returns[mask & (start >= starts[-count:][0])] if len(starts) else returns[:0]

    def mean(self, count: int, step: int) -> float | None:
        returns = self.latest(count, step)
        return float(returns.mean()) if len(returns) else None
