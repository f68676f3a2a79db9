"""metrics.jsonl, and progress for whoever is watching."""

import json
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from common.errors import RunError
from common.run.episodes import Returns
from common.run.progress import LINE_SECONDS, progress_bar, say
from common.run.tracking import TensorBoard, Wandb

HISTOGRAM_BINS = 32


def is_wandb_object(value: object) -> bool:
    return type(value).__module__.startswith("wandb.")


def on_host(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Metrics as numbers and NumPy arrays. wandb's own objects stay as they are."""
    plain = {}
    for name, value in metrics.items():
        if isinstance(value, Tensor):
            value = value.item() if value.numel() == 1 else value.detach().cpu().double().numpy()
        elif type(value) not in (int, float) and not is_wandb_object(value):
            try:
                array = np.asarray(value, float)  # None is NaN
            except TypeError, ValueError:
                raise RunError(f"the metric {name} is {value!r:.80}, not a number or an array of numbers") from None
            value = array.item() if array.size == 1 else array
        plain[name] = value
    return plain


def as_row(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A number stays one, an array becomes a histogram, and NaN or infinity leaves a gap."""
    row: dict[str, Any] = {}
    for name, value in on_host(metrics).items():
        if isinstance(value, np.ndarray):
            if len(finite := value[np.isfinite(value)]):
                counts, edges = np.histogram(finite.astype(np.float32).astype(float), HISTOGRAM_BINS)
                row[name] = {"counts": counts.tolist(), "edges": edges.tolist()}
        elif is_wandb_object(value) or math.isfinite(value):
            row[name] = float(value) if isinstance(value, bool) else value
    return row


class Logger:
    """Opens metrics.jsonl at `step`. Lines from beyond it, left by a run that was killed, move to another file."""

    def __init__(self, path: Path, step: int, last_step: int) -> None:
        self.path, self.returns = path, Returns()
        self.evaluated_at = 0
        self.dropped_through = -1
        self.file = path.open("a+b", buffering=0)
        self.file.seek(length := self.reread(step))
        if dropped := self.file.read():
            with path.with_name("metrics-dropped.jsonl").open("ab") as aside:
                aside.write(dropped.rstrip(b"\n") + b"\n")
            self.file.truncate(length)
        self.trackers: list[Wandb | TensorBoard] = []

        self.bar: tqdm[Any] | None = None
        self.last_step = last_step
        self.recent: deque[tuple[int, float]] = deque(maxlen=20)
        self.shown_at = self.printed_at = -math.inf

    def lines(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole row, and the length of the file up to its end."""
        with self.path.open("rb") as file:
            for line in file:
                try:
                    yield json.loads(line if line.endswith(b"\n") else b""), file.tell()
                except ValueError:  # cut short by a kill or a full disk
                    continue

    def history(self) -> Iterator[dict[str, Any]]:
        return (row for row, _ in self.lines())

    def reread(self, step: int) -> int:
        """Recall the episodes so far, and return the length in bytes of the lines to keep."""
        length = 0
        for row, end in self.lines():
            if row["global_step"] > step:
                self.dropped_through = row["global_step"]
            else:
                length = end
                self.remember(row)
        return length

    def remember(self, row: dict[str, Any]) -> None:
        self.returns.add(row)
        if "eval/return_mean" in row:
            self.evaluated_at = row["global_step"]

    def write(self, metrics: Mapping[str, Any]) -> None:
        row = as_row(metrics)
        line = json.dumps({name: value for name, value in row.items() if not is_wandb_object(value)}).encode() + b"\n"
        try:
            while line:
                line = line[self.file.write(line) :]
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}; earlier checkpoints are whole") from None
        self.remember(row)
        for tracker in self.trackers:
            tracker.write(row)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def show(self, step: int, seconds: float, final: bool = False) -> None:
        now = time.monotonic()
        if now - self.shown_at < 0.5 and not final:
            return
        self.shown_at = now
        self.recent.append((step, seconds))
        steps, elapsed = step - self.recent[0][0], seconds - self.recent[0][1]
        if not steps:
            return
        mean = self.returns.mean(20, step)
        left = tqdm.format_interval(max(0, self.last_step - step) * elapsed / steps)
        status = f"return {'-' if mean is None else f'{mean:,.2f}'}, {steps / elapsed:,.0f} steps/s, {left} left"
        if self.bar is None:
            self.bar = progress_bar("steps", self.last_step, step)
        if not self.bar.disable:
            self.bar.n = min(step, self.last_step)
            self.bar.set_postfix_str(status)
        elif now - self.printed_at >= LINE_SECONDS or final:
            self.printed_at = now
            say(f"step {step:,} of {self.last_step:,}: {status}")

    def end_progress(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def close(self, status: int) -> None:
        self.end_progress()
        self.file.close()
        for tracker in self.trackers:
            tracker.close(status)
