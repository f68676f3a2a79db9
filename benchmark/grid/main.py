"""Variants x games x seeds, and the report on them, in one command."""

import json
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import tyro

from benchmark.grid import earlier
from benchmark.grid.plan import Cell, env_ids, plan
from benchmark.grid.queues import Local, Slurm
from benchmark.report import main as report
from benchmark.report.folders import MANIFEST, last_step
from common.errors import UsageError
from common.processes import StopRequest
from common.run import folder
from common.run.progress import LINE_SECONDS, progress_bar


def watch(queue: Local | Slurm, cells: list[Cell], todo: list[Cell], stop: StopRequest) -> list[str]:
    """Show progress until the queue is empty. Returns a line for each run that failed."""
    failures: list[str] = []
    finished, unended = len(cells) - len(todo), {cell.name: cell for cell in todo}
    total, printed_at, counted_at = sum(cell.steps for cell in cells), 0.0, 0.0
    with progress_bar("steps", total) as bar:
        while len(queue):
            if stop.signal:
                queue.stop()
            for cell, ending in queue.advance():
                del unended[cell.name]
                if cell.finished():
                    finished += 1
                    bar.write(f"Finished: {cell}")
                elif not stop.signal:
                    log = cell.job().log
                    last_words = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
                    failures.append("; ".join([f"{cell}: {ending}", *last_words, f"the output is in {log}"]))
                    bar.write(f"Failed: {failures[-1]}")
            if (now := time.monotonic()) - counted_at > 5:
                counted_at = now
                bar.n = total - sum(max(0, cell.steps - last_step(cell.folder)) for cell in unended.values())
                status = f"{finished} of {len(cells)} runs finished, {len(failures)} failed"
                bar.set_postfix_str(status)
                if bar.disable and now - printed_at > LINE_SECONDS:
                    printed_at = now
                    print(f"{bar.n / total:.0%} of the steps; {status}", flush=True)
            time.sleep(0.2)
    return failures


def record(cells: list[Cell], root: Path) -> None:
    """The report reads this, to name the runs that are missing."""
    for cell in cells:
        cell.folder.mkdir(parents=True, exist_ok=True)
    expected = {cell.name: {"label": cell.label, "env_id": cell.env_id, "seed": cell.seed} for cell in cells}
    folder.write(root / MANIFEST, json.dumps(expected, indent=2).encode())


def main(
    variant: Annotated[list[tuple[str, str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar='LABEL "SCRIPT FLAGS"')],
    games: list[str],
    seeds: tuple[int, ...] = (1, 2, 3),
    runs: Path = Path("runs/grid"),
    out: Path | None = None,
    sticky: bool = False,
    stale: Literal["rerun", "keep"] | None = None,
    pool_code: bool = False,
    cores_per_run: int | None = None,
    parallel: int | None = None,
    slurm: bool = False,
    minutes: int = 24 * 60,
    sbatch: tuple[str, ...] = (),
    dry_run: bool = False,
) -> int:
    """Run every variant on every game with every seed, then write the report. The same command again goes on.

    Args:
        variant: a label, and a script with its flags; repeat it for each variant
        games: names such as Pong, the sets atari5, atari26 and atari57, or any environment ids
        seeds: one run for each
        runs: the folder for the runs
        out: the folder for the report; if None, report/ among the runs
        sticky: play named games with sticky actions, as ALE/NAME-v5
        stale: what to do with runs that other code made: move them aside and train again, or go on with them
        pool_code: let the report average runs that different versions of the code made
        cores_per_run: if None, an equal share of this machine's, or 4 on Slurm
        parallel: the most runs at once, on Slurm for each array; if None, as many as cores and memory allow
        slurm: submit job arrays, which requeue on preemption and at the time limit
        minutes: the time limit of each Slurm job
        sbatch: more options for Slurm, such as partition=gpu gres=gpu:1
        dry_run: print the commands and what they need, and run nothing
    """
    for name, value, least in (("cores-per-run", cores_per_run, 1), ("parallel", parallel, 1), ("minutes", minutes, 3)):
        if value is not None and value < least:
            raise UsageError(f"--{name} must be {least} or more, not {value}")
    if not slurm and (sbatch or minutes != 24 * 60):
        raise UsageError("--sbatch and --minutes have no effect without --slurm")
    root = runs.expanduser().resolve()
    cells = plan(variant, env_ids(games, sticky), list(seeds), root)
    to_move = earlier.check(cells, root, stale)
    todo = [cell for cell in cells if cell.folder in to_move or not cell.finished()]
    print(f"# {len(cells)} runs, of which {len(cells) - len(todo)} are finished", flush=True)
    if dry_run:
        for cell in todo:
            print(f"{shlex.join(cell.job().words)}  # memory {cell.memory / 1e9:.1f} GB, disk {cell.disk / 1e9:.2f} GB")
        memory, disk = max((cell.memory for cell in todo), default=0), sum(cell.disk for cell in todo)
        print(f"# About {memory / 1e9:.1f} GB of memory for the largest run, and {disk / 1e9:.1f} GB of disk in all")
        return 0

    logs = root / ".submitit"
    with folder.lock("--runs", root, f"{logs.name}/lock"), StopRequest() as stop:
        earlier.move_aside(to_move, root)
        record(cells, root)
        queue = (
            Slurm(todo, logs, cores_per_run, parallel, minutes, list(sbatch))
            if slurm
            else Local(todo, logs, cores_per_run, parallel)
        )
        failures = watch(queue, cells, todo, stop)
    if stop.signal:
        print(f"Stopped by {signal.Signals(stop.signal).name}. The runs have saved, and the same command goes on.")
        return 128 + stop.signal
    if len(failures) < len(cells):
        report.main(root, out, pool_code=pool_code)
    for failure in failures:
        print(f"Failed: {failure}", file=sys.stderr)
    return 1 if failures else 0
