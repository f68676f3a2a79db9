"""Every Gymnasium task that is not Atari: stepped here, or shared among processes when it is slow."""

import functools
import importlib
import itertools
import os
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np

from common import doom, processes
from common.errors import Failed, Refused
from common.flags import Flags, read_literal
from common.observations import Arrays, Layout

DEFAULTS = {
    "frame_skip": 1,
    "frame_stack": 1,
    "grayscale": False,
    "clip_rewards": False,
    "terminal_on_life_loss": False,
}
Outcome = tuple[np.ndarray, ...]  # images, vectors, rewards, terminated, truncated


def register(env_id: str) -> str:
    """Import the module that registers this id, and return the id without the module's name."""
    module, _, name = env_id.rpartition(":")
    if name.startswith("Vizdoom"):
        module = module or "vizdoom.gymnasium_wrapper"
    if module:
        if os.getcwd() not in sys.path:
            sys.path.insert(1, os.getcwd())
        try:
            importlib.import_module(module)
        except (ModuleNotFoundError, TypeError) as error:
            cure = (
                "pip install vizdoom" if module.startswith("vizdoom") else "modules are found from the current folder"
            )
            raise Refused(f"--env-id {env_id}: {error}; {cure}") from None
    return name


def make(args: Flags, film: bool = False) -> gym.Env[Any, Any]:
    """One environment. --max-episode-steps replaces its own time limit, and `Envs` counts that."""
    name = register(args.env_id)
    kwargs = read_literal("env_kwargs", args.env_kwargs)
    if name.startswith("CarRacing"):
        kwargs.setdefault("continuous", args.action_table is not None)
    if film:
        kwargs["render_mode"] = "rgb_array"
    if args.max_episode_steps:
        kwargs["max_episode_steps"] = -1
    env = gym.make(name, **{"disable_env_checker": True} | kwargs)
    if type(env.unwrapped).__module__.startswith("vizdoom"):
        return doom.tame(env, keep_timeout=not args.max_episode_steps)
    return env


def list_actions(args: Flags, space: gym.Space[Any]) -> Sequence[Any]:
    """What the environment is given for the agent's actions 0, 1, 2 and so on."""
    if args.action_table is None:
        if isinstance(space, gym.spaces.Discrete):
            return range(space.start, space.start + space.n)
        kind = "continuous actions" if isinstance(space, gym.spaces.Box) else "actions in"
        raise Refused(
            f"{args.env_id} has {kind} {space}, and these algorithms choose from a discrete set; "
            "use a task such as CartPole-v1, or list the choices with --action-table"
        )
    table = read_literal("action_table", args.action_table)
    if space.shape is None or not isinstance(table, list) or not table:
        raise Refused(f"--action-table must be a list of actions, each an array in {space}")
    actions = []
    for number, row in enumerate(table, 1):
        try:
            action = np.array(row, space.dtype).reshape(space.shape)
            fits = space.contains(action) and np.allclose(action.ravel(), np.ravel(row), rtol=1e-3)
        except (ValueError, TypeError, OverflowError):
            fits = False
        if not fits:
            raise Refused(f"--action-table: row {number}, {row!r}, is not an action in {space}")
        actions.append(action[()])
    return actions


class Group:
    """Environments that one process steps in turn."""

    def __init__(self, args: Flags, layout: Layout, seeds: np.ndarray, film: bool = False) -> None:
        self.args, self.layout = args, layout
        self.envs = [make(args, film and index == 0) for index in range(len(seeds))]
        self.seeds = dict(enumerate(seeds.tolist()))
        self.actions = list_actions(args, self.envs[0].action_space)

    def read(self, observations: list[Any]) -> Arrays:
        images, vectors = self.layout.read(observations)
        if not np.isfinite(vectors).all() or (images.dtype.kind == "f" and not np.isfinite(images).all()):
            raise Failed(f"the environment {self.args.env_id} returned an observation with NaN or infinity in it")
        return images, vectors

    def reset(self, mask: np.ndarray) -> Arrays:
        """The first frame of a new game, for each environment in `mask`."""
        first = [self.envs[i].reset(seed=self.seeds.pop(i, None))[0] for i in np.flatnonzero(mask).tolist()]
        return self.read(first) if first else self.layout.blank(0)

    def step(self, actions: np.ndarray) -> Outcome:
        observations, outcomes, frames = [], [], range(self.args.frame_skip or 1)
        for env, action in zip(self.envs, actions.tolist(), strict=True):
            total = 0.0
            for _ in frames:
                observation, reward, terminated, truncated, _info = env.step(self.actions[action])
                total += reward.item() if isinstance(reward, np.ndarray) else float(reward)
                if terminated or truncated:
                    break
            observations.append(observation)
            outcomes.append((total, bool(terminated), bool(truncated)))
        rewards, ends, cuts = np.array(outcomes).T
        if not np.isfinite(rewards).all():
            raise Failed(f"the environment {self.args.env_id} returned a reward of NaN or infinity")
        return *self.read(observations), rewards, ends > 0, cuts > 0

    def close(self) -> None:
        for env in self.envs:
            env.close()


def serve(pipe: Connection, args: Flags, layout: Layout, seeds: np.ndarray) -> None:
    """A child process's side: call a Group's methods for the parent until it hangs up."""
    group = Group(args, layout, seeds)
    try:
        while True:
            method, argument = pipe.recv()
            pipe.send(getattr(group, method)(argument))
    finally:
        group.close()


class Groups:
    """One environment for each seed, in `count` groups: the first in this process, each other in a child."""

    def __init__(self, args: Flags, layout: Layout, seeds: np.ndarray, count: int, film: bool) -> None:
        assert args.frame_skip and args.frame_stack
        edges = np.linspace(0, len(seeds), min(count, len(seeds)) + 1, dtype=int)
        self.here, *self.there = (slice(start, stop) for start, stop in itertools.pairwise(edges))
        self.group = Group(args, layout, seeds[self.here], film)
        self.children = [processes.Child("an environment process", serve, args, layout, seeds[s]) for s in self.there]
        self.stacks = layout.blank(len(seeds), args.frame_stack)
        self.no_lives = np.zeros(len(seeds), bool)
        self.fps = (self.group.envs[0].metadata.get("render_fps") or 30) / args.frame_skip

    def send(self, argument: np.ndarray, method: str = "step") -> None:
        """The children begin now. This process does its own share in `answers`."""
        for child, share in zip(self.children, self.there, strict=True):
            child.send((method, argument[share]))
        self.own_share = functools.partial(getattr(self.group, method), argument[self.here])

    def answers(self) -> Outcome:
        answers = [self.own_share(), *(child.receive() for child in self.children)]
        return tuple(np.concatenate(parts) for parts in zip(*answers, strict=True)) if self.children else answers[0]

    def reset(self, mask: np.ndarray) -> Arrays:
        self.stacks = self.stacks[0].copy(), self.stacks[1].copy()  # the caller keeps the last ones
        self.send(mask, "reset")
        for stack, frames in zip(self.stacks, self.answers(), strict=True):
            stack[mask] = 0
            stack[mask, -1] = frames
        return self.stacks

    def receive(self) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Frames, rewards, terminated, truncated, and where a life was lost."""
        images, vectors, rewards, terminated, truncated = self.answers()
        self.stacks = (
            np.concatenate([self.stacks[0][:, 1:], images[:, None]], axis=1),
            np.concatenate([self.stacks[1][:, 1:], vectors[:, None]], axis=1),
        )
        return self.stacks, rewards, terminated, truncated, self.no_lives

    def render(self) -> np.ndarray:
        return np.asarray(self.group.envs[0].render())

    def close(self) -> None:
        processes.end(self.children)
        self.group.close()
