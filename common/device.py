"""The device, and how torch computes on it: threads, precision, uploads and CUDA graphs."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from common.errors import UsageError
from common.flags import Flags
from common.machine import free_memory

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
WARM_UP_CALLS = 3  # run as usual, so that optimizers and libraries have made their state before a graph's capture
Tensors = TypeVar("Tensors", bound=Any)


def place_buffer(rows: int, row_bytes: int, device: torch.device, asked_by: str) -> torch.device:
    """Where so many rows go: on a CUDA device that has room, else in host memory. Refused if neither has."""
    needed = rows * row_bytes
    if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] - 2e9:
        return device
    free = free_memory()
    room = free - min(5e8, free / 2)  # the rest is for the emulators, the update and checkpoints
    if needed > room:
        fits = int(room // row_bytes)
        fits -= fits % 10 ** max(0, len(str(fits)) - 2)
        raise UsageError(f"{asked_by} needs {needed / 1e9:.1f} GB and {room / 1e9:.1f} GB is free; {fits} would fit")
    return torch.device("cpu")


def pick_device(args: Flags, cpu_only: bool = False) -> torch.device:
    cuda = args.cuda if args.cuda is not None else torch.cuda.is_available() and not cpu_only
    name = args.device or ("cuda" if cuda else "cpu")
    given = f"--device {name}" if args.device else "--cuda"
    if args.cuda is not None and args.cuda != name.startswith("cuda"):
        raise UsageError(f"{given} contradicts {'--cuda' if args.cuda else '--no-cuda'}; give one of them")
    if cpu_only and (name != "cpu" or args.cudagraphs):
        given = "--cudagraphs" if args.cudagraphs else given
        raise UsageError(f"this is a CPU algorithm, whose workers share weights in host memory; drop {given}")
    if args.cudagraphs and not name.startswith("cuda"):
        raise UsageError(f"--cudagraphs needs a CUDA device, and this run's is {name}; drop it")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise UsageError(f"{given} cannot be used here ({reason}); try --device cpu") from None
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """In its hardware. Any device can emulate it, slowly."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextlib.contextmanager
def configure_torch(threads: int) -> Iterator[None]:
    """Compute on so many threads, repeatably, with float32 meaning float32."""
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), cudnn.deterministic, cudnn.allow_tf32
    torch.set_num_threads(threads)
    cudnn.deterministic, cudnn.allow_tf32 = True, False
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Left alone, glibc returns an update's activations to the system, and faults them in again for the next.
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**28)
    # The optimizer's averages for a dead unit decay into denormal numbers, on which many CPUs are very slow.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        threads, cudnn.deterministic, cudnn.allow_tf32 = before
        torch.set_num_threads(threads)


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision == "bfloat16":
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)  # a CUDA graph cannot hold the cache
    return contextlib.nullcontext()


def upload(tensors: Tensors, device: torch.device) -> Tensors:
    """A tensor, a batch of observations, or a named tuple of them, on `device`.

    Through pinned memory, the host waits neither for the copy nor for the GPU's earlier work.
    """
    if isinstance(tensors, tuple):
        return type(tensors)(*(upload(part, device) for part in tensors))
    if tensors.device == device:
        return tensors
    if not isinstance(tensors, Tensor):
        return tensors.map(lambda part: upload(part, device))
    pin = tensors.is_cpu and device.type == "cuda"
    return cast(Tensors, (tensors.contiguous().pin_memory() if pin else tensors).to(device, non_blocking=pin))


def clip_gradients(weights: Iterable[Tensor], max_norm: float) -> Tensor:
    """torch's clip_grad_norm_. On a CPU this one scales only when it has to, which saves a pass over the gradients."""
    weights = list(weights)
    grads = [weight.grad for weight in weights if weight.grad is not None]
    if not grads[0].is_cpu:
        return nn.utils.clip_grad_norm_(weights, max_norm)
    flat = [grad.as_strided([grad.numel()], [1]) for grad in grads]  # in memory's order, whatever the layout
    norm = torch.stack([part @ part for part in flat]).sum().sqrt()
    if norm > max_norm:
        torch._foreach_mul_(grads, max_norm / norm.item())
    return norm


class Dense(nn.Linear):
    """nn.Linear, with a large float32 batch on a CPU left to oneDNN: torch's default takes twice as long on Zen 5."""

    def forward(self, x: Tensor) -> Tensor:
        large = x.dim() == 2 and len(x) > 1 and self.weight.numel() >= 2**18
        if large and x.is_cpu and ONEDNN and not torch.is_autocast_enabled("cpu"):
            return super().forward(x.to_mkldnn()).to_dense()
        return super().forward(x)


class Graphed:
    """A function captured as a CUDA graph, so that the host launches all of its kernels in one call.

    Call it as `function` is called, with tensors and floats, which may be inside tuples and lists.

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
                elif given.device != own.device or not given.is_set_to(own):
                    own.copy_(upload(given.detach(), self.device))
        else:
            arguments = tree_map(lambda given: torch.as_tensor(given, device=self.device).detach(), arguments)
            self.calls += 1
            if self.calls <= WARM_UP_CALLS:
                return self.warm_up(arguments)
            self.inputs: list[Tensor] = tree_leaves(arguments)
            self.replay, self.outputs = self.capture(arguments)
        self.replay()
        return self.outputs

    def warm_up(self, arguments: tuple[Any, ...]) -> Any:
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
