"""One form for every observation: an image and a vector, either of which may be empty."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from common.device import upload
from common.errors import Refused

SMALLEST_SIDE = 36  # the least that the Nature convolutions take
TOTAL_STRIDE = 16  # of the coarsest convolutions, which see the whole of a side of 36, 52, 68, 84, ... pixels
MOST_STATES = 100_000  # of one-hot inputs
Arrays = tuple[np.ndarray, np.ndarray]  # images and vectors, in NumPy

cv2.setNumThreads(0)


class Obs(NamedTuple):
    """A stack of frames for each of N environments, oldest first; blank before the start of a game."""

    image: Tensor  # (N, stack, height, width, channels); uint8 unless the task's own pixels need float32
    vector: Tensor  # (N, stack, size); float32. A discrete state is its number, counted from 1.


@dataclass(frozen=True)
class Part:
    """One plain space inside a Dict or Tuple space, and the keys that lead to it."""

    keys: tuple[str | int, ...]
    space: Any

    def gather(self, observations: Sequence[Any]) -> np.ndarray:
        for key in self.keys:
            observations = [observation[key] for observation in observations]
        return np.array(observations)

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


def split(space: spaces.Space[Any], keys: tuple[str | int, ...] = ()) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from split(inner, (*keys, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield Part(keys, space)
    else:
        raise Refused(f"cannot train on observations in {space}; wrap the environment so that it gives arrays")


class Layout:
    """How the observations of a space become frames: resized, grey if asked for, and channels last."""

    def __init__(self, space: spaces.Space[Any], size: int | None = None, grayscale: bool = False) -> None:
        parts = list(split(space))
        self.images = [part for part in parts if part.is_image]
        self.vectors = [part for part in parts if not part.is_image]
        self.states = [count for part in self.vectors for count in part.states]
        self.image_shape, self.brightest = (0, 0, 0), 1.0
        self.image_dtype: np.dtype[Any] = np.dtype(np.uint8)
        if len(self.images) > 1:
            raise Refused(f"cannot train on more than one image, as in {space}; join them in a wrapper")
        if sum(self.states) > MOST_STATES:
            raise Refused(f"{space} has more than {MOST_STATES} states to one-hot encode; give features instead")
        if not self.images and not self.states:
            raise Refused(f"there is nothing to observe in {space}")
        if not self.images:
            if size or grayscale:
                raise Refused(f"{'--frame-size' if size else '--grayscale'} needs images, and the task gives {space}")
            return

        # Height and width are the two neighbouring axes that look most like them. Any others are channels.
        box = self.images[0].space
        pairs = list(itertools.pairwise(box.shape))
        height, width = max(pairs, key=lambda sides: (min(sides), -max(sides)))
        self.row_axis = pairs.index((height, width))
        channels = math.prod(box.shape) // (height * width)
        if grayscale and channels not in (1, 3):
            raise Refused(f"--grayscale needs red, green and blue channels, and {box} has {channels}")
        self.image_shape = (size or height, size or width, 1 if grayscale else channels)
        if isinstance(box, spaces.Box):
            bound = max(abs(float(box.low.min())), abs(float(box.high.max())))
            self.brightest = bound if 0 < bound <= 65_535 else 1.0  # a wider bound only says "unbounded"
            in_bytes = box.dtype.kind in "bui" and box.low.min() >= 0 and bound <= 255
            self.image_dtype = np.dtype(np.uint8 if in_bytes else np.float32)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.image_shape) * self.image_dtype.itemsize + 4 * len(self.states)

    def blank(self, *batch: int) -> Arrays:
        return np.zeros((*batch, *self.image_shape), self.image_dtype), np.zeros((*batch, len(self.states)), np.float32)

    def empty(self, count: int, device: torch.device) -> Obs:
        """Room for so many single frames. Host memory is only taken as they are written."""
        return Obs(*(torch.from_numpy(part).new_empty((count, *part.shape), device=device) for part in self.blank()))

    def check(self, observation: Any) -> None:
        """Refuse an observation that its space misdescribes so badly that storing it would change it."""
        for part in self.images + self.vectors:
            value = part.gather([observation])[0]
            if part.is_image:
                fits = value.shape == part.space.shape
                fits &= self.image_dtype != np.uint8 or np.array_equal(value, value.astype(np.uint8))
            elif any(part.states):
                fits = part.space.contains(value.astype(part.space.dtype))
            else:
                fits = value.size == len(part.states)
            if not fits:
                raise Refused(
                    f"the environment's observation_space says {part.space}, but it gave {value.dtype} of shape "
                    f"{value.shape}, from {value.min()} to {value.max()}; make them agree"
                )

    def read(self, observations: Sequence[Any]) -> Arrays:
        """One frame from each of these observations."""
        count = len(observations)
        images, vectors = self.blank(count)
        column = 0
        for part in self.vectors:
            values = part.gather(observations).reshape(count, -1)
            if isinstance(part.space, spaces.Discrete | spaces.MultiDiscrete):
                values = values - np.ravel(part.space.start) + 1
            vectors[:, column : column + values.shape[1]] = values
            column += values.shape[1]
        for part in self.images:
            images[:] = [self.fit(image) for image in part.gather(observations).reshape(count, *part.space.shape)]
        return images, vectors

    def fit(self, image: np.ndarray) -> np.ndarray:
        image = np.moveaxis(image, (self.row_axis, self.row_axis + 1), (0, 1))
        image = np.ascontiguousarray(image.reshape(*image.shape[:2], -1), self.image_dtype)
        height, width, channels = self.image_shape
        if image.shape[2] != channels:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
        if image.shape[:2] != (height, width):
            planes = cv2.split(image)  # OpenCV resizes four channels at most
            image = np.dstack([cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in planes])
        return image


class Inputs(nn.Module):
    """A network's first line: frames as floats on its device, and discrete states as one-hot vectors.

    Pixels are divided by the brightest value. Given a mean frame, they are centred on it and divided by a quarter
    of that. A tiny image, such as a board, is magnified until the convolutions fit. With `pad`, zeros are added
    below and to the right until they see every pixel.
    """

    mean_frame: Tensor | None
    columns: Tensor
    levels: Tensor

    def __init__(self, layout: Layout, stack: int, mean_frame: Tensor | None = None, pad: bool = False) -> None:
        super().__init__()
        height, width, channels = layout.image_shape
        self.magnified = tuple(side * math.ceil(SMALLEST_SIDE / max(1, side)) for side in (height, width))
        below, right = ((SMALLEST_SIDE - side) % TOTAL_STRIDE if pad else 0 for side in self.magnified)
        self.padding = (0, right, 0, below)
        self.image_shape = (stack * channels, self.magnified[0] + below, self.magnified[1] + right)
        self.scale = (1 if mean_frame is None else 4) / layout.brightest
        self.register_buffer("mean_frame", None if mean_frame is None else mean_frame.repeat_interleave(stack, dim=2))

        # Input i is whether number columns[i] equals levels[i]; at level 0 it is that number itself.
        columns = [column for column, count in enumerate(layout.states) for _ in range(count or 1)]
        levels = [level for count in layout.states for level in (range(1, count + 1) if count else [0])]
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.long), persistent=False)
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.one_hot = any(layout.states)
        self.vector_size = stack * len(columns)

    def image(self, obs: Obs) -> Tensor:
        """(N, *image_shape), laid out channels last, which is how CPUs and tensor cores convolve fastest."""
        count, stack, height, width, _ = obs.image.shape
        rows = upload(obs.image, self.columns.device).float().reshape(count, 1, 1, -1).permute(0, 3, 1, 2)
        # The shuffle moves the stack's axis last, several times as fast as a permuted copy does.
        pixels = F.native_channel_shuffle(rows, stack).view(count, height, width, -1)
        if self.mean_frame is not None:
            pixels.sub_(self.mean_frame)
        pixels = pixels.mul_(self.scale).permute(0, 3, 1, 2)
        if self.magnified != (height, width):
            pixels = F.interpolate(pixels, self.magnified)
        return F.pad(pixels, self.padding) if any(self.padding) else pixels

    def vector(self, obs: Obs) -> Tensor:
        """(N, vector_size)."""
        numbers = upload(obs.vector, self.columns.device)
        if self.one_hot:
            numbers = numbers[..., self.columns]
            numbers = torch.where(self.levels > 0, numbers == self.levels, numbers)
        return numbers.flatten(1)
