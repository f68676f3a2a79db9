"""Small environments whose right answers are known."""

import os
import random
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.first(), {}

    def first(self):
        return 0

    def step(self, action):
        self.t += 1
        return *self.move(action), {}


class Constant(Probe):
    """The same reward for ever, unless `length` ends it."""

    def __init__(self, reward=1.0, length=None):
        self.reward, self.length = reward, length

    def move(self, action):
        return 0, self.reward, self.t == self.length, False


class Chain(Probe):
    """Action 1 leads on from state 0 to state 1, where action 0 pays 1. Action 0 in state 0 pays 0.2 and ends."""

    observation_space = spaces.Discrete(2)

    def move(self, action):
        if self.t == 1:
            return 1, 0.2 * (action == 0), action == 0, False
        return 1, float(action == 0), True, False


class Doubling(Probe):
    """Rewards 1, 2, 4, 8, and the step's number to see."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, truncate=False):
        self.truncate = truncate

    def first(self):
        return np.float32([0])

    def move(self, action):
        return np.float32([self.t]), 2 ** (self.t - 1), self.t == 4 and not self.truncate, self.t == 4 and self.truncate


class Cutoff(Probe):
    """State 0 leads to state 1 and is cut there. State 1 pays 1 and ends. So V(0) = gamma, by bootstrapping alone."""

    observation_space = spaces.Discrete(2)

    def first(self):
        self.state = int(self.np_random.integers(2))
        return self.state

    def move(self, action):
        return 1, float(self.state), self.state == 1, self.state == 0


class Recall(Probe):
    """A cue, two blanks, and then 1 for naming the cue or -1 for missing it."""

    observation_space = spaces.Discrete(4)

    def first(self):
        self.cue = int(self.np_random.integers(2))
        return self.cue

    def move(self, action):
        return 2 + (self.t == 2), (2 * (action == self.cue) - 1) * (self.t == 3), self.t == 3, False


class Lottery(Probe):
    """Each environment always has one length of episode, which is also the score."""

    length = None

    def move(self, action):
        self.length = self.length or int(self.np_random.integers(1, 60))
        return 0, 1.0, self.t == self.length, False


class Scripted(Probe):
    """One-step episodes with these scores, the last repeated for ever."""

    def __init__(self, scores):
        self.scores = list(scores)

    def move(self, action):
        return 0, self.scores.pop(0) if len(self.scores) > 1 else self.scores[0], True, False


class Careless(Probe):
    """Draws from the global generators, as many hand-written environments do."""

    def move(self, action):
        return 0, np.random.rand() + random.random(), self.t == 5, False


class Faulty(Probe):
    """Goes wrong in one way, after so many steps."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, fault, after=150):
        self.fault, self.left = fault, after

    def first(self):
        return np.zeros(2, np.float32)

    def move(self, action):
        self.left -= 1
        fault = self.fault if self.left < 0 else None
        if fault == "raise":
            raise ZeroDivisionError("the reactor melted")
        if fault == "hang":
            open("hanging", "w").close()
            time.sleep(600)
        reward = {"reward": np.nan, "huge": 3e38}.get(fault, 1.0)
        return self.first() + (np.nan if fault == "observation" else 0), reward, self.t == 10, False


class Slow(Probe):
    """Slow enough to be shared among processes. It leaves a file named for each one that steps it."""

    observation_space = spaces.Box(0, 1, (2,))

    def first(self):
        return self.np_random.random(2, np.float32)

    def move(self, action):
        time.sleep(0.001)
        open(f"pid-{os.getpid()}", "w").close()
        return self.first(), self.np_random.random() + action, self.np_random.random() < 0.2, False


SPACES = {
    "discrete": spaces.Discrete(5, start=-2),
    "scalar": spaces.Box(-1, 1, ()),
    "table": spaces.Box(-1, 1, (5, 3), np.float64),
    "counts": spaces.MultiDiscrete([3, 4], start=[1, -1]),
    "bits": spaces.MultiBinary(6),
    "colour": spaces.Box(0, 255, (160, 160, 3), np.uint8),
    "channels-first": spaces.Box(0, 1, (3, 40, 50), np.float32),
    "grey": spaces.Box(0, 255, (48, 37), np.uint8),
    "board": spaces.Box(0, 1, (7, 7, 10), bool),
    "depth": spaces.Box(0, 4000, (20, 20, 1), np.uint16),
    "stacked": spaces.Box(0, 255, (2, 36, 36, 3), np.int64),
    "two-images": spaces.Tuple([spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Box(0, 1, (20, 30, 1))]),
    "both": spaces.Dict(
        screen=spaces.Box(0, 255, (36, 36, 3), np.uint8),
        state=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    ),
}
REFUSED = {
    "text": spaces.Text(5),
    "vast": spaces.Discrete(10**9),
}


class Any(Probe):
    """Random observations from a named space, nine actions that start at 3, and NumPy scalars throughout."""

    metadata: ClassVar = {"render_modes": []}
    action_space = spaces.Discrete(9, start=3)

    def __init__(self, space):
        self.observation_space = (SPACES | REFUSED)[space]

    def first(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def move(self, action):
        assert self.action_space.contains(action)
        return self.first(), np.float32(action == 11), np.bool_(self.t == 7), np.False_


class Clock(Probe):
    """Three steps. It writes the time into one and the same info, and succeeds if the last action is 1."""

    def __init__(self):
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.info.update(time=0, is_success=False)
        return 0, self.info

    def step(self, action):
        self.info.update(time=self.info["time"] + 1, is_success=np.bool_(action == 1))
        return 0, 0.0, self.info["time"] == 3, False, self.info


class Picture(Probe):
    """Bright noise of any shape."""

    def __init__(self, shape, dtype="uint8"):
        self.observation_space = spaces.Box(0, 255, shape, dtype, seed=0)

    def first(self):
        return self.observation_space.sample()

    def move(self, action):
        return self.first(), 0.0, self.t == 5, False


class Misdescribed(Constant):
    """Says that it gives one space, and gives another."""

    def __init__(self, says, gives):
        self.observation_space, self.first = SPACES[says], lambda: np.full(*gives)


class Buttons(Constant):
    action_space = spaces.MultiDiscrete([2, 3])

    def move(self, action):
        return 0, float(action @ [10, 1]), True, False


for probe in (
    Constant,
    Chain,
    Doubling,
    Cutoff,
    Recall,
    Lottery,
    Scripted,
    Careless,
    Faulty,
    Slow,
    Any,
    Clock,
    Picture,
    Misdescribed,
    Buttons,
):
    gym.register(f"{probe.__name__}-v0", probe)
