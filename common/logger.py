"""metrics.jsonl, and progress for whoever is watching."""

import json
import os
import statistics
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.errors import Failed
from common.tracking import TensorBoard, Wandb

LINE_SECONDS = 30  # between progress lines, when the output is no terminal

tqdm.set_lock(threading.RLock())  # its own is a system semaphore, which a killed run would leave behind


class Logger:
    """Opens metrics.jsonl at `step`. Lines from beyond it, left by a run that was killed, are dropped."""

    def __init__(self, path: Path, step: int, last_step: int) -> None:
        self.scores: deque[float] = deque(maxlen=100)
        self.evaluated_at = 0
        self.dropped_through = -1
        self.file = path.open("a+b", buffering=0)
        self.file.truncate(self.reread(path, step))
        self.trackers: list[Wandb | TensorBoard] = []

        shape = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt} steps{postfix}"
        self.bar = tqdm(
            initial=step,
            total=last_step,
            unit_scale=True,
            bar_format=shape,
            file=sys.stdout,
            disable=None,
            dynamic_ncols=True,
        )
        self.last_step = last_step
        self.recent: deque[tuple[int, float]] = deque(maxlen=20)
        self.shown_at = self.printed_at = -float("inf")

    def reread(self, path: Path, step: int) -> int:
        """Recall the scores so far, and return the length in bytes of the lines to keep."""
        length = 0
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:  # cut short by a kill or a full disk
                    continue
                if row["global_step"] > step or not line.endswith(b"\n"):
                    self.dropped_through = row["global_step"]
                else:
                    length = file.tell()
                    self.remember(row)
        return length

    def remember(self, row: dict[str, Any]) -> None:
        if "charts/episodic_return" in row:
            self.scores.append(row["charts/episodic_return"])
        if "eval/return_mean" in row:
            self.evaluated_at = row["global_step"]

    def write(self, row: dict[str, Any]) -> None:
        line = json.dumps(row).encode() + b"\n"
        try:
            while line:
                line = line[self.file.write(line) :]
        except OSError as error:
            raise Failed(f"cannot write {self.file.name}: {error.strerror}; earlier checkpoints are whole") from None
        self.remember(row)
        for tracker in self.trackers:
            tracker.write(row)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def recent_score(self, games: int) -> float | None:
        return statistics.fmean(list(self.scores)[-games:]) if self.scores else None

    def show(self, step: int, seconds: float, final: bool = False) -> None:
        now = time.monotonic()
        if now - self.shown_at < 0.5 and not final:
            return
        self.shown_at = now
        self.recent.append((step, seconds))
        steps, elapsed = step - self.recent[0][0], seconds - self.recent[0][1]
        if not steps:
            return
        score = self.recent_score(20)
        left = tqdm.format_interval(max(0, self.last_step - step) * elapsed / steps)
        status = f"score {'-' if score is None else f'{score:,.2f}'}, {steps / elapsed:,.0f} steps/s, {left} left"
        if not self.bar.disable:
            self.bar.n = min(step, self.last_step)
            self.bar.set_postfix_str(status)
        elif now - self.printed_at >= LINE_SECONDS or final:
            self.printed_at = now
            self.say(f"step {step:,} of {self.last_step:,}: {status}")

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()

    def close(self, status: int) -> None:
        self.bar.close()
        self.file.close()
        for tracker in self.trackers:
            tracker.close(status)
