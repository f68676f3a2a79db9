"""The device, and how torch computes on it: threads, precision, and copies to and from it."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from common.errors import UsageError
from common.flags import Flags
from common.machine import free_memory

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
GPU_HEADROOM = 2e9  # bytes that a buffer leaves free, for the network and its updates
ALIGNMENT = 256  # bytes; cuDNN and cuBLAS pick slower kernels for tensors that are not aligned


def place_buffer(rows: int, row_bytes: int, device: torch.device, asked_by: str) -> torch.device:
    """Where so many rows go: on a CUDA device that has room, else in host memory. Refused if neither has."""
    needed = rows * row_bytes
    if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] - GPU_HEADROOM:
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


def padded(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % ALIGNMENT


def unpack(buffer: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Views of a buffer of bytes, with the shapes and types of `tensors`."""
    pieces = zip(buffer.split(list(map(padded, tensors))), tensors, strict=True) if tensors else []
    return [piece[: like.nbytes].view(like.dtype).view(like.shape) for piece, like in pieces]


def pack(tensors: list[Tensor], device: torch.device, pin: bool = False) -> Tensor:
    """One buffer of bytes with a copy of these tensors, which are on `device`."""
    buffer = torch.empty(sum(map(padded, tensors)), dtype=torch.uint8, device=device, pin_memory=pin)
    if tensors:
        torch._foreach_copy_(unpack(buffer, tensors), tensors)
    return buffer


def move[Tensors: Any](tensors: Tensors, device: torch.device) -> Tensors:
    """From the host to `device` or back, in one copy: a tensor or an Obs, or those in tuples, lists and dicts.

    An upload goes through pinned memory, so the host waits neither for it nor for the GPU's earlier work.
    """
    leaves, structure = tree_flatten(tensors)
    leaves = [leaf.to(device) if isinstance(leaf, Tensor) and leaf.requires_grad else leaf for leaf in leaves]
    away = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.device.type != device.type}
    if parts := list(away.values()):
        pin = device.type == "cuda"
        buffer = pack(parts, parts[0].device, pin).to(device, non_blocking=pin)
        away = dict(zip(away, unpack(buffer, parts), strict=True))
    return tree_unflatten([away.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
