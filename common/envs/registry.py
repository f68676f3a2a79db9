"""From --env-id to an environment: finding the package that has it, and making it."""

import contextlib
import difflib
import importlib
import os
import re
import sys
from importlib import metadata
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from common.envs import atari, vizdoom
from common.errors import UsageError
from common.flags import Flags, read_literal

PACKAGES = {
    "Vizdoom": "vizdoom.gymnasium_wrapper",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
    "MinAtar/": "minatar",
}


def find_spec(env_id: str) -> EnvSpec:
    """Import whatever registers this id, and return its entry."""
    module, _, name = env_id.rpartition(":")
    package = next((package for start, package in PACKAGES.items() if name.startswith(start)), "")
    if module or (package and name not in gym.registry):
        if os.getcwd() not in sys.path:
            sys.path.insert(1, os.getcwd())
        try:
            importlib.import_module(module or package)
        except (ModuleNotFoundError, TypeError) as error:
            cure = f"pip install {package.split('.')[0]}" if package else "modules are found from the current folder"
            raise UsageError(f"--env-id {env_id}: {error}; {cure}") from None

    newer = (
        gym.registry.get(f"ALE/{name.removesuffix('NoFrameskip-v4')}-v5") if name.endswith("NoFrameskip-v4") else None
    )
    if name not in gym.registry and newer:  # ale-py has no v4 id for its newer games, such as Surround
        gym.register(name, newer.entry_point, kwargs=newer.kwargs | {"frameskip": 1, "repeat_action_probability": 0.0})
    for group in ("gymnasium.envs", "gymnasium.envs.__root__"):  # packages declare these, and Gymnasium 1 ignores them
        for plugin in metadata.entry_points(group=group) if name not in gym.registry else []:
            if group.endswith("__root__") or name.startswith(f"{plugin.name}/"):
                with contextlib.suppress(ImportError):
                    plugin.load()()
    if name not in gym.registry:
        raise UsageError(f"--env-id {env_id} is not a known environment; {suggest(name)}")
    return gym.registry[name]


def suggest(name: str) -> str:
    def bare(env_id: str) -> str:
        return re.sub(r"^ale/|noframeskip|deterministic|-v\d+$|[_ ]", "", env_id.lower())

    ids = [key for key, spec in gym.registry.items() if not atari.is_atari(spec) or key.endswith(("skip-v4", "-v5"))]
    close = difflib.get_close_matches(name, ids, n=1, cutoff=0.85)
    for stem in [] if close else difflib.get_close_matches(bare(name), set(map(bare, ids)), n=1):
        close = [key for key in ids if bare(key) == stem]
    return f"did you mean {' or '.join(close)}?" if close else "give your own as module:Name-v0"


def make(args: Flags) -> gym.Env[Any, Any]:
    """gym.make(--env-id, **--env-kwargs). An Atari game takes one frame a step, and has the protocol's starts."""
    spec, kwargs = find_spec(args.env_id), read_literal("env_kwargs", args.env_kwargs)
    render_mode = "rgb_array" if args.capture_video or args.render else None
    if atari.is_atari(spec):
        return atari.Game(spec, atari.game_options(spec, kwargs), render_mode)
    if spec.id.startswith("CarRacing"):
        kwargs.setdefault("continuous", args.action_table is not None)
    if render_mode:
        kwargs["render_mode"] = render_mode
    if args.max_episode_steps:  # which replaces the task's own limit; the vector environment counts it
        kwargs["max_episode_steps"] = -1
    env = gym.make(spec.id, **{"disable_env_checker": True} | kwargs)
    if type(env.unwrapped).__module__.startswith("vizdoom"):
        return vizdoom.wrap(env, keep_timeout=not args.max_episode_steps)
    return env


def is_atari_screen(env: gym.Env[Any, Any]) -> bool:
    """Is it an Atari game that shows its screen, not its RAM?"""
    return getattr(env.unwrapped, "_obs_type", None) == "rgb" and hasattr(env.unwrapped, "ale")
