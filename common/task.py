"""What --env-id and the environment flags come to: checked, with the task's own defaults filled in."""

import contextlib
import difflib
import json
import re
import time
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from common import atari, gym_envs
from common.errors import Refused
from common.flags import Flags, read_literal
from common.observations import Inputs, Layout

SLOW_STEP_SECONDS = 5e-4  # past this, a step is worth sending to another process
ENDLESS_GAME_STEPS = 100_000  # where evaluation cuts a game of a task that has no time limit


@dataclass
class Task:
    args: Flags
    layout: Layout
    num_actions: int
    step_cap: int | None  # agent steps in the longest game
    atari_options: dict[str, Any] | None = None
    slow: bool = False
    mean_frame: Tensor | None = None

    def inputs(self, pad: bool = False) -> Inputs:
        return Inputs(self.layout, self.args.frame_stack or 1, self.mean_frame, pad)

    def threads(self, cores: int) -> int:
        """Without convolutions there is so little arithmetic that waking a second thread costs more than it saves."""
        return cores if self.layout.images else 1

    def __str__(self) -> str:
        args, (height, width, channels), size = self.args, self.layout.image_shape, len(self.layout.states)
        sees = [f"{height} x {width} x {channels} image"] * bool(channels) + [f"vector of {size}"] * bool(size)
        facts = [
            " and ".join(sees),
            f"{self.num_actions} actions",
            f"stack {args.frame_stack}",
            f"skip {args.frame_skip}",
        ]
        facts.append("rewards clipped" if args.clip_rewards else "rewards not clipped")
        if args.reward_scale != 1:
            facts.append(f"reward scale {args.reward_scale:g}")
        if self.atari_options:
            facts.append(f"sticky actions {self.atari_options['repeat_action_probability']:g}")
            facts.append("a lost life cuts the bootstrap" if args.terminal_on_life_loss else "lost lives ignored")
        if args.negative_reward_limit:
            facts.append(f"training episodes end after {args.negative_reward_limit} negative rewards in a row")
        endless = f"no time limit (evaluation stops a game at {ENDLESS_GAME_STEPS:,} steps)"
        facts.append(f"at most {self.step_cap:,} steps a game" if self.step_cap else endless)
        return f"{args.env_id}: {', '.join(facts)}"


def find_task(args: Flags) -> Task:
    """The task that the flags name. Afterwards `args` holds the values in force."""
    if (
        "Deterministic-v" in args.env_id
        and (same := args.env_id.replace("Deterministic", "NoFrameskip")) in gym.registry
    ):
        print(f"{args.env_id} no longer exists; running {same} with frame skip {args.frame_skip or 4}")
        args.env_id = same
    name = gym_envs.register(args.env_id)
    if name not in gym.registry:
        raise Refused(f"--env-id {args.env_id} is not a known environment; {suggest(name)}")
    env_kwargs = read_literal("env_kwargs", args.env_kwargs)
    if not isinstance(env_kwargs, dict):
        raise Refused(f'--env-kwargs must be a JSON object such as {{"size": 8}}, not {args.env_kwargs}')
    # The values themselves are recorded, so that the run does not depend on a file that may change.
    args.env_kwargs = json.dumps(env_kwargs, sort_keys=True)
    if args.action_table is not None:
        args.action_table = json.dumps(read_literal("action_table", args.action_table))

    spec = gym.spec(name)
    for field, value in (atari.DEFAULTS if atari.is_atari(spec) else gym_envs.DEFAULTS).items():
        if getattr(args, field) is None:
            setattr(args, field, value)
    return atari_task(args, atari.game_options(spec, env_kwargs)) if atari.is_atari(spec) else gym_task(args)


def suggest(name: str) -> str:
    def bare(env_id: str) -> str:
        return re.sub(r"^ale/|noframeskip|deterministic|-v\d+$|[_ ]", "", env_id.lower())

    usable: dict[str, list[str]] = {}
    for env_id, spec in gym.registry.items():
        if not atari.is_atari(spec) or env_id.endswith(("NoFrameskip-v4", "-v5")):
            usable.setdefault(bare(env_id), []).append(env_id)
    close = difflib.get_close_matches(bare(name), usable, n=1)
    return f"did you mean {' or '.join(usable[close[0]])}?" if close else "give your own as module:Name-v0"


def atari_task(args: Flags, options: dict[str, Any]) -> Task:
    assert args.frame_skip and args.frame_size
    if args.action_table is not None:
        raise Refused("--action-table has no effect on Atari, whose actions are discrete already; drop it")
    longest = atari.MAX_FRAMES // args.frame_skip
    if (args.max_episode_steps or 1) > longest:
        raise Refused(f"--max-episode-steps can be at most {longest}: an Atari game lasts {atari.MAX_FRAMES} frames")
    args.max_episode_steps = args.max_episode_steps or longest
    # ale-py does the resizing, so any colour image stands for the screen. A small one is quick to send to workers.
    layout = Layout(gym.spaces.Box(0, 255, (16, 16, 3), np.uint8), args.frame_size, bool(args.grayscale))
    return Task(args, layout, atari.count_actions(options), args.max_episode_steps, options)


def gym_task(args: Flags) -> Task:
    """Make one environment and take a few steps in it, so that what is wrong with it shows now."""
    assert args.frame_skip
    if args.terminal_on_life_loss:
        raise Refused(f"--terminal-on-life-loss is for Atari, and {args.env_id} has no lives; drop it")
    film = args.capture_video or args.render
    try:
        env = gym_envs.make(args, film)
    except (gym.error.Error, ImportError) as error:
        raise Refused(f"--env-id {args.env_id} cannot be made: {' '.join(str(error).split())}") from None
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        if args.env_kwargs == "{}" and "render_mode" not in str(error):
            raise
        given = "--capture-video or --render" if "render_mode" in str(error) else f"--env-kwargs {args.env_kwargs}"
        raise Refused(f"{args.env_id} does not take {given}: {str(error).split(' was raised from')[0]}") from None

    with contextlib.closing(env):
        actions = gym_envs.list_actions(args, env.action_space)
        layout = Layout(env.observation_space, args.frame_size, bool(args.grayscale))
        if film and "rgb_array" not in env.metadata.get("render_modes", []):
            raise Refused(f"--capture-video and --render need the render mode rgb_array, which {args.env_id} lacks")
        layout.check(env.reset(seed=0)[0])
        quickest = float("inf")
        for _ in range(3):
            start = time.perf_counter()
            observation, _, terminated, truncated, _ = env.step(actions[0])
            quickest = min(quickest, time.perf_counter() - start)
            if terminated or truncated:
                break
            layout.check(observation)
        own_limit = env.spec and env.spec.max_episode_steps
    step_cap = args.max_episode_steps or (-(-own_limit // args.frame_skip) if own_limit else None)
    return Task(args, layout, len(actions), step_cap, slow=quickest * args.frame_skip > SLOW_STEP_SECONDS)
