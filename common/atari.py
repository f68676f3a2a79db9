"""Atari games, on ale-py's C++ vector environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec

from common.errors import Refused
from common.flags import Flags
from common.observations import Arrays

MAX_FRAMES = 108_000  # half an hour of play
DEFAULTS = {
    "frame_skip": 4,
    "frame_stack": 4,
    "frame_size": 84,
    "grayscale": True,
    "clip_rewards": True,
    "terminal_on_life_loss": True,
}
OPTIONS = {"repeat_action_probability": 0.0, "noop_max": 30, "use_fire_reset": True, "full_action_space": False}


# ale-py has no v4 id for its newer games, of which Surround is one of the usual 57.
for _spec in [spec for spec in gym.registry.values() if spec.namespace == "ALE"]:
    if (_name := f"{_spec.name}NoFrameskip-v4") not in gym.registry:
        gym.register(_name, _spec.entry_point, kwargs=_spec.kwargs | {"frameskip": 1, "repeat_action_probability": 0.0})


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def game_options(spec: EnvSpec, env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The game and the emulator's options: from the id, then from --env-kwargs."""
    from_id = dict(spec.kwargs)
    game = from_id.pop("game")
    if not isinstance(from_id.pop("frameskip", 1), int):
        name = spec.name
        raise Refused(
            f"--env-id {spec.id} skips 2 to 4 frames at random, which is not supported; "
            f"use {name}NoFrameskip-v4, or ALE/{name}-v5 for sticky actions"
        )
    from_id.pop("max_num_frames_per_episode", None)
    options = OPTIONS | from_id | env_kwargs
    for key, value in options.items():
        if key not in OPTIONS:
            raise Refused(f"--env-kwargs: Atari games take {', '.join(OPTIONS)}; not {key!r}")
        kinds, most = ((int, float), 1) if key == "repeat_action_probability" else ((type(OPTIONS[key]),), 1000)
        if type(value) not in kinds or not 0 <= value <= most:
            raise Refused(f"--env-kwargs: {value!r} is no value for {key}, whose default is {OPTIONS[key]}")
    return {"game": game, **options}


def count_actions(options: dict[str, Any]) -> int:
    return len(AtariVectorEnv(num_envs=1, num_threads=1, **options).ale.get_action_set())


class Emulators:
    """One emulator for each seed. A game that ends stays ended until `reset`, so its last frames can be read."""

    def __init__(self, args: Flags, options: dict[str, Any], seeds: np.ndarray, threads: int, film: bool) -> None:
        assert args.frame_skip and args.frame_stack and args.frame_size
        self.seeds: np.ndarray | None = seeds
        self.last_frame = MAX_FRAMES - args.frame_skip
        self.fps = 60 / args.frame_skip
        # Clipping, lost lives and the frame cap are done in Python: ale-py's own hide the score, restart the whole
        # game, and return a stale last frame.
        options = options | {
            "frameskip": args.frame_skip,
            "reward_clipping": False,
            "max_num_frames_per_episode": 2**30,
        }
        self.ale = AtariVectorEnv(
            num_envs=len(seeds),
            num_threads=min(threads, len(seeds)),
            stack_num=args.frame_stack,
            img_height=args.frame_size,
            img_width=args.frame_size,
            grayscale=bool(args.grayscale),
            **options,
        )
        # The vector environment cannot render. A twin with the first seed and the same actions plays the same game.
        in_colour: dict[str, Any] = {"stack_num": 1, "img_height": 210, "img_width": 160, "grayscale": False}
        self.twin = AtariVectorEnv(num_envs=1, num_threads=1, **in_colour, **options) if film else None
        self.no_vector = np.zeros((len(seeds), args.frame_stack, 0), np.float32)

    def frames(self, stacks: np.ndarray) -> Arrays:
        return stacks.reshape(*stacks.shape[:4], -1), self.no_vector

    def reset(self, mask: np.ndarray) -> Arrays:
        """Start new games where `mask` is set, as it must be everywhere the first time."""
        seeds, self.seeds = self.seeds, None
        stacks: np.ndarray
        stacks, info = self.ale.reset(seed=seeds, options={"reset_mask": mask})
        self.lives = info["lives"]
        if self.twin and mask[0]:
            self.screen: np.ndarray = self.twin.reset(seed=None if seeds is None else seeds[:1])[0]
        return self.frames(stacks)

    def send(self, actions: np.ndarray) -> None:
        self.ale.send(actions)
        if self.twin:
            self.screen = self.twin.step(actions[:1])[0]

    def receive(self) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Frames, rewards, terminated, truncated, and where a life was lost."""
        stacks, rewards, terminated, _, info = self.ale.recv()
        # Some games show no lives for a few frames before they end; the ending itself counts for that life.
        life_lost = (info["lives"] < self.lives) & (info["lives"] > 0)
        self.lives = info["lives"]
        return self.frames(stacks), rewards, terminated, info["episode_frame_number"] > self.last_frame, life_lost

    def render(self) -> np.ndarray:
        return self.screen[0, 0]

    def close(self) -> None:
        del self.ale, self.twin  # which joins their threads
