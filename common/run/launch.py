"""The two ways into a script besides `train`: its command line, and loading what it trained."""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common import command_line, processes
from common.envs.task import Task
from common.errors import Stopped, UsageError, exit_statuses
from common.flags import Flags
from common.run import checkpoint, folder, settings, source, tracking


def launch[Args: Flags](train: Callable[[Args], object], cls: type[Args]) -> None:
    """Call `train` with the flags on the command line, and turn the way it ends into an exit status."""
    gc.freeze()  # or the garbage collector goes through all of torch again and again, and once more at the exit
    processes.StopRequest.second_ctrl_c = staticmethod(lambda number, _: os._exit(128 + number))
    with processes.tolerate_lost_output(), exit_statuses():
        try:
            train(command_line.parse(cls, sys.argv[1:]))
        except Stopped as stop:
            tracking.exit_after_signal(stop.signal)


def load_network[Network: nn.Module](
    run_dir: str | Path, cls: type[Flags], make_env: settings.MakeEnv, make_network: Callable[[Any, Task], Network]
) -> Network:
    """A run's final network or, if it is unfinished, its newest: on the CPU, in float32, and in evaluation mode."""
    path = Path(run_dir).expanduser()
    if not (config := folder.read_config(path, source.script_path(cls).stem)):
        raise UsageError(f"{path} has no config.json, so it is not a run's folder")
    module = config["env_id"].rpartition(":")[0]
    for root in map(Path, [os.getcwd(), *sys.path] if module and module not in sys.modules else []):
        if any(file.resolve().is_relative_to(path.resolve()) for file in source.module_files(root, module)):
            raise UsageError(f"the task of {path} is in that folder's own code; if you trust it, import {module} first")
    task = Task(settings.as_trained(cls, config, {"precision": "float32", "process_per_env": False}), make_env)
    task.calibrates = False
    with torch.random.fork_rng([]):
        network = make_network(task.args, task)
    checkpoint.load_latest(network, path)
    return network.eval()
