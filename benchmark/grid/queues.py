"""Where a grid's runs wait and run: on this machine, or on Slurm. Both go through submitit."""

import contextlib
import dataclasses
import itertools
import math
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import cloudpickle
import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from benchmark.grid import job
from benchmark.grid.plan import Cell
from common import machine
from common.errors import UsageError

MOST_REQUEUES = 100  # at the time limit; preemptions are not counted
LARGEST_ARRAY = 1_000  # Slurm's default limit
SQUEUE_SECONDS = 10

cloudpickle.register_pickle_by_value(job)  # a job's process need not be able to import this package


def ending(submitted: submitit.Job[int]) -> str:
    """How a job that is no longer queued ended."""
    if submitted.paths.result_pickle.exists():
        with contextlib.suppress(FailedJobError, UncompletedJobError):
            status = submitted.result()
            return f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
    return f"its job was cancelled, killed or broken (see {submitted.paths.stderr})"


class Local:
    """Starts a run whenever its share of the cores, its memory and room on a GPU are free."""

    def __init__(self, cells: list[Cell], logs: Path, cores: int | None, parallel: int | None) -> None:
        usable = machine.usable_cores()
        self.cores = cores or max(1, usable // min(len(cells) or 1, parallel or usable))
        self.slots = parallel or max(1, usable // self.cores)
        self.memory = machine.free_memory()
        self.waiting = list(cells)
        self.running: dict[int, tuple[Cell, submitit.Job[int]]] = {}
        self.gpu_of: dict[int, int] = {}  # for each slot that is in use
        self.executor = submitit.LocalExecutor(logs)
        self.executor.update_parameters(timeout_min=10**8)

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def advance(self) -> list[tuple[Cell, str]]:
        """Start what fits, and return the runs that have ended."""
        ended = [self.running.pop(slot) for slot, (_, submitted) in list(self.running.items()) if submitted.done()]
        for slot in sorted(set(range(self.slots)) - set(self.running)):
            room = self.memory - sum(cell.memory for cell, _ in self.running.values())
            for cell in self.waiting:
                gpu, fits = self.place(cell, slot)
                if not self.running or (fits and cell.memory <= room):
                    self.waiting.remove(cell)
                    self.gpu_of[slot], self.running[slot] = gpu, (cell, self.submit(cell, gpu))
                    break
        return [(cell, ending(submitted)) for cell, submitted in ended]

    def place(self, cell: Cell, slot: int) -> tuple[int, bool]:
        """The GPU with the most room, unless --device names one; and whether the run fits there, or would be alone."""
        free = cell.config.get("gpu_free_bytes")
        if not free:
            return slot, True
        taken = [0.0] * len(free)
        for other_slot, (other, _) in self.running.items():
            taken[self.gpu_of[other_slot] % len(free)] += other.gpu_memory
        gpu = max(range(len(free)), key=lambda gpu: free[gpu] - taken[gpu])
        gpu = int(cell.config["device"].partition(":")[2] or 0) % len(free) if cell.config["device"] else gpu
        return gpu, not taken[gpu] or taken[gpu] + cell.gpu_memory <= free[gpu]

    def submit(self, cell: Cell, gpu: int) -> submitit.Job[int]:
        # submitit hides every GPU from a local job.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible is not None else list(map(str, range(cell.config["gpus"] or 1)))
        shown = ",".join(gpus) if cell.config["device"] else gpus[gpu % len(gpus)]
        environment = {"OMP_NUM_THREADS": str(self.cores), "CUDA_VISIBLE_DEVICES": shown}
        # The terminal's signals would make submitit kill a run as it saves. Runs hear only the grid's SIGTERM.
        before = signal.pthread_sigmask(
            signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
        )
        try:
            return self.executor.submit(dataclasses.replace(cell.job(), environment=environment, grid_pid=os.getpid()))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def stop(self) -> None:
        """Called again and again until all have ended, since a job that is just starting may miss a signal."""
        self.waiting.clear()
        for _, submitted in self.running.values():
            if not submitted.done():
                os.kill(int(submitted.job_id), signal.SIGTERM)


class Slurm:
    """A job array for each amount of memory. Jobs that an earlier call of the grid left in the queue are taken over."""

    def __init__(
        self, cells: list[Cell], logs: Path, cores: int | None, parallel: int | None, minutes: int, options: list[str]
    ) -> None:
        self.logs, self.stopped, self.asked_at = logs, False, time.monotonic()
        if submitit.SlurmExecutor.affinity() < 0:
            raise UsageError("--slurm needs sbatch and srun, and they are not on the PATH; run it on the cluster")
        if (queued := self.squeue()) is None:
            raise UsageError("--slurm: squeue does not answer; is the cluster up?")
        earlier = {cell.name: self.note(cell).read_text() for cell in cells if self.note(cell).exists()}
        self.running = {earlier[cell.name]: cell for cell in cells if earlier.get(cell.name) in queued}

        def gigabytes(cell: Cell) -> int:
            return math.ceil(1.1 * cell.memory / 2**30)

        executor = submitit.SlurmExecutor(logs, max_num_timeout=MOST_REQUEUES)
        pairs = (option.lstrip("-").partition("=") for option in options)
        extra: dict[str, Any] = {"requeue": True} | {key.replace("-", "_"): value or True for key, _, value in pairs}
        new = sorted((cell for cell in cells if earlier.get(cell.name) not in queued), key=gigabytes)
        for size, group in itertools.groupby(new, gigabytes):
            executor.update_parameters(
                job_name="atari-baselines",
                time=minutes,
                cpus_per_task=cores or 4,
                srun_args=[f"--cpus-per-task={extra.get('cpus_per_task', cores or 4)}"],  # 22.05 does not pass it on
                mem=None if {"mem_per_cpu", "mem_per_gpu"} & set(extra) else f"{size}G",
                array_parallelism=parallel or LARGEST_ARRAY,
                additional_parameters=extra,
            )
            while array := list(itertools.islice(group, LARGEST_ARRAY)):
                self.submit(executor, array)

    def __len__(self) -> int:
        return len(self.running)

    @staticmethod
    def note(cell: Cell) -> Path:
        return cell.folder / "slurm-job.txt"

    @staticmethod
    def squeue() -> set[str] | None:
        """This user's jobs that wait or run. submitit would ask sacct, which not every cluster has."""
        answer = subprocess.run(["squeue", "--me", "--array", "--noheader", "-o", "%i"], capture_output=True, text=True)
        return None if answer.returncode else set(answer.stdout.split())

    def submit(self, executor: submitit.SlurmExecutor, cells: list[Cell]) -> None:
        try:
            array = executor.submit_array([cell.job() for cell in cells])
        except FailedJobError as error:
            taken = f". {len(self.running)} jobs are queued, and the next call takes them over" if self.running else ""
            raise UsageError(f"Slurm refused the jobs: {' '.join(str(error).split())}{taken}") from None
        for cell, submitted in zip(cells, array, strict=True):
            self.note(cell).write_text(submitted.job_id)
            self.running[submitted.job_id] = cell

    def advance(self) -> list[tuple[Cell, str]]:
        if time.monotonic() - self.asked_at < SQUEUE_SECONDS:
            return []
        self.asked_at, queued = time.monotonic(), self.squeue()
        gone = [job_id for job_id in self.running if queued is not None and job_id not in queued]
        return [(self.running.pop(job_id), ending(submitit.SlurmJob(self.logs, job_id))) for job_id in gone]

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = subprocess.run(["scancel", "--quiet", *self.running]).returncode == 0
