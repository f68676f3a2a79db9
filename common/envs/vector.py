"""One vector environment for the scripts, whatever is behind it. Rewards and endings are the task's own."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.envs.atari import MAX_FRAMES, Emulators
from common.envs.groups import Groups
from common.envs.obs import Obs
from common.envs.spaces import Arrays
from common.errors import RunError
from common.processes import Stalled

if TYPE_CHECKING:
    from common.envs.task import Task

TRAINING, EVALUATION, CALIBRATION, GLOBALS = range(4)  # what a run's random streams are for
ENDLESS_EPISODE_STEPS = 100_000  # where evaluation truncates an episode of a task that has no time limit


class Episode(NamedTuple):
    """An episode that has ended. On Atari it is a whole game, with all of its lives."""

    env: int
    episodic_return: float  # in the task's own units
    length: int
    truncated: bool
    info: dict[str, Any]  # of its last step


class Info(Mapping[str, np.ndarray]):
    """Gymnasium's info. info["lives"] has a row for each environment, of zeros for any that gave no such entry."""

    def __init__(self, each: list[dict[str, Any]]) -> None:
        self.each = each  # one dict for each environment

    def __getitem__(self, key: str) -> np.ndarray:
        given = [info[key] for info in self.each if key in info]
        if not given:
            raise KeyError(key)
        return np.array([info[key] if key in info else np.zeros_like(given[0]) for info in self.each])

    def __iter__(self) -> Iterator[str]:
        return iter({key: None for info in self.each for key in info})

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(slots=True)
class TimeStep:
    """What N environments give for one action each. Tensors are on the CPU, and all but observations are (N,)."""

    obs: Obs  # what to act on next; where `episode_start` is set, the start of a new episode
    info: Info  # what came with `obs`
    reward: Tensor  # raw
    terminated: Tensor  # nothing follows that is worth bootstrapping from
    truncated: Tensor  # a time limit cut the episode short: bootstrap from `final_obs`. Never set with `terminated`.
    life_lost: Tensor  # on Atari, with a life left
    given_up: Tensor  # terminated by --negative-reward-limit
    episode_start: Tensor
    final_obs: Obs  # what the action led to, before any reset
    final_info: Info
    episodes: list[Episode]  # those that ended


def seeds(count: int, seed: int, *stream: int) -> np.ndarray:
    """Seeds below 2^31 that have nothing to do with those of another run or stream."""
    return (np.random.SeedSequence(seed, spawn_key=stream).generate_state(count) >> 1).astype(np.int64)


def seed_everything(seed: int) -> None:
    """The algorithms draw from torch alone, but an environment may use the global generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """What is drawn here depends on `seed` alone, and leaves the training's random streams as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        seed_everything(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def as_obs(frames: Arrays) -> Obs:
    return Obs(torch.from_numpy(frames[0]), torch.from_numpy(frames[1]))


class Envs:
    """One environment for each seed. An episode that ends restarts within the same step, so no transition is false."""

    def __init__(
        self,
        task: Task,
        seeds: np.ndarray,
        cores: int = 1,
        *,
        training: bool = True,
        record: bool = False,
        overlap: bool = True,
        isolated: bool | None = None,
        waiting: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        """Without `overlap` a step waits for `receive`, which is quicker when the caller needs every core meanwhile.

        `isolated` gives each environment a process. `waiting` is entered whenever their own code may be running.
        """
        self.task, self.count, self.overlap = task, len(seeds), overlap
        self.waiting = waiting or contextlib.nullcontext()
        isolated = task.isolated if isolated is None else isolated
        self.backend: Emulators | Groups
        with self.waiting:
            if task.in_cpp:
                self.backend = Emulators(task.args, task.atari_options, seeds, cores, record)
            else:
                groups = self.count if isolated else cores if task.slow else 1
                self.backend = Groups(task, seeds, groups, not isolated, record)
        self.step_cap = task.step_cap or (np.inf if training else ENDLESS_EPISODE_STEPS)
        self.patience = task.args.negative_reward_limit if training else None
        self.returns = np.zeros(self.count)
        self.lengths, self.negatives = np.zeros((2, self.count), int)
        self.nowhere = torch.zeros(self.count, dtype=torch.bool)

    def reset(self) -> TimeStep:
        """Start the first episodes."""
        with self.waiting:
            frames, infos = self.backend.reset(np.ones(self.count, bool))
        obs, info, no = as_obs(frames), Info(infos), self.nowhere
        self.lives = [each.get("lives", 0) for each in infos]
        return TimeStep(obs, info, torch.zeros(self.count), no, no, no, no, ~no, obs, info, [])

    def step(self, actions: Tensor) -> TimeStep:
        self.send(actions)
        return self.receive()

    def send(self, actions: Tensor) -> None:
        """Begin a step. Until `receive`, the emulators run beside whatever the caller does."""
        self.actions = actions.cpu().numpy()
        listed, most = self.actions.tolist(), self.task.num_actions - 1
        if (
            self.actions.shape != (self.count,)
            or self.actions.dtype.kind != "i"
            or not 0 <= min(listed) <= max(listed) <= most
        ):
            raise RunError(f"the agent must choose {self.count} actions from 0 to {most}, and it chose {listed}")
        if self.overlap:
            self.backend.send(self.actions)

    def receive(self) -> TimeStep:
        with self.waiting:
            if not self.overlap:
                self.backend.send(self.actions)
            frames, infos, rewards, terminated, truncated = self.backend.receive()
        self.returns += rewards
        self.lengths += 1
        life_lost = given_up = self.nowhere
        if self.task.atari_options:
            # Some games show no lives for a few frames before they end; the ending itself counts for that life.
            life_lost = torch.tensor(
                [0 < i.get("lives", 0) < lives for i, lives in zip(infos, self.lives, strict=True)]
            )
        if self.task.atari_options.get("noop_max"):  # they count as frames; without them, the step cap is exact
            last_frame = MAX_FRAMES - (self.task.args.frame_skip or 1)
            truncated = truncated | np.array([info.get("episode_frame_number", 0) > last_frame for info in infos])
        if self.patience:
            self.negatives = (self.negatives + 1) * (rewards * self.task.args.reward_scale < 0)
            given_up = torch.from_numpy((self.negatives >= self.patience) & ~terminated)
            terminated = terminated | given_up.numpy()

        over = terminated | truncated | (self.lengths >= self.step_cap)
        obs, info = final_obs, final_info = as_obs(frames), Info(infos)
        episodes = [
            Episode(env, self.returns[env].item(), self.lengths[env].item(), not terminated[env], infos[env])
            for env in over.nonzero()[0].tolist()
        ]
        if episodes:
            self.returns[over] = self.lengths[over] = self.negatives[over] = 0
            with self.waiting:
                frames, infos = self.backend.reset(over)
            obs, info = as_obs(frames), Info(infos)
        if self.task.atari_options:
            self.lives = [each.get("lives", 0) for each in infos]
        reward, ended, cut, start = map(
            torch.from_numpy, (rewards.astype(np.float32), terminated, over & ~terminated, over)
        )
        return TimeStep(obs, info, reward, ended, cut, life_lost, given_up, start, final_obs, final_info, episodes)

    def close(self) -> None:
        with contextlib.suppress(Stalled), self.waiting:
            self.backend.close()
