"""The scale of a task's observations: measured once, under random play, and saved with the network's weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.device import move
from common.envs.obs import Obs
from common.envs.spaces import LARGEST_BOUND, Layout

LARGEST_INPUT, SMALLEST_RANGE = 10, 0.1  # a quantity within these is left in its own units


def stated(bound: float) -> float:
    return bound if 0 < bound <= LARGEST_BOUND else 1.0


def largest(bound: float, seen: float) -> float:
    """The bound that a space states, unless the values pass it or stay under an eighth of it, as a grid's codes do."""
    bound = stated(bound)
    return bound if seen == 0 or bound / 8 < seen <= bound else seen


class Inputs(nn.Module):
    """What a network needs to know of its observations. Until `measure`, the space's own bounds stand."""

    mean_frame: Tensor | None  # (height, width, channels x stack), if frames are centred
    brightest: Tensor  # 255 on Atari. With several images, one for each pixel: (channels x stack, height, width).
    offset: Tensor  # of each number in the vector
    scale: Tensor
    columns: Tensor
    levels: Tensor

    def __init__(self, layout: Layout, stack: int, center: bool, rescale: bool) -> None:
        super().__init__()
        self.layout, self.stack, self.rescale = layout, stack, rescale
        height, width, channels = layout.image_shape
        self.register_buffer(
            "mean_frame", torch.zeros(height, width, channels * stack) if center and channels else None
        )
        self.register_buffer("brightest", self.per_pixel([stated(p.bounds.max()) for p in layout.images]), rescale)
        self.register_buffer("offset", torch.zeros(len(layout.states)), rescale)
        self.register_buffer("scale", torch.ones(len(layout.states)), rescale)

        # Input i is whether number columns[i] equals levels[i]; at level 0 it is that number itself.
        columns = [column for column, count in enumerate(layout.states) for _ in range(count or 1)]
        levels = [level for count in layout.states for level in (range(1, count + 1) if count else [0])]
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.long), persistent=False)
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.one_hot, self.vector_size = any(layout.states), stack * len(columns)

    def forward(self, obs: Any) -> Obs:
        """The batch on the network's device. It may also be a batch as Gymnasium gives it, in bytes or floats."""
        obs, device = obs if isinstance(obs, Obs) else self.layout.read_tensors(obs, self.stack), self.levels.device
        return obs if obs.device == device else move(obs, device)

    def vector(self, obs: Obs) -> Tensor:
        """(N, vector_size): discrete states one-hot, and quantities on a scale of about 1."""
        numbers = obs.vector
        if self.rescale:
            numbers = (numbers - self.offset) / self.scale
            if self.stack > 1:  # blank frames stay blank
                numbers = numbers * obs.vector.any(dim=-1, keepdim=True)
        if self.one_hot:
            numbers = numbers[..., self.columns]
            numbers = torch.where(self.levels > 0, numbers == self.levels, numbers)
        return numbers.flatten(1)

    def per_pixel(self, values: list[float]) -> Tensor:
        """From one value for each image."""
        if len(values) < 2:
            return torch.tensor(float(*values or [1]))
        channels = torch.tensor(values).float().repeat_interleave(torch.tensor(self.layout.channels) * self.stack)
        return channels.repeat(*self.layout.image_shape[:2], 1).permute(2, 0, 1)

    def measure(self, frames: Iterable[Obs]) -> bool:
        """Take the statistics of these single frames. Returns whether any input needs rescaling."""
        total, brightest, rows = torch.zeros(self.layout.image_shape).double(), torch.zeros(self.layout.image_shape), []
        for frame in frames:
            total += frame.image
            brightest = brightest.maximum(frame.image.abs())
            rows.append(frame.vector.double().numpy())
        if self.mean_frame is not None:
            self.mean_frame = (total / len(rows)).float().repeat_interleave(self.stack, dim=2)
        if not self.rescale:
            return False

        images = zip(self.layout.images, brightest.split(self.layout.channels or [0], dim=2), strict=False)
        as_stated = self.per_pixel([stated(part.bounds.max()) for part in self.layout.images])
        self.brightest = self.per_pixel([largest(part.bounds.max(), seen.max().item()) for part, seen in images])
        column = 0
        for part in self.layout.vectors:
            here = slice(column, column := column + len(part.states))
            seen = np.array(rows)[:, here]
            if part.in_bytes:  # discrete states among them, whose bound is 1
                top = largest(part.bounds.max(), seen.max()) if part.bounds.max() > LARGEST_INPUT else 1.0
                self.scale[here] = top
                continue
            mean, reach, extent = seen.mean(axis=0), abs(seen).max(axis=0), np.ptp(seen, axis=0)
            constant = extent <= 1e-6 * reach
            reach = np.where(constant, np.maximum(reach, list(map(stated, part.bounds))), reach)
            as_it_is = (reach <= LARGEST_INPUT) & (constant | (extent >= SMALLEST_RANGE))
            self.offset[here] = torch.tensor(np.where(as_it_is, 0, mean))
            self.scale[here] = torch.tensor(np.where(as_it_is, 1, np.where(constant, reach, extent / 2)))
        return bool((self.brightest != as_stated).any() or (self.scale != 1).any())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Weights that were saved without a scale were trained without one."""
        if self.rescale and f"{prefix}scale" not in state:
            state |= {prefix + name: getattr(self, name) for name in ("brightest", "offset", "scale")}
        super()._load_from_state_dict(state, prefix, *rest)
