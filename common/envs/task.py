"""What --env-id, the environment flags and the script's make_env come to: tried once, so that faults show early."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import cv2
import gymnasium as gym
import numpy as np
import torch

from common.envs import atari, groups, registry, vector
from common.envs.inputs import Inputs
from common.envs.obs import Obs
from common.envs.spaces import LARGEST_BOUND, Layout, Misdescribed, list_actions
from common.errors import UsageError
from common.flags import Flags, read_literal

SLOW_STEP_SECONDS = 5e-4  # past this, a step is worth sending to another process
LARGEST_BOARD = 20  # an image with no longer side is a board
MEAN_FRAME_STEPS, SCALE_STEPS = 1_000, 300  # of random play
DEFAULTS = {
    "frame_skip": 1,
    "frame_stack": 1,
    "grayscale": False,
    "clip_rewards": False,
    "terminal_on_life_loss": False,
}
RAM_DEFAULTS = DEFAULTS | {"frame_skip": 4, "frame_stack": 4, "clip_rewards": True, "terminal_on_life_loss": True}
SCREEN_DEFAULTS = RAM_DEFAULTS | {"frame_size": 84, "grayscale": True}


def with_task_defaults(args: Flags, old_starts: bool) -> Flags:
    """The flags with every None that depends on the task filled in. With `old_starts`, Atari starts as in format 4."""
    env_id, env_kwargs = args.env_id, read_literal("env_kwargs", args.env_kwargs)
    if "Deterministic-v" in env_id and (same := env_id.replace("Deterministic", "NoFrameskip")) in gym.registry:
        print(f"{env_id} no longer exists; running {same} with frame skip {args.frame_skip or 4}")
        env_id = same
    spec = registry.find_spec(env_id)
    if not isinstance(env_kwargs, dict):
        raise UsageError(f'--env-kwargs must be a JSON object such as {{"size": 8}}, not {args.env_kwargs}')
    defaults = DEFAULTS
    if atari.is_atari(spec):
        env_kwargs = (atari.FORMAT_4_STARTS if old_starts else {}) | env_kwargs
        defaults = RAM_DEFAULTS if atari.game_options(spec, env_kwargs)["obs_type"] == "ram" else SCREEN_DEFAULTS
        longest = atari.MAX_FRAMES // (args.frame_skip or 4)
        defaults = defaults | {"max_episode_steps": longest}
        if (args.max_episode_steps or 1) > longest:
            raise UsageError(f"--max-episode-steps can be at most {longest}: an Atari game lasts 108,000 frames")
        if args.action_table is not None:
            raise UsageError("--action-table has no effect on Atari, whose actions are discrete already; drop it")
    elif args.terminal_on_life_loss:
        raise UsageError(f"--terminal-on-life-loss is for Atari, and {env_id} has no lives; drop it")
    # The values themselves are recorded, so that the run does not depend on a file that may change.
    return args.changed(
        env_id=env_id,
        env_kwargs=json.dumps(env_kwargs, sort_keys=True),
        action_table=args.action_table and json.dumps(read_literal("action_table", args.action_table)),
        **{name: value for name, value in defaults.items() if getattr(args, name) is None},
    )


def legal_actions(info: dict[str, Any], count: int) -> np.ndarray:
    """Random play keeps to Gymnasium's action_mask, if the task gives one."""
    mask = np.ravel(info.get("action_mask", ()))
    return mask.nonzero()[0] if len(mask) == count and mask.any() else np.arange(count)


class Task:
    """A network reads `num_actions` and `image_shape`, and calls `inputs`. The rest is for the vector environment."""

    def __init__(self, args: Flags, make_env: Callable[[Any], gym.Env[Any, Any]]) -> None:
        cv2.setNumThreads(0)
        self.args, self.make_env = args, make_env
        spec = registry.find_spec(args.env_id)
        self.spec = cloudpickle.dumps(spec)  # a child process may have no other way to register it
        self.atari_options: dict[str, Any] = {}
        self.wrappers: list[str] = []
        self.calibrates = True  # unless the network is about to get saved weights
        self.rescaled = self.slow = self.isolated = self.in_cpp = False
        self.sample: list[Obs] = []  # a few single frames

        with groups.blaming(args.env_id), vector.own_randomness(0), contextlib.closing(self.first_env()) as env:
            if atari.is_atari(spec):
                self.atari_options, self.wrappers = atari.inspect(env, args)
                self.in_cpp = atari.runs_in_cpp(self.atari_options, self.wrappers) and not args.process_per_env
            resized = registry.is_atari_screen(env)  # by make_env
            self.layout = Layout(env.observation_space, *(() if resized else (args.frame_size, bool(args.grayscale))))
            self.actions = list_actions(args, env.action_space)
            self.num_actions, self.image_shape = len(self.actions), self.layout.image_shape
            self.fps = (60 if self.atari_options else env.metadata.get("render_fps") or 30) / (args.frame_skip or 1)
            own_limit = time_limit(env)
            self.step_cap = args.max_episode_steps or (-(-own_limit // (args.frame_skip or 1)) if own_limit else None)
            if not self.in_cpp:
                self.try_out(env)

    def make(self, record: bool = False) -> gym.Env[Any, Any]:
        """One environment, which can render if it is to be recorded."""
        if self.args.env_id not in gym.registry and ":" not in self.args.env_id:
            with contextlib.suppress(UsageError):
                registry.find_spec(self.args.env_id)
            gym.registry.setdefault(self.args.env_id, cloudpickle.loads(self.spec))
        return self.make_env(self.args if record else self.args.changed(capture_video=False, render=False))

    def first_env(self) -> gym.Env[Any, Any]:
        args = self.args
        try:
            return self.make(record=True)
        except (gym.error.Error, ImportError) as error:
            raise UsageError(f"--env-id {args.env_id} cannot be made: {' '.join(str(error).split())}") from None
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            if args.env_kwargs == "{}" and "render_mode" not in str(error):
                raise
            given = "--capture-video or --render" if "render_mode" in str(error) else f"--env-kwargs {args.env_kwargs}"
            raise UsageError(
                f"{args.env_id} does not take {given}: {str(error).split(' was raised from')[0]}"
            ) from None

    def try_out(self, env: gym.Env[Any, Any]) -> None:
        """Take a few steps, to learn whether the task is as it says, how slow it is, and if it shares a process."""
        args, self.quickest = self.args, float("inf")
        try:
            alone = list(self.play(env, seed=0, steps=3))
        except Misdescribed as error:
            raise UsageError(f"the environment {args.env_id} {error}; make them agree") from None
        self.sample = [vector.as_obs((images, vectors))[0] for images, vectors, _ in alone]
        self.slow = self.quickest > SLOW_STEP_SECONDS and args.process_per_env is None
        if args.capture_video or args.render:
            try:
                picture: Any = env.render() if "rgb_array" in env.metadata.get("render_modes", []) else None
            except Exception as error:
                picture = error
            if np.ndim(picture) not in (2, 3):
                raise UsageError(
                    f"--capture-video and --render need pictures from render(), and {args.env_id} gave {picture!r:.200}"
                )
        if args.process_per_env is None and args.num_envs > 1 and not self.atari_options:
            self.isolated = self.is_disturbed(env, alone)
        self.isolated |= bool(args.process_per_env)

    def play(self, env: gym.Env[Any, Any], seed: int, steps: int) -> Iterator[tuple[np.ndarray, ...]]:
        """The frame and the outcome of a reset, and of the first legal action for so many steps of one episode."""
        observation, info = env.reset(seed=seed)
        yield *self.layout.read([observation]), np.zeros(3)
        for _ in range(steps):
            action, start = self.actions[legal_actions(info, self.num_actions)[0]], time.perf_counter()
            observation, reward, terminated, truncated, info = env.step(action)
            self.quickest = min(self.quickest, time.perf_counter() - start)
            yield *self.layout.read([observation]), np.append(np.ravel(reward), [terminated, truncated])  # type: ignore[call-overload]
            if terminated or truncated:
                return

    def is_disturbed(self, env: gym.Env[Any, Any], alone: list[tuple[np.ndarray, ...]]) -> bool:
        """Does a second instance in this process fail, or change the steps that the first repeats when it is alone?"""

        def as_alone(steps: list[tuple[np.ndarray, ...]]) -> bool:
            return len(steps) == len(alone) and all(map(np.array_equal, sum(steps, ()), sum(alone, ()), strict=True))

        repeats = as_alone(list(self.play(env, seed=0, steps=3)))
        steps = self.play(env, seed=0, steps=3)
        first = next(steps)
        with contextlib.ExitStack() as stack:
            try:
                with vector.own_randomness(1):  # sharing NumPy's global generator does no harm
                    others = self.play(stack.enter_context(contextlib.closing(self.make())), seed=1, steps=120)
                    next(others)
                    deadline = time.monotonic() + 0.1
                    with contextlib.suppress(Exception):  # a later fault is the training's to meet
                        any(time.monotonic() > deadline for _ in others)
            except Exception, SystemExit:
                return True
            return repeats and not as_alone([first, *steps])

    @property
    def is_board(self) -> bool:
        return 0 < max(self.image_shape[:2]) <= LARGEST_BOARD

    def threads(self, cores: int) -> int:
        """Without large images there is so little arithmetic that waking a second thread costs more than it saves."""
        return cores if self.layout.images and not self.is_board else 1

    def inputs(self, center_frames: bool, scale_inputs: bool) -> Inputs:
        """The mean frame and the scale of each input. An Atari screen's pixels always run from 0 to 255."""
        screen = self.atari_options.get("obs_type") == "rgb" and not self.wrappers
        inputs = Inputs(self.layout, self.args.frame_stack or 1, center_frames, scale_inputs and not screen)
        if not self.calibrates:
            return inputs
        if inputs.mean_frame is not None:
            self.rescaled = inputs.measure(self.random_play(MEAN_FRAME_STEPS))
        elif inputs.rescale:
            unbounded = any(part.bounds.max() > LARGEST_BOUND for part in self.layout.vectors + self.layout.images)
            if unbounded or inputs.measure(self.sample):
                self.rescaled = inputs.measure(self.random_play(SCALE_STEPS))
        return inputs

    def blank_obs(self) -> Obs:
        """A batch of one, for a network to find its sizes with."""
        return vector.as_obs(self.layout.blank(1, self.args.frame_stack or 1))

    def random_play(self, steps: int) -> Iterator[Obs]:
        stream = vector.seeds(1, self.args.seed, vector.CALIBRATION)
        with vector.own_randomness(stream.item()), contextlib.closing(vector.Envs(self, stream)) as envs:
            timestep = envs.reset()
            for _ in range(steps):
                yield timestep.obs[0, -1]
                legal = torch.from_numpy(legal_actions(timestep.info.each[0], self.num_actions))
                timestep = envs.step(legal[torch.randint(len(legal), (1,))])

    def protocol(self) -> dict[str, Any]:
        """What must be equal for two scores to be compared, beside the policy."""
        options, args = self.atari_options, self.args
        return {
            "sticky_actions": options.get("repeat_action_probability", 0.0),
            "noop_max": options.get("noop_max", 0),
            "noop_min": options.get("noop_min", 0) if options.get("noop_max") else 0,
            "fire_at_reset": options.get("use_fire_reset", False),
            "full_action_space": options.get("full_action_space", False),
            "mode": options.get("mode"),
            "difficulty": options.get("difficulty"),
            "obs_type": "ram" if options.get("obs_type") == "ram" else "image" if self.layout.images else "vector",
            "wrappers": self.wrappers,
            "terminal_on_life_loss": args.terminal_on_life_loss,
            "frame_skip": args.frame_skip,
            "max_episode_steps": self.step_cap or vector.ENDLESS_EPISODE_STEPS,
        } | ({} if options else {"env_kwargs": json.loads(args.env_kwargs)})

    def __str__(self) -> str:
        args, (height, width, channels), size = self.args, self.image_shape, len(self.layout.states)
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
        if options := self.atari_options:
            facts.append(f"sticky actions {options['repeat_action_probability']:g}")
            facts.append(f"up to {options['noop_max']} no-ops" if options["noop_max"] else "no no-ops")
            facts += ["FIRE at reset"] * options["use_fire_reset"] + [f"wrapped in {name}" for name in self.wrappers]
            facts += [f"{key} {options[key]}" for key in ("mode", "difficulty") if options[key] is not None]
            facts.append("a lost life cuts the bootstrap" if args.terminal_on_life_loss else "lost lives ignored")
        if args.negative_reward_limit:
            facts.append(f"training episodes end after {args.negative_reward_limit} negative rewards in a row")
        endless = f"no time limit (evaluation truncates an episode at {vector.ENDLESS_EPISODE_STEPS:,} steps)"
        facts.append(f"at most {self.step_cap:,} steps an episode" if self.step_cap else endless)
        lines = [f"{args.env_id}: {', '.join(facts)}"]
        if self.layout.left_out:
            lines.append(f"Left out of the observations, for not being numbers: {', '.join(self.layout.left_out)}")
        if not isinstance(self.actions, range) and not args.action_table:
            shown = [f"{i} is {json.dumps(a, default=lambda x: x.tolist())}" for i, a in enumerate(self.actions[:32])]
            lines.append(f"Actions: {'; '.join(shown)}" + ("; and so on" if self.num_actions > 32 else ""))
        if self.rescaled:
            lines.append("Some inputs are far from a scale of 1 under random play, so the network rescales them")
        if self.isolated and not args.process_per_env:
            lines.append("Two instances of this task cannot share a process, so each environment gets its own")
        return "\n".join(lines)


def time_limit(env: gym.Env[Any, Any]) -> int | None:
    """In the frames of the environment that gym.make gave."""
    limits = []
    while isinstance(env, gym.Wrapper):
        limits += [env._max_episode_steps] if isinstance(env, gym.wrappers.TimeLimit) else []
        env = env.env
    return limits[-1] if limits else None
