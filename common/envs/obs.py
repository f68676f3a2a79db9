"""One form for every observation: an image and a vector, either of which may be empty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from common.device import move


@dataclass(slots=True, eq=False)
class Obs:
    """A stack of frames for each of N environments, oldest first; blank before the start of an episode.

    It acts as a tensor does on its leading axes: len(obs), obs[i], obs[i] = other, torch.stack and torch.cat.
    """

    image: Tensor  # (N, stack, height, width, channels); uint8 unless the task's own pixels need float32
    vector: Tensor  # (N, stack, size); float32. A discrete state is its number, counted from 1.

    def __len__(self) -> int:
        return len(self.vector)

    def __getitem__(self, index: Any) -> Obs:
        """On a CPU, `take` and `index_select` copy whole frames, several times as fast as torch's indexing."""
        if isinstance(index, np.ndarray) and index.dtype.kind == "i":
            if self.vector.is_cpu and not (self.image.requires_grad or self.vector.requires_grad):
                return self.map(lambda part: torch.from_numpy(part.numpy().take(index, axis=0)))
            index = move(torch.tensor(index), self.device)
        elif isinstance(index, Tensor) and index.dtype != torch.bool and index.dim() and self.vector.is_cpu:
            rows = index.cpu().flatten() % len(self)
            return self.map(lambda part: part.index_select(0, rows).view(*index.shape, *part.shape[1:]))
        return Obs(self.image[index], self.vector[index])

    def __setitem__(self, index: Any, other: Obs) -> None:
        if isinstance(index, np.ndarray) and self.vector.is_cpu:
            self.image.numpy()[index], self.vector.numpy()[index] = other.image.numpy(), other.vector.numpy()
        else:
            index, other = move((torch.tensor(index) if isinstance(index, np.ndarray) else index, other), self.device)
            self.image[index], self.vector[index] = other.image, other.vector

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if function not in (torch.stack, torch.cat):
            return NotImplemented
        batches, *rest = args
        parts = [obs.image for obs in batches], [obs.vector for obs in batches]
        return Obs(*(function(part, *rest, **kwargs or {}) for part in parts))

    @property
    def device(self) -> torch.device:
        return self.vector.device

    def map(self, function: Callable[[Tensor], Tensor]) -> Obs:
        return Obs(function(self.image), function(self.vector))

    def to(self, device: torch.device | str) -> Obs:
        return self.map(lambda part: part.to(device))

    def flatten(self, start: int, end: int) -> Obs:
        """Merge leading axes: a rollout's (T, N) become one batch with flatten(0, 1)."""
        return self.map(lambda part: part.flatten(start, end))

    def pixels(self) -> Tensor:
        """The images as new floats, unscaled, with the stack among the channels: (N, channels x stack, height, width).

        In memory the channels come last, which is how CPUs and tensor cores convolve fastest.
        """
        count, stack, height, width, _ = self.image.shape
        if 1 < stack <= 4 and count and self.image.is_cpu and self.image.dtype == torch.uint8:
            frames = self.image.numpy().reshape(count, stack, -1).swapaxes(0, 1)
            pixels = torch.from_numpy(cv2.merge(list(frames))).float()  # as below, several times as fast
        else:
            pixels = self.image.movedim(1, -1).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return pixels.view(count, height, width, -1).permute(0, 3, 1, 2)


register_pytree_node(Obs, lambda obs: ([obs.image, obs.vector], None), lambda parts, _: Obs(*parts))  # for CUDA graphs
