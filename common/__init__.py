"""What a script calls: environments (envs/vector.py) and a run's bookkeeping (run/run.py). It knows no algorithm.

Scripts import this package before torch and NumPy, which read these two settings once, as they load.
"""

import gc
import os

# By default an idle OpenMP thread spins for milliseconds, on a core that the emulators or another run need.
# With far fewer spins than these it falls asleep between two operators, and must be woken for each.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# NumPy does no heavy work here, and would start a thread for each core of the host, whatever the job's quota.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Loading torch makes a million objects and no garbage. Looking for some would take a third of the time.
collecting = gc.isenabled()
gc.disable()

from common import device, quick
from common.envs.obs import Obs
from common.envs.registry import is_atari_screen, make
from common.envs.task import Task
from common.envs.vector import TimeStep
from common.errors import UsageError
from common.flags import FREE, Flags
from common.run.launch import launch, load_network
from common.run.run import Run
from common.workers import Worker, Workers

if collecting:
    gc.enable()

__all__ = [
    "FREE",
    "Flags",
    "Obs",
    "Run",
    "Task",
    "TimeStep",
    "UsageError",
    "Worker",
    "Workers",
    "device",
    "is_atari_screen",
    "launch",
    "load_network",
    "make",
    "quick",
]
