"""One run as a submitit job. It is pickled by value, so it imports nothing from this project."""

import os
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import psutil
from submitit.helpers import DelayedSubmission


@dataclass
class Job:
    words: list[str]
    cwd: Path
    log: Path
    receipt: Path  # gets `summary` once the run has exited 0
    summary: str
    environment: dict[str, str] = field(default_factory=dict)
    grid_pid: int | None = None  # a local run stops when this process has gone; None on Slurm

    def __call__(self) -> int:
        """The run's exit status. On a stop signal the run saves before submitit or Slurm requeues the job."""
        heard: set[int] = set()

        def hear(number: int, _: FrameType | None) -> None:
            heard.add(number)

        requeue = signal.signal(signal.SIGUSR2, hear)
        signal.signal(signal.SIGTERM, hear)
        self.receipt.unlink(missing_ok=True)
        with self.log.open("ab") as log:
            options = os.environ | {"PYTHONUNBUFFERED": "1"} | self.environment
            run = subprocess.Popen(self.words, cwd=self.cwd, env=options, stdout=log, stderr=log)
        while run.poll() is None:
            if heard or (self.grid_pid and not psutil.pid_exists(self.grid_pid)):
                run.terminate()
            time.sleep(0.2)

        if run.returncode == 0:
            self.receipt.write_text(self.summary)
        elif heard and not self.grid_pid:
            # After SIGTERM, Slurm kills or requeues the job itself, or warns it. To exit now would count as finishing.
            while signal.SIGUSR2 not in heard:
                time.sleep(0.2)
            assert callable(requeue)
            requeue(signal.SIGUSR2, None)
        return run.returncode

    def checkpoint(self) -> DelayedSubmission:
        """What submitit queues again: the same command, which resumes."""
        return DelayedSubmission(self)
