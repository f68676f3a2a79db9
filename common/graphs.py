"""Calling a function on a GPU with few launches: one copy there, one CUDA graph if it is asked for, one copy back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from common.device import move, pack, unpack
from common.errors import RunError

HOST = torch.device("cpu")
WARM_UP_CALLS = 3  # run as usual, so that optimizers and libraries have made their state before a graph's capture


def on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`function`, with its arguments sent to the device and its results brought back."""
    return lambda *arguments: move(function(*move(arguments, device)), HOST)


class Graphed:
    """`on_device` as a CUDA graph, so that the host launches all of the function's kernels in one call.

    Its arguments and results are tensors and floats, which may be inside tuples, lists and dicts.

    A graph repeats kernels on fixed addresses and runs no Python. So `function` must keep its state in tensors that
    change only in place, and never read one back. It gets each float as a tensor.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self.function, self.device = function, device
        self.groups = optimizer.param_groups if optimizer else []
        self.calls = 0
        self.replay: Callable[[], None] | None = None

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        given = [torch.as_tensor(leaf).detach() for leaf in leaves]
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            return move(self.warm_up(tree_unflatten(move(given, self.device), structure)), HOST)

        shapes = [(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) for tensor in given]
        packed = pack([tensor for tensor in given if tensor.is_cpu], HOST, pin=self.device.type == "cuda")
        there = [tensor for tensor in given if not tensor.is_cpu]
        if not self.replay:
            self.shapes, self.own = shapes, [tensor.clone() for tensor in there]
            self.inputs = packed.to(self.device, copy=True)
            sent, own = iter(unpack(self.inputs, [tensor for tensor in given if tensor.is_cpu])), iter(self.own)
            arguments = tree_unflatten([next(sent if tensor.is_cpu else own) for tensor in given], structure)
            self.replay, self.outputs = self.capture(lambda: self.packed_results(arguments))
        elif shapes != self.shapes:
            raise RunError(f"a CUDA graph that was recorded for {self.shapes} got {shapes}; drop --cudagraphs")
        else:
            self.inputs.copy_(packed, non_blocking=True)
            if there:
                torch._foreach_copy_(self.own, there)
        self.replay()
        return tree_unflatten(unpack(self.outputs.to(HOST, copy=True), self.results), self.structure)

    def packed_results(self, arguments: tuple[Any, ...]) -> Tensor:
        self.results, self.structure = tree_flatten(tree_map(Tensor.detach, self.function(*arguments)))
        return pack(self.results, self.device)

    def warm_up(self, arguments: tuple[Any, ...]) -> Any:
        """Run the function on a stream other than the default one, as torch asks of a warm-up."""
        stream = torch.cuda.Stream(self.device)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):
            outputs = self.function(*arguments)
        stream.synchronize()
        return outputs

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Record the kernels, and run none. Returns what replays them, and the tensor that they write."""
        graph = torch.cuda.CUDAGraph()
        for group in self.groups:  # only for now: a checkpoint must also resume without graphs
            group["capturable"] = True
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
            outputs = work()
        for group in self.groups:
            group["capturable"] = False
        return graph.replay, outputs
