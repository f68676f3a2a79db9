"""From the flags that were given to the values in force: the preset's, the task's, and those that a run began with."""

import os
import shlex
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from common import flags
from common.envs.task import Task, with_task_defaults
from common.errors import UsageError
from common.flags import Flags, flag

MakeEnv = Callable[[Any], gym.Env[Any, Any]]
CHOSEN_ANEW = (  # by --eval-only and `load`
    *("cuda", "device", "cudagraphs", "capture_video", "render", "track", "tensorboard"),
    *("eval_frequency", "stop_at", "dry_run", "run_dir"),
)


def in_force(cls: type[Flags], values: dict[str, Any], config: dict[str, Any] | None) -> Flags:
    args = cls(**values)
    args = args.changed(**flags.convert(cls, {name: getattr(args, name) for name in flags.hints(cls)}))
    if args.precision == "auto" and config:
        args.precision = config["precision"]
    flags.check(args)
    return with_task_defaults(args, old_starts=bool(config and config["format_version"] < 5))


def as_trained(cls: type[Flags], config: dict[str, Any], given: dict[str, Any]) -> Flags:
    """For --eval-only and `load`: the run's own values, under those that are given."""
    stored = {name: value for name, value in flags.from_json(cls, config).items() if name not in CHOSEN_ANEW}
    return in_force(cls, stored | {"eval_episodes": stored["eval_episodes"] or cls.eval_episodes} | given, config)


def settle(requested: Flags, make_env: MakeEnv, config: dict[str, Any] | None) -> Task:
    """The task, whose `args` is a copy of the flags with every value in force. `config` is that of an earlier start."""
    cls, given = type(requested), requested.given
    for name in vars(requested).keys() - vars(cls()):  # assigned from Python
        raise flags.unknown(cls, name, f"args.{name}")
    if requested.preset not in flags.presets(cls) and requested.preset != (config or {}).get("preset", cls.preset):
        raise UsageError(f"--preset must be one of {', '.join(flags.presets(cls))}, not {requested.preset!r}")
    if config and requested.eval_only:
        return Task(as_trained(cls, config, given), make_env)

    free = flags.free_flags(cls)
    stored = {name: value for name, value in flags.from_json(cls, config).items() if name not in free} if config else {}
    # A command repeats the first start's own flags, or it has none that fix the run.
    repeated = config.get("given_flags", []) if config and given.keys() - free else []
    values = {name: value for name, value in stored.items() if name not in repeated} | given
    args = in_force(cls, values, config)
    if not config:
        flags.refuse_idle(args)
    task = Task(args, make_env)
    vars(args).update({name: value for name, value in args.defaults_for(task).items() if name not in values})
    args.track = args.track or "WANDB_SWEEP_ID" in os.environ

    if config:
        then, now = flags.to_json(in_force(cls, stored, config)), flags.to_json(args)
        fixed = [name for name in now if name not in free]
        if changes := [f"{flag(name)} was {then[name]}, not {now[name]}" for name in fixed if then[name] != now[name]]:
            raise UsageError(
                f"the run cannot change: {'; '.join(changes)}. Restore that, give --run-dir alone, or use a new one"
            )
    return task


def describe(args: Flags, given: dict[str, Any], resumed: bool) -> str:
    """The preset, and the values that differ from it."""
    cls = type(args)
    preset = cls(preset=args.preset, env_id=args.env_id, env_kwargs=args.env_kwargs, frame_skip=args.frame_skip)
    usual, now = flags.to_json(with_task_defaults(preset, old_starts=False)), flags.to_json(args)
    usual |= {"env_kwargs": "{}"} | ({"frame_skip": None} if "frame_skip" in given else {})
    differing = [name for name in now if now[name] != usual[name] and name not in flags.free_flags(cls)]

    def spelt(name: str) -> str:
        if isinstance(now[name], bool):
            return flag(name if now[name] else f"no_{name}")
        return shlex.join([flag(name), *map(str, now[name] if isinstance(now[name], list) else [now[name]])])

    own = " ".join(spelt(name) for name in differing if name in given)
    others = " ".join(spelt(name) for name in differing if name not in given)
    source = "that the run began with" if resumed else "chosen for this task and machine"
    return (
        f"Preset {args.preset}" + (f", with {own}" if own else "") + (f"; values {source}: {others}" if others else "")
    )
