"""From Gymnasium's spaces to ours: observations become frames, and actions are numbered."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from common.envs.obs import Obs
from common.errors import UsageError
from common.flags import Flags, read_literal

MOST_STATES = 100_000  # of one-hot inputs
MOST_ACTIONS = 4_096  # of those that are combinations
LARGEST_BOUND = 65_535  # a wider one only says "unbounded"
LUMINANCE = (0.299, 0.587, 0.114)
Arrays = tuple[np.ndarray, np.ndarray]  # images and vectors, in NumPy


class Misdescribed(Exception):
    """An observation is not what its space says, so that storing it would change it."""


@dataclass(frozen=True)
class Part:
    """One plain space inside a Dict or Tuple space, and the keys that lead to it."""

    keys: tuple[str | int, ...]
    space: Any

    def pick(self, observation: Any) -> Any:
        for key in self.keys:
            observation = observation[key]
        return observation

    def gather(self, observations: Sequence[Any]) -> np.ndarray:
        """This part of each observation, (N, *shape)."""
        values = [self.pick(observation) for observation in observations] if self.keys else observations
        try:
            batch = np.array(values)
            if len(self.space.shape) > 1 and self.is_image and batch.shape[1:] != self.space.shape:
                raise ValueError
            return batch.reshape(len(values), *self.space.shape)
        except ValueError:
            odd = next((value for value in values if np.shape(value) != self.space.shape), values[0])
            raise self.misdescribed(np.asarray(odd)) from None

    def misdescribed(self, value: np.ndarray) -> Misdescribed:
        span = f", from {value.min()} to {value.max()}" if value.size and value.dtype.kind in "biuf" else ""
        where = "".join(f"[{key!r}]" for key in self.keys)
        return Misdescribed(
            f"gave {value.dtype} of shape {value.shape}{span}, where its observation_space{where} says {self.space}"
        )

    @property
    def is_image(self) -> bool:
        """Three or more axes make an image. So do two, unless they are a small table of features."""
        shape = self.space.shape
        grid = isinstance(self.space, spaces.Box | spaces.MultiBinary)
        return grid and (len(shape) > 2 or (len(shape) == 2 and min(shape) >= 16))

    @property
    def states(self) -> list[int]:
        """For each number in this part, how many values it takes; 0 for a quantity."""
        if isinstance(self.space, spaces.Discrete):
            return [int(self.space.n)]
        if isinstance(self.space, spaces.MultiDiscrete):
            return self.space.nvec.ravel().tolist()
        return [0] * math.prod(self.space.shape)

    @property
    def bounds(self) -> np.ndarray:
        """The largest magnitude that the space allows each number."""
        if isinstance(self.space, spaces.Box):
            return np.maximum(abs(self.space.low.astype(float)), abs(self.space.high.astype(float))).ravel()
        return np.ones(len(self.states))

    @property
    def in_bytes(self) -> bool:
        box = self.space
        return not isinstance(box, spaces.Box) or (
            box.dtype.kind in "bui" and 0 <= box.low.min() <= box.high.max() <= 255
        )

    @property
    def axes(self) -> list[int]:
        """An image's axes, with height and width first: the two neighbours that look most like them."""
        sides = list(itertools.pairwise(self.space.shape))
        row = sides.index(max(sides, key=lambda pair: (min(pair), -max(pair))))
        return [row, row + 1, *(axis for axis in range(len(self.space.shape)) if axis not in (row, row + 1))]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        height, width, *channels = (self.space.shape[axis] for axis in self.axes)
        return height, width, math.prod(channels)


def split(space: spaces.Space[Any], keys: tuple[str | int, ...] = ()) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from split(inner, (*keys, key))
    else:
        yield Part(keys, space)


class Layout:
    """How the observations of a space become frames. Its images lie side by side as channels, all of one size."""

    def __init__(self, space: spaces.Space[Any], size: int | None = None, grayscale: bool = False) -> None:
        numeric = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        parts = [part for part in split(space) if isinstance(part.space, numeric)]
        self.left_out = ["/".join(map(str, part.keys)) for part in split(space) if not isinstance(part.space, numeric)]
        self.images = [part for part in parts if part.is_image]
        self.vectors = [part for part in parts if not part.is_image]
        self.states = [count for part in self.vectors for count in part.states]
        if sum(self.states) > MOST_STATES:
            raise UsageError(f"{space} has more than {MOST_STATES} states to one-hot encode; give features instead")
        if not self.images and not self.states:
            raise UsageError(
                f"there are no numbers to observe in {space}; wrap the environment so that it gives arrays"
            )
        if not self.images and (size or grayscale):
            raise UsageError(f"{'--frame-size' if size else '--grayscale'} needs images, and the task gives {space}")

        shapes = [part.image_shape for part in self.images]
        if grayscale and not all(shape[2] in (1, 3) for shape in shapes):
            raise UsageError(f"--grayscale needs images of red, green and blue, and the task gives {space}")
        self.channels = [1 if grayscale else shape[2] for shape in shapes]
        height, width = (size or max((shape[axis] for shape in shapes), default=0) for axis in (0, 1))
        self.image_shape = height, width, sum(self.channels)
        self.image_dtype = np.dtype(np.uint8 if all(part.in_bytes for part in self.images) else np.float32)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.image_shape) * self.image_dtype.itemsize + 4 * len(self.states)

    def blank(self, *batch: int) -> Arrays:
        return np.zeros((*batch, *self.image_shape), self.image_dtype), np.zeros((*batch, len(self.states)), np.float32)

    def empty(self, count: int, device: torch.device) -> Obs:
        """Room for so many single frames. Host memory is only taken as they are written."""
        return Obs(*(torch.from_numpy(part).new_empty((count, *part.shape), device=device) for part in self.blank()))

    def read(self, observations: Sequence[Any]) -> Arrays:
        """One frame from each of these observations."""
        count = len(observations)
        images, vectors = self.blank(count)
        column = channel = 0
        for part in self.vectors:
            values = numbers = part.gather(observations).reshape(count, -1)
            if isinstance(part.space, spaces.Discrete | spaces.MultiDiscrete):
                numbers = values - np.ravel(part.space.start) + 1
                if (wrong := (numbers < 1) | (numbers > part.states) | (numbers % 1 != 0)).any():
                    raise part.misdescribed(values[wrong.any(axis=1)][0])
            vectors[:, column : column + values.shape[1]] = numbers
            column += values.shape[1]
        for part, channels in zip(self.images, self.channels, strict=True):
            given = part.gather(observations)
            if part.in_bytes and given.dtype not in (np.uint8, bool):
                for image in given:
                    if not np.array_equal(image, np.nan_to_num(image).astype(np.uint8)):
                        raise part.misdescribed(image)
            upright = given.transpose(0, *(axis + 1 for axis in part.axes)).reshape(count, *part.image_shape)
            same = part.image_shape == (*self.image_shape[:2], channels)
            images[..., channel : channel + channels] = upright if same else [self.fit(x, channels) for x in upright]
            channel += channels
        if not np.isfinite(vectors).all() or (images.dtype.kind == "f" and not np.isfinite(images).all()):
            raise Misdescribed("gave an observation with NaN or infinity in it")
        return images, vectors

    def fit(self, image: np.ndarray, channels: int) -> np.ndarray:
        image = np.ascontiguousarray(image, self.image_dtype)
        height, width, _ = self.image_shape
        if image.shape[2] != channels:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
        if image.shape[:2] != (height, width):
            planes = cv2.split(image)  # OpenCV resizes four channels at most
            image = np.dstack([cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in planes])
        return image

    def read_tensors(self, batch: Any, stack: int) -> Obs:
        """`read` with a derivative, for a batch of stacks as Gymnasium gives them: (N, stack, *shape) for each part."""

        def tensor(part: Part) -> Tensor:
            given, shape = torch.as_tensor(part.pick(batch)), part.space.shape
            if given.shape[1:] not in [(stack, *shape), *([shape] if stack == 1 else [])] or not given.dim():
                raise UsageError(f"the network takes a batch of shape (N, {stack}, *{shape}), not {tuple(given.shape)}")
            return given.float().reshape(len(given), stack, *shape)

        def resizing(old: int, new: int, like: Tensor) -> Tensor:
            """OpenCV's resizing is linear along each axis, and this is its matrix."""
            return like.new_tensor(cv2.resize(np.eye(old), (old, new), interpolation=cv2.INTER_AREA))

        images, vectors = [], []
        for part in self.vectors:
            numbers = (given := tensor(part)).reshape(len(given), stack, -1)
            vectors.append(
                numbers + numbers.new_tensor(1 - np.ravel(part.space.start)) if any(part.states) else numbers
            )
        for part, channels in zip(self.images, self.channels, strict=True):
            image = tensor(part).permute(0, 1, *(axis + 2 for axis in part.axes)).reshape(-1, stack, *part.image_shape)
            if part.image_shape[2] != channels:
                image = image @ image.new_tensor(LUMINANCE).unsqueeze(1)
            if part.image_shape[:2] != self.image_shape[:2]:
                rows, columns = (resizing(part.image_shape[axis], self.image_shape[axis], image) for axis in (0, 1))
                image = torch.einsum("yh,xw,nshwc->nsyxc", rows, columns, image)
            images.append(image)
        example = (images + vectors)[0]
        return Obs(
            torch.cat(images, dim=-1) if images else example.new_zeros(len(example), stack, 0, 0, 0),
            torch.cat(vectors, dim=-1) if vectors else example.new_zeros(len(example), stack, 0),
        )


def choices(space: spaces.Space[Any]) -> Sequence[Any]:
    """Every action in a finite space. In a combination, the last part changes fastest."""

    def combinations(options: list[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
        if (count := math.prod(map(len, options))) > MOST_ACTIONS:
            raise UsageError(
                f"{space} has {count:,} actions, and the most is {MOST_ACTIONS:,}; list some with --action-table"
            )
        return itertools.product(*options)

    match space:
        case spaces.Discrete():
            return range(space.start, space.start + space.n)
        case spaces.MultiBinary():
            options: list[Sequence[Any]] = [range(2)] * math.prod(space.shape)
            return [np.array(row, space.dtype).reshape(space.shape) for row in combinations(options)]
        case spaces.MultiDiscrete():
            options = [range(start, start + n) for start, n in zip(space.start.flat, space.nvec.flat, strict=True)]
            return [np.array(row, space.dtype).reshape(space.shape) for row in combinations(options)]
        case spaces.Tuple():
            return list(combinations([choices(inner) for inner in space]))
        case spaces.Dict():
            return [dict(zip(space, row, strict=True)) for row in combinations([choices(s) for s in space.values()])]
    raise UsageError(
        f"the task has {'continuous actions' if isinstance(space, spaces.Box) else 'actions in'} {space}, and these "
        "algorithms choose from a finite set; use a task such as CartPole-v1, or list the choices with --action-table"
    )


def list_actions(args: Flags, space: spaces.Space[Any]) -> Sequence[Any]:
    """What the environment is given for the agent's actions 0, 1, 2 and so on."""
    if args.action_table is None:
        return choices(space)
    table = read_literal("action_table", args.action_table)
    if space.shape is None or not isinstance(table, list) or not table:
        raise UsageError(f"--action-table must be a list of actions, each an array in {space}")
    actions = []
    for number, row in enumerate(table, 1):
        try:
            action = np.array(row, space.dtype).reshape(space.shape)
            fits = space.contains(action) and np.allclose(action.ravel(), np.ravel(row), rtol=1e-3)
        except ValueError, TypeError, OverflowError:
            fits = False
        if not fits:
            raise UsageError(f"--action-table: row {number}, {row!r}, is not an action in {space}")
        actions.append(action[()])
    return actions
