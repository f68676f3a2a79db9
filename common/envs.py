"""One vector environment for the scripts, whatever is behind it."""

import contextlib
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.atari import Emulators
from common.gym_envs import Groups
from common.observations import Arrays, Obs
from common.task import ENDLESS_GAME_STEPS, Task

TRAINING, EVALUATION, CALIBRATION, GLOBALS = range(4)  # what a run's random streams are for


class Game(NamedTuple):
    """A whole game that has ended, with its score in the task's own units."""

    env: int
    score: float
    length: int


class TimeStep(NamedTuple):
    """What N environments give for one action each. The tensors are on the CPU; all but the observations are (N,)."""

    obs: Obs  # what to act on next; where `first` is set, the start of a new game
    reward: Tensor  # to learn from: clipped and scaled
    terminated: Tensor  # nothing follows that is worth bootstrapping from: the game is over, or a life was lost
    truncated: Tensor  # a time limit cut the game short: bootstrap from `last_obs`. Never set with `terminated`.
    first: Tensor
    last_obs: Obs  # what the action led to, before any reset
    games: list[Game]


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
    """One environment for each seed. A game that ends restarts within the same step, so no transition is false."""

    def __init__(
        self,
        task: Task,
        seeds: np.ndarray,
        cores: int = 1,
        training: bool = True,
        film: bool = False,
        overlap: bool = True,
    ) -> None:
        """Without `overlap` a step waits for `receive`, which is quicker when the caller needs every core meanwhile."""
        self.args, self.count, self.overlap = task.args, len(seeds), overlap
        self.backend: Emulators | Groups
        if task.atari_options:
            self.backend = Emulators(task.args, task.atari_options, seeds, cores, film)
        else:
            self.backend = Groups(task.args, task.layout, seeds, cores if task.slow else 1, film)
        self.step_cap = task.step_cap or (np.inf if training else ENDLESS_GAME_STEPS)
        self.patience = task.args.negative_reward_limit if training else None
        self.scores = np.zeros(self.count)
        self.lengths = np.zeros(self.count, int)
        self.negatives = np.zeros(self.count, int)

    def reset(self) -> TimeStep:
        """Start the first games."""
        obs, never = as_obs(self.backend.reset(np.ones(self.count, bool))), torch.zeros(self.count, dtype=torch.bool)
        return TimeStep(obs, torch.zeros(self.count), never, never, ~never, obs, [])

    def step(self, actions: Tensor) -> TimeStep:
        self.send(actions)
        return self.receive()

    def send(self, actions: Tensor) -> None:
        """Begin a step. Until `receive`, the emulators run beside whatever the caller does."""
        self.actions = actions.cpu().numpy()
        if self.overlap:
            self.backend.send(self.actions)

    def receive(self) -> TimeStep:
        if not self.overlap:
            self.backend.send(self.actions)
        frames, rewards, terminated, truncated, life_lost = self.backend.receive()
        self.scores += rewards
        self.lengths += 1
        rewards = (rewards.clip(-1, 1) if self.args.clip_rewards else rewards) * self.args.reward_scale
        if self.patience:
            self.negatives = (self.negatives + 1) * (rewards < 0)
            given_up = (self.negatives >= self.patience) & ~terminated
            rewards, terminated = rewards - given_up * self.args.negative_reward_penalty, terminated | given_up

        over = terminated | truncated | (self.lengths >= self.step_cap)
        obs = last_obs = as_obs(frames)
        games = [Game(env, self.scores[env].item(), self.lengths[env].item()) for env in over.nonzero()[0].tolist()]
        if games:
            self.scores[over] = self.lengths[over] = self.negatives[over] = 0
            obs = as_obs(self.backend.reset(over))
        if self.args.terminal_on_life_loss:
            terminated = terminated | life_lost
        reward, ended, cut, first = map(
            torch.from_numpy, (rewards.astype(np.float32), terminated, over & ~terminated, over)
        )
        return TimeStep(obs, reward, ended, cut, first, last_obs, games)

    def close(self) -> None:
        self.backend.close()


def mean_frame(task: Task, steps: int = 1_000) -> Tensor:
    """The mean image under random play: in most games, the background."""
    stream = seeds(1, task.args.seed, CALIBRATION)
    with own_randomness(stream.item()), contextlib.closing(Envs(task, stream)) as envs:
        total = envs.reset().obs.image[0, -1].double()
        for _ in range(steps - 1):
            total += envs.step(torch.randint(task.num_actions, (1,))).obs.image[0, -1]
    return (total / steps).float()
