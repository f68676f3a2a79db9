"""What a script calls: environments (envs/vector.py) and a run's bookkeeping (run/run.py). It knows no algorithm.

api.py lists its names. Scripts import it before torch and NumPy, which read these two settings once, as they load.
"""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

# By default an idle OpenMP thread spins for milliseconds, on a core that the emulators or another run need.
# Ten times these spins gain nothing for a run alone, and cost two runs that share their cores a third of their speed.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
# NumPy does no heavy work here, and would start a thread for each core of the host, whatever the job's quota.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if TYPE_CHECKING:
    from common.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """torch loads with the first name that is asked for. The grid, the report and wandb's process never need it."""
    if name.startswith("_") or importlib.util.find_spec(f"common.{name}"):
        raise AttributeError(name)  # a module, which Python goes on to import
    return getattr(importlib.import_module("common.api"), name)
