"""A function captured as a CUDA graph, so that the host launches all of its kernels in one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from common.device import upload

WARM_UP_CALLS = 3  # run as usual, so that optimizers and libraries have made their state before the capture


class Graphed:
    """Call it as `function` is called, with tensors and floats, which may be inside tuples and lists.

    A graph repeats kernels on fixed addresses and runs no Python. So `function` must keep its state in tensors that
    change only in place, and never read one back. It gets each float as a tensor. Device tensors that are given at the
    capture become the graph's own, and each call overwrites the results of the one before.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self.function, self.device = function, device
        self.groups = optimizer.param_groups if optimizer else []
        self.calls = 0
        self.replay: Callable[[], None] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self.replay:
            for own, given in zip(self.inputs, tree_leaves(arguments), strict=True):
                if not isinstance(given, Tensor):
                    own.fill_(given)
                elif given is not own:
                    own.copy_(upload(given, self.device))
        else:
            arguments = tree_map(lambda given: torch.as_tensor(given, device=self.device), arguments)
            self.calls += 1
            if self.calls <= WARM_UP_CALLS:
                return self.aside(arguments)
            self.inputs: list[Tensor] = tree_leaves(arguments)
            self.replay, self.outputs = self.capture(arguments)
        self.replay()
        return self.outputs

    def aside(self, arguments: tuple[Any, ...]) -> Any:
        """Run the function on a stream other than the default one, as torch asks of a warm-up."""
        stream = torch.cuda.Stream(self.device)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):
            outputs = self.function(*arguments)
        stream.synchronize()
        return outputs

    def capture(self, arguments: tuple[Any, ...]) -> tuple[Callable[[], None], Any]:
        """Record the kernels, and run none. Returns what replays them, and the tensors that they write."""
        graph = torch.cuda.CUDAGraph()
        for group in self.groups:  # only for now: a checkpoint must also resume without graphs
            group["capturable"] = True
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
            outputs = self.function(*arguments)
        for group in self.groups:
            group["capturable"] = False
        return graph.replay, outputs
