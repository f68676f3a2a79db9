"""The names that `from common import ...` gives a script."""

import gc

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
