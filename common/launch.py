"""From a command line to an exit status."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from common import checkpoint, device, flags, folder, machine
from common.errors import Refused, exit_statuses
from common.evaluate import evaluate, protocol
from common.flags import AnyFlags, Presets
from common.run import check_input
from common.task import Task

CHOSEN_ANEW = (  # by --eval-only
    *("cuda", "device", "cudagraphs"),
    *("capture_video", "render", "track", "tensorboard", "eval_frequency", "stop_at"),
)


def launch(
    train: Callable[[AnyFlags], None],
    cls: type[AnyFlags],
    presets: Presets,
    network: Callable[[AnyFlags, Task], Any],
    cpu_only: bool = False,
) -> None:
    """Train with the flags on the command line or, with --eval-only, evaluate the `network` of an earlier run."""
    with exit_statuses():
        given = flags.parse(cls, sys.argv[1:], {})
        preset = folder.first_preset(given, presets[given.preset])
        args = flags.parse(cls, sys.argv[1:], preset) if preset else given
        flags.refuse_idle(args, cls(**preset))
        if args.dry_run:
            describe(args, network)
        elif args.eval_only:
            evaluate_run(given, network, cpu_only)
        else:
            train(args)


def describe(args: AnyFlags, make_network: Callable[[AnyFlags, Task], Any]) -> None:
    """--dry-run. The device is not checked, because the run may be meant for another machine."""
    task = check_input(args)
    sizes = {
        "frame_bytes": task.layout.frame_bytes,
        "weight_bytes": sum(weight.nbytes for weight in make_network(args, task).parameters()),
        "gpus": torch.cuda.device_count(),
    }
    print(json.dumps(flags.to_json(args) | sizes))


def evaluate_run(given: AnyFlags, make_network: Callable[[AnyFlags, Task], Any], cpu_only: bool) -> None:
    """Evaluate a run's final weights or, if it is unfinished, its newest checkpoint. No file of the run changes."""
    cls, path = type(given), Path(given.run_dir or "").expanduser()
    config = folder.read_config(path, folder.script_path(given).stem) if given.run_dir else None
    if not config:
        cause = f", and {path} has no config.json" if given.run_dir else ""
        raise Refused(f"--eval-only needs the --run-dir of a run{cause}")

    # The task, the network and the way of playing are the run's. The device and the outputs are chosen anew.
    trained = flags.from_json(cls, config)
    for name in CHOSEN_ANEW:
        trained.pop(name, None)
    trained["eval_episodes"] = trained["eval_episodes"] or cls.eval_episodes
    args = flags.parse(cls, sys.argv[1:], trained)
    if args.track or args.tensorboard:
        raise Refused("--eval-only writes to the run's folder alone; drop --track and --tensorboard")
    if args.precision == "auto":
        args.precision = config["precision"]
    task = check_input(args)
    network = make_network(args, task).to(device.pick_device(args, cpu_only))

    if result := folder.read_json(path / "result.json"):
        step = result["global_step"]
        checkpoint.load_weights(network, path, "--run-dir")
    elif state := checkpoint.Checkpoints(path, args.keep_checkpoints).load():
        step = state["global_step"]
        checkpoint.load_weights(network, path, "--run-dir", state["network"])
    else:
        raise Refused(f"--eval-only: the run in {path} has saved no weights yet")

    print(task)
    name, cores = f"step-{step}-at-{time.strftime('%Y%m%d-%H%M%S')}", machine.usable_cores()
    with device.arithmetic(task.threads(cores)):
        evaluation = evaluate(network, task, cores, path / "videos" / name)
    print(f"Evaluation at step {step:,}: {evaluation}")
    report = {"env_id": args.env_id, "seed": args.seed, "global_step": step, "eval_returns": evaluation.returns}
    folder.write_json(path / f"eval-{name}.json", report | {"protocol": protocol(network, task)})
    for file in (path / f"eval-{name}.json", *evaluation.videos):
        print(f"Wrote {file}")
