"""Atari games: their options, how an episode starts, and ale-py's C++ vector environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, RepeatAction

from common.envs.spaces import Arrays
from common.errors import UsageError
from common.flags import Flags

MAX_FRAMES = 108_000  # half an hour of play
# What --env-kwargs takes: each option's default, and the values that it may have.
OPTIONS: dict[str, tuple[Any, Any]] = {
    "repeat_action_probability": (0.0, None),
    "noop_max": (30, range(1001)),  # 0 with sticky actions, which take the place of no-ops (Machado et al. 2018)
    "noop_min": (1, range(2)),  # 0 is ale-py's own start: any FIRE first, then 0 to noop_max - 1 no-ops
    "use_fire_reset": (False, (False, True)),
    "full_action_space": (False, (False, True)),
    "mode": (None, range(256)),
    "difficulty": (None, range(4)),
    "obs_type": ("rgb", ("rgb", "ram")),
}
FORMAT_4_STARTS = {"noop_max": 30, "noop_min": 0, "use_fire_reset": True}  # the defaults of formats 1 to 4


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def game_options(spec: EnvSpec, env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The options in force: the defaults, under the id's, under --env-kwargs."""
    if not isinstance(spec.kwargs.get("frameskip", 1), int):
        raise UsageError(
            f"--env-id {spec.id} skips 2 to 4 frames at random, which is not supported; "
            f"use {spec.name}NoFrameskip-v4, or ALE/{spec.name}-v5 for sticky actions"
        )
    given = {key: value for key, value in spec.kwargs.items() if key in OPTIONS} | env_kwargs
    for key, value in given.items():
        if key not in OPTIONS:
            raise UsageError(f"--env-kwargs: Atari games take {', '.join(OPTIONS)}; not {key!r}")
        default, values = OPTIONS[key]
        if values is None:
            valid = type(value) in (int, float) and 0 <= value <= 1
        else:
            valid = value is default or (type(value) is type(values[0]) and value in values)
        if not valid:
            raise UsageError(f"--env-kwargs: {value!r} is no value for {key}, whose default is {default}")
    no_noops = {"noop_max": 0} if given.get("repeat_action_probability") else {}
    return {key: default for key, (default, _) in OPTIONS.items()} | no_noops | given


class Game(gym.Wrapper[Any, Any, Any, Any]):
    """A game, one frame a step. An episode starts with 1 to noop_max no-ops and then, if it is asked for, FIRE."""

    def __init__(self, spec: EnvSpec, options: dict[str, Any], render_mode: str | None) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)  # or it prints a banner
        passed = {key: options[key] for key in ("repeat_action_probability", "full_action_space", "obs_type")}
        game: Any = gym.make(
            spec,
            frameskip=1,
            max_num_frames_per_episode=None,
            render_mode=render_mode,
            disable_env_checker=True,
            **passed,
        ).unwrapped
        for key, valid in ("mode", game.ale.getAvailableModes()), ("difficulty", game.ale.getAvailableDifficulties()):
            if options[key] is not None and options[key] not in valid:
                raise UsageError(f"--env-kwargs: {spec.id} has no {key} {options[key]}; choose from {valid}")
        game._game_mode, game._game_difficulty = options["mode"], options["difficulty"]  # set by a seeded reset
        super().__init__(game)
        # Five of the 57 games spend frames on their own start, before any no-op.
        self.options = options | {"game": spec.kwargs["game"], "first_frame": game.ale.getEpisodeFrameNumber()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        meanings, most = self.get_wrapper_attr("get_action_meanings")(), self.options["noop_max"]
        actions = (
            [meanings.index("NOOP")] * int(self.np_random.integers(1, most + 1)) if most and "NOOP" in meanings else []
        )
        if self.options["use_fire_reset"] and "FIRE" in meanings:
            actions.append(meanings.index("FIRE"))
        for action in actions:
            obs, _, terminated, _, info = self.env.step(action)
            if terminated:
                obs, info = self.env.reset(options=options)
        return obs, info


def inspect(env: gym.Env[Any, Any], args: Flags) -> tuple[dict[str, Any], list[str]]:
    """The options of the game in `env`, and the names of its wrappers other than the ones that the flags describe."""
    wrappers, skipped = [], args.frame_skip == 1 and env.observation_space.shape == (128,)
    while not isinstance(env, Game):
        if not isinstance(env, gym.Wrapper):
            raise UsageError("make_env must make an Atari game with common.make, which sets its protocol")
        if type(env) is AtariPreprocessing:
            found = env.frame_skip, env.screen_size[0], env.screen_size[1], env.grayscale_obs
            usual = found == (args.frame_skip, args.frame_size, args.frame_size, args.grayscale)
            usual &= not (env.noop_max or env.terminal_on_life_loss or env.scale_obs)
        else:
            usual = type(env) is RepeatAction and env.num_repeats == args.frame_skip and args.frame_size is None
        wrappers += [] if usual and not skipped else [type(env).__name__]
        skipped, env = skipped or usual, env.env
    return env.options, wrappers if skipped or wrappers else ["no preprocessing"]


def runs_in_cpp(options: dict[str, Any], wrappers: list[str]) -> bool:
    """ale-py's vector environment takes no wrapper, mode, difficulty or RAM, and cannot fire after its no-ops."""
    plain = not wrappers and (options["mode"], options["difficulty"], options["obs_type"]) == (None, None, "rgb")
    if not plain and not options["noop_min"]:
        raise UsageError("a run with ale-py's own starts (noop_min 0) takes no wrapper, mode, difficulty or RAM")
    return plain and not (options["use_fire_reset"] and options["noop_min"] and options["noop_max"])


class Emulators:
    """One emulator for each seed. An episode that ends stays ended until `reset`, so its last frames can be read."""

    def __init__(self, args: Flags, options: dict[str, Any], seeds: np.ndarray, threads: int, record: bool) -> None:
        assert args.frame_skip and args.frame_stack and args.frame_size
        self.seeds: np.ndarray | None = seeds
        # ale-py draws 0 to noop_max - 1 no-ops. With one more, and a 0 drawn again, that is DeepMind's 1 to noop_max.
        self.redraw, self.first_frame = bool(options["noop_min"] and options["noop_max"]), options["first_frame"]
        # Clipping, lost lives and the frame cap are done in Python: ale-py's own hide the score, restart the whole
        # game, and return a stale last frame.
        passed = {
            key: options[key] for key in ("game", "repeat_action_probability", "use_fire_reset", "full_action_space")
        }
        passed |= {"noop_max": options["noop_max"] + self.redraw, "frameskip": args.frame_skip}
        passed |= {"reward_clipping": False, "max_num_frames_per_episode": 2**30}
        self.ale = AtariVectorEnv(
            num_envs=len(seeds),
            num_threads=min(threads, len(seeds)),
            stack_num=args.frame_stack,
            img_height=args.frame_size,
            img_width=args.frame_size,
            grayscale=bool(args.grayscale),
            **passed,
        )
        # The vector environment cannot render. A twin with the first seed and the same actions plays the same episode.
        in_colour: dict[str, Any] = {"stack_num": 1, "img_height": 210, "img_width": 160, "grayscale": False}
        self.twin = AtariVectorEnv(num_envs=1, num_threads=1, **in_colour, **passed) if record else None
        self.no_vector = np.zeros((len(seeds), args.frame_stack, 0), np.float32)

    def frames_and_infos(self, stacks: np.ndarray, info: dict[str, np.ndarray]) -> tuple[Arrays, list[dict[str, Any]]]:
        keys = "lives", "episode_frame_number", "frame_number"
        infos = [dict(zip(keys, row, strict=True)) for row in zip(*(info[key].tolist() for key in keys), strict=True)]
        return (stacks.reshape(*stacks.shape[:4], -1), self.no_vector), infos

    def reset(self, mask: np.ndarray) -> tuple[Arrays, list[dict[str, Any]]]:
        """Start new episodes where `mask` is set, as it must be everywhere the first time."""
        while mask.any():
            seeds, self.seeds = self.seeds, None
            stacks: np.ndarray
            stacks, info = self.ale.reset(seed=seeds, options={"reset_mask": mask})
            if self.twin and mask[0]:
                self.screen: np.ndarray = self.twin.reset(seed=None if seeds is None else seeds[:1])[0]
            mask = mask & (info["episode_frame_number"] == self.first_frame) & self.redraw
        return self.frames_and_infos(stacks, info)

    def send(self, actions: np.ndarray) -> None:
        self.ale.send(actions)
        if self.twin:
            self.screen = self.twin.step(actions[:1])[0]

    def receive(self) -> tuple[Arrays, list[dict[str, Any]], np.ndarray, np.ndarray, np.ndarray]:
        """Frames, infos, rewards, terminated and truncated."""
        stacks, rewards, terminated, truncated, info = self.ale.recv()
        return *self.frames_and_infos(stacks, info), rewards, terminated, truncated

    def render(self) -> np.ndarray:
        return self.screen[0, 0]

    def close(self) -> None:
        del self.ale, self.twin  # which joins their threads
