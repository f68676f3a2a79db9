"""Worker processes: started, watched and stopped by the parent, which alone logs, evaluates and saves.

Workers never wait for each other. They only stand still together, at the steps where the parent saves or evaluates.
"""

import contextlib
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from common import device, processes
from common.envs import vector
from common.envs.task import Task
from common.envs.vector import Envs, Episode
from common.errors import UsageError
from common.run.logger import on_host
from common.run.run import Run

REPORT_SECONDS = 0.25


class Report(NamedTuple):
    steps: int  # since the last report
    episodes: list[Episode]
    metrics: dict[str, Any]
    random: np.ndarray | None  # the state of the worker's generator, if it is now standing still


class Worker:
    """A worker's side of the run. Its loop reads as a script's does: `while worker.running(): ...`."""

    def __init__(self, task: Task, index: int, env_ids: range, first_step: int, clock: Any) -> None:
        self.task, self.index, self.env_ids, self.first_step = task, index, env_ids, first_step
        self.clock = clock  # shared: the step to stand still at, then each worker's steps. Each cell has one writer.
        self.metrics: dict[str, Any] = {}
        self.unreported, self.reported_at = 0, 0.0
        self.pipe: Connection
        self.envs: Envs

    @property
    def step(self) -> int:
        """The global step: all workers' steps so far."""
        return self.first_step + sum(self.clock[1:])

    def running(self) -> bool:
        while self.step >= self.clock[0]:
            self.report([], still=True)
            try:
                self.pipe.recv()
            except EOFError:
                return False
        return True

    def advance(self, steps: int, episodes: list[Episode]) -> None:
        self.clock[1 + self.index] += steps
        self.unreported += steps
        if episodes or time.monotonic() - self.reported_at > REPORT_SECONDS:
            self.report(episodes)

    def report(self, episodes: list[Episode], still: bool = False) -> None:
        episodes = [e._replace(env=self.env_ids[e.env], info=self.keywords(e.info)) for e in episodes]
        random = torch.get_rng_state().numpy() if still else None  # a tensor would be sent through shared memory
        self.pipe.send(Report(self.unreported, episodes, on_host(self.metrics), random))
        self.unreported, self.reported_at = 0, time.monotonic()

    def keywords(self, info: dict[str, Any]) -> dict[str, Any]:
        return {key: info[key] for key in self.task.args.info_keywords if key in info}


def worker_main(pipe: Connection, worker: Worker, random: Any, work: Callable[..., None], *shared: Any) -> None:
    args = worker.task.args
    seeds = vector.seeds(args.num_envs, args.seed, vector.TRAINING, worker.first_step)[worker.env_ids]
    vector.seed_everything(vector.seeds(1, args.seed, vector.GLOBALS, worker.first_step, worker.index).item())
    if random is not None:
        torch.set_rng_state(torch.from_numpy(random))
    isolated = worker.task.isolated and len(seeds) > 1  # one alone has this process to itself
    with (
        device.configure_torch(threads=1),
        contextlib.closing(Envs(worker.task, seeds, isolated=isolated)) as worker.envs,
    ):
        worker.pipe = pipe
        work(args, worker, *shared)


class Workers:
    """The parent's side. A checkpoint holds the workers' random generators through it."""

    def __init__(self, run: Run[Any], count: int) -> None:
        if count > run.args.num_envs:
            raise UsageError(
                f"--num-workers {count} is more than --num-envs {run.args.num_envs}; each worker needs an environment"
            )
        self.run, self.count = run, count
        self.random: list[Any] = [None] * count
        self.children: list[processes.Child] = []
        self.busy: set[int] = set()
        self.first_step = 0
        self.clock = multiprocessing.get_context("spawn").RawArray("q", 1 + count)

    @staticmethod
    def share(*modules: nn.Module) -> None:
        """Move these modules' tensors to shared memory, which the system frees when its last user ends."""
        needed = sum(tensor.nbytes for module in modules for tensor in module.state_dict().values())
        if os.path.isdir("/dev/shm") and needed > 0.95 * (free := shutil.disk_usage("/dev/shm").free):
            raise UsageError(
                f"the shared network needs {needed / 1e6:.0f} MB of /dev/shm and {free / 1e6:.0f} MB is free; "
                "lower --frame-size, or enlarge it (docker run --shm-size)"
            )
        for module in modules:
            module.share_memory()

    def train(self, work: Callable[..., None], *shared: Any) -> None:
        """Run `work(args, worker, *shared)` in every worker until training is over."""
        self.first_step = self.run.step
        try:
            self.start(work, shared)
            while self.run.running():
                self.clock[0] = self.run.next_pause
                self.busy = set(range(self.count))
                for child in self.children:
                    child.send("go")
                self.listen(until_busy=0)
        finally:
            self.clock[0] = 0
            processes.end(self.children)
            self.run.step = self.first_step + sum(self.clock[1:])  # a worker that fails has not reported its last

    def start(self, work: Callable[..., None], shared: tuple[Any, ...]) -> None:
        """One for each core at a time. All at once is no quicker, and a worker cannot leave while it loads torch."""
        run, total = self.run, self.run.args.num_envs
        for index in range(self.count if run.step < run.last_step and not run.target_reached else 0):
            self.listen(until_busy=run.cores - 1)
            run.stop_if_asked()
            env_ids = range(index * total // self.count, (index + 1) * total // self.count)
            worker = Worker(run.task, index, env_ids, run.step, self.clock)
            self.children.append(
                processes.Child(f"worker {index}", worker_main, worker, self.random[index], work, *shared)
            )
            self.busy.add(index)
        self.listen(until_busy=0)

    def listen(self, until_busy: int) -> None:
        """Log what the workers report, until all but so many stand still."""
        while len(self.busy) > until_busy:
            with self.run.stop.waiting:
                ready = wait([child.pipe for child in self.children], REPORT_SECONDS)
            for index, child in enumerate(self.children):
                if child.pipe in ready:
                    report: Report = child.receive()
                    self.run.metrics.update(report.metrics)
                    self.run.advance(report.steps, report.episodes)
                    if report.random is not None:
                        self.random[index] = report.random
                        self.busy.remove(index)
            self.run.log_progress()
            self.clock[0] = min(self.clock[0], self.run.next_pause)  # sooner, after a signal or --target-return

    def state_dict(self) -> dict[str, Any]:
        return {"random": [torch.from_numpy(state) for state in self.random if state is not None]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.random = [tensor.numpy() for tensor in state["random"]]
