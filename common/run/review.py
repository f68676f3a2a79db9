"""The two commands that look and do not train: --dry-run and --eval-only. Neither changes a file of the run."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common import flags
from common.envs.task import Task
from common.errors import UsageError
from common.run import checkpoint, folder, settings
from common.run.evaluate import evaluate, protocol


def dry_run(network: nn.Module, task: Task, about: dict[str, Any], cpu_only: bool) -> dict[str, Any]:
    on_gpu = not cpu_only and task.args.cuda is not False and (task.args.device or "cuda").startswith("cuda")
    sizes = {
        "frame_bytes": task.layout.frame_bytes,
        "weight_bytes": sum(weight.nbytes for weight in network.parameters()),
        "gpus": torch.cuda.device_count(),
        "gpu_free_bytes": [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count()) if on_gpu],
    }
    print(json.dumps(about | sizes))
    return about | sizes


def eval_only(
    network: nn.Module, task: Task, path: Path, config: dict[str, Any], code_hash: str, cores: int
) -> dict[str, Any]:
    args, cls = task.args, type(task.args)
    if args.track or args.tensorboard:
        raise UsageError("--eval-only writes to the run's folder alone; drop --track and --tensorboard")
    try:
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"--eval-only writes to {path}, and cannot: {error.strerror}; copy the folder first") from None
    step = checkpoint.load_latest(network, path)
    trained, now = flags.to_json(settings.as_trained(cls, config, {})), flags.to_json(args)
    changed = {name: now[name] for name in now if now[name] != trained[name] and name not in flags.free_flags(cls)}
    print(task)
    if changed:
        print(f"Not as in training: {', '.join(map(flags.flag, changed))}")

    stamp = f"step-{step}-at-{time.strftime('%Y%m%d-%H%M%S')}"
    name = stamp + "".join([f"-{count + 1}"] if (count := len(list(path.glob(f"eval-{stamp}*")))) else [])
    evaluation = evaluate(network, task, cores, path / "videos" / name)
    report = {"env_id": args.env_id, "env_kwargs": json.loads(args.env_kwargs), "seed": args.seed, "global_step": step}
    report |= evaluation.record() | {
        "protocol": protocol(network, task),
        "changed_flags": changed,
        "eval_code": code_hash,
    }
    folder.write_json(path / f"eval-{name}.json", report)
    print(f"Evaluation at step {step:,}: {evaluation}")
    for file in (path / f"eval-{name}.json", *evaluation.videos):
        print(f"Wrote {file}")
    return report
