"""Small environments in the shapes that users bring, each with a known right answer."""

import os
import sys
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Task(gym.Env):
    """Nothing to see, and a reward of 1 for each of `length` steps. Subclasses change what they need."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)
    length = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward = self.reward(action)
        return self.observe(), reward, self.over(), False, {}

    def begin(self):
        pass

    def observe(self):
        return np.zeros(2, np.float32)

    def reward(self, action):
        return 1.0

    def over(self):
        return self.t >= self.length


class Timed(Task):
    """The return is `length`."""

    def __init__(self, length=5):
        self.length = length


class CoinLength(Task):
    """Half of the episodes return `short` and half `long`, whatever the policy."""

    def __init__(self, short=10, long=500):
        self.lengths = short, long

    def begin(self):
        self.length = self.lengths[self.np_random.integers(2)]


class SharedClock(Task):
    """All instances in a process count on one clock. Alone, an instance returns 100."""

    clock = 0

    def begin(self):
        SharedClock.clock = 0

    def reward(self, action):
        SharedClock.clock += 1
        return 1.0

    def over(self):
        return SharedClock.clock >= 100


class Licensed(Task):
    """Refuses a second open instance in a process, and names each process that steps it in `pids/`. Returns 7."""

    seats = 1
    length = 7

    def __init__(self):
        if not Licensed.seats:
            raise RuntimeError("the licence allows one instance in a process")
        Licensed.seats = 0

    def close(self):
        Licensed.seats = 1

    def reward(self, action):
        if self.t == 1:
            Path("pids").mkdir(exist_ok=True)
            Path("pids", str(os.getpid())).touch()
        return 1.0


class Unlicensed(Licensed):
    """The same, with no limit on instances."""

    def __init__(self):
        pass


class Breaks(Task):
    """From its `at`-th step on, an instance goes wrong in the way that `fault` names."""

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (36, 36, 3), np.uint8), wheels=spaces.Box(-1, 1, (3,)))
    length = 10

    def __init__(self, fault, at=200):
        self.fault, self.steps_left = fault, at

    def has(self, fault):
        return self.fault == fault and self.steps_left <= 0

    def begin(self):
        if self.has("reset"):
            raise ConnectionError("the simulator would not restart")

    def reward(self, action):
        self.steps_left -= 1
        if self.has("raise"):
            raise ConnectionError("the simulator hung up")
        if self.has("exit"):
            sys.exit(0)
        if self.has("die"):
            os._exit(0)
        if self.has("hang"):
            Path("hanging").touch()
            time.sleep(600)
        return float("nan") if self.has("nan") else 1.0

    def observe(self):
        camera, wheels = np.full((36, 36, 3), 180, np.uint8), np.zeros(3, np.float32)
        wrong = {
            "short": (camera, wheels[:2]),
            "single": (camera, wheels[:1]),  # would broadcast
            "dark": (camera / 255, wheels),
            "bright": (camera.astype(np.int64) * 2, wheels),  # would wrap round
            "row": (camera[:1], wheels),  # would broadcast
        }
        if self.steps_left <= 0:
            camera, wheels = wrong.get(self.fault, (camera, wheels))
        return {"camera": camera, "wheels": wheels}


class Filmed(Task):
    """Renders a grey of 128 as bytes or as floats, or nothing, or fails from its third frame on. Returns 5."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    length = 5

    def __init__(self, frames="bytes", render_mode=None):
        self.frames, self.render_mode = frames, render_mode

    def render(self):
        if self.frames == "none" or (self.frames == "none-later" and self.t >= 2):
            return None
        if self.frames == "raise-later" and self.t >= 2:
            raise RuntimeError("the display went away")
        frame = np.full((32, 48, 3), 128, np.uint8)
        return frame / 255 if self.frames == "floats" else frame


ACTIONS = {
    "multi-discrete": spaces.MultiDiscrete([2, 2, 2, 2]),
    "multi-binary": spaces.MultiBinary(4),
    "tuple": spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiBinary(3)]),
    "dict": spaces.Dict(left=spaces.MultiDiscrete([2, 2], start=[-1, 3]), right=spaces.MultiBinary(2)),
    "vast": spaces.MultiBinary(40),
}


class Lamps(Task):
    """One step: set four switches as the four lamps are, for a quarter each."""

    observation_space = spaces.MultiBinary(4)

    def __init__(self, actions="multi-discrete"):
        self.kind, self.action_space = actions, ACTIONS[actions]

    def begin(self):
        self.lamps = (self.np_random.random(4) < 0.5).astype(np.int8)

    def observe(self):
        return self.lamps.copy()

    def reward(self, action):
        assert self.action_space.contains(action), action
        if self.kind == "tuple":
            action = [action[0] - 5, *action[1]]
        if self.kind == "dict":
            action = [*(action["left"] - [-1, 3]), *action["right"]]
        return float(np.mean(self.lamps == action))


class Mirrors(Task):
    """One step: two images each have a bright half. Name that of the image to which the switch points."""

    def __init__(self, right=(40, 48, 3)):
        self.shapes = {"left": (40, 48, 3), "right": tuple(right)}
        images = {name: spaces.Box(0, 255, shape, np.uint8) for name, shape in self.shapes.items()}
        self.observation_space = spaces.Dict(images | {"switch": spaces.Box(0, 1, (1,))})

    def begin(self):
        self.left, self.right, self.switch = self.np_random.integers(2, size=3)

    def observe(self):
        observation = {name: np.zeros(shape, np.uint8) for name, shape in self.shapes.items()}
        for name, image in observation.items():
            np.array_split(image, 2, axis=1)[getattr(self, name)][:] = 255
        return observation | {"switch": np.float32([self.switch])}

    def reward(self, action):
        return float(action == (self.right if self.switch else self.left))


class Gauge(Task):
    """One step: say whether the first number is in the upper half of its range. The others are noise."""

    KINDS: ClassVar = {  # the stated space, and the range that the numbers really have
        "bytes": (spaces.Box(0, 255, (4, 3), np.uint8), 0, 255),
        "offset": (spaces.Box(-np.inf, np.inf, (3,)), 101_000, 101_600),
        "loose": (spaces.Box(-1e6, 1e6, (3,)), 700, 740),
    }

    def __init__(self, kind):
        self.observation_space, self.low, self.high = self.KINDS[kind]

    def begin(self):
        self.answer = self.np_random.integers(2)
        self.shares = self.np_random.random(self.observation_space.shape)
        self.shares.flat[0] = 0.3 * self.shares.flat[0] + 0.7 * self.answer

    def observe(self):
        return (self.low + (self.high - self.low) * self.shares).astype(self.observation_space.dtype)

    def reward(self, action):
        return float(action == self.answer)


class FloatFrames(Task):
    observation_space = spaces.Box(0, 1, (64, 64, 3))
    length = 20

    def observe(self):
        return np.full((64, 64, 3), self.t / 20, np.float32)


class RawCartPole(gym.ObservationWrapper):
    """CartPole with positions in thousandths, and every reading 500 off centre."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def observation(self, observation):
        return np.float32(500 + observation * [1000, 1, 1000, 1])


class Noise(Task):
    """Random observations, and random rewards for each of three actions, so that a return tells policies apart.

    The runs in `stored/` were trained on these, so they must not change.
    """

    action_space = spaces.Discrete(3)
    length = 6
    SPACES: ClassVar = {
        "Rover": spaces.Dict(camera=spaces.Box(0, 255, (41, 47, 3), np.uint8), odometer=spaces.Box(0, 900, (2,))),
        "Board": spaces.Box(0, 1, (7, 5, 4), bool),
        "Codes": spaces.Box(0, 255, (7, 7, 3), np.uint8),
        "Planes": spaces.Box(0, 1, (2, 40, 38)),
        "Plant": spaces.Dict(gear=spaces.Discrete(3, start=1), pressure=spaces.Box(-np.inf, np.inf, (3,))),
        "Table": spaces.Box(0, 255, (4, 3), np.uint8),
    }

    def __init__(self, name):
        self.name, self.observation_space = name, self.SPACES[name]

    def observe(self):
        draw = self.np_random.integers
        match self.name:
            case "Rover":
                camera = draw(256, size=(6, 7, 3), dtype=np.uint8).repeat(7, 0).repeat(7, 1)[:41, :47]
                return {"camera": camera, "odometer": np.float32(draw(900, size=2))}
            case "Board":
                return draw(3, size=(7, 5, 4)) == 0
            case "Codes":
                return draw(11, size=(7, 7, 3), dtype=np.uint8)
            case "Planes":
                return np.float32(draw(9, size=(2, 8, 8)) / 8).repeat(5, 1).repeat(5, 2)[..., :38]
            case "Plant":
                return {"gear": draw(1, 4), "pressure": np.float32(draw(-900, 1900, size=3))}
            case "Table":
                return draw(256, size=(4, 3), dtype=np.uint8)

    def reward(self, action):
        return self.np_random.integers(-64, 128, size=3)[action] / 64


class Lock(Task):
    """A combination of 16 digits, which ends at the first wrong one. Only the whole of it pays."""

    observation_space = spaces.Discrete(17)
    combination = "0110100110010110"

    def observe(self):
        return self.t

    def step(self, action):
        right = str(action) == self.combination[self.t]
        self.t += right
        opened = self.t == len(self.combination)
        return self.t, float(opened), opened or not right, False, {"is_success": opened}


class Hand(Task):
    """Five tricks, each with three of ten cards in hand. The highest wins 1, and a card not in hand is an error."""

    observation_space, action_space, length = spaces.MultiBinary(10), spaces.Discrete(10), 5

    def observe(self):
        self.hand = self.np_random.permutation(np.int8([1] * 3 + [0] * 7))
        return self.hand

    def reward(self, action):
        assert self.hand[action], "an illegal action"
        return float(not self.hand[action + 1 :].any())

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": self.hand}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.hand}


class Wager(Task):
    """Action 0 pays 1. Action 1 pays 0 or 4 at the toss of a coin."""

    def reward(self, action):
        return 4.0 * self.np_random.integers(2) if action else 1.0


class Spot(Task):
    """One step: name the quarter of the image that has a bright spot."""

    observation_space, action_space = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(4)

    def begin(self):
        self.spot = self.np_random.integers(2, size=2)

    def observe(self):
        image, (top, left) = np.zeros((36, 36, 1), np.uint8), 6 + 18 * self.spot
        image[top : top + 6, left : left + 6] = 255
        return image

    def reward(self, action):
        return float(action == self.spot @ [2, 1])


for task in (Lock, Hand, Wager, Spot):
    gym.register(f"{task.__name__}-v0", task)
for task in (Timed, CoinLength, SharedClock, Licensed, Unlicensed, Breaks, Filmed, Lamps, Mirrors, Gauge, FloatFrames):
    gym.register(f"{task.__name__}-v0", task)
gym.register("RawCartPole-v0", lambda: RawCartPole())
for name in Noise.SPACES:
    gym.register(f"{name}-v0", Noise, kwargs={"name": name})
