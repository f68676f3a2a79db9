"""A script's state as tensors and plain data, which is all that a checkpoint may hold: loading one runs no code."""

import collections
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.envs.obs import Obs
from common.errors import UsageError

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
TAG = "__type__"


def encode(value: Any, name: str) -> Any:
    kind = type(value)
    if kind in PLAIN or isinstance(value, Tensor):
        return value
    if kind in (dict, collections.OrderedDict) and all(type(key) in PLAIN for key in value):
        return {key: encode(inner, f"{name}.{key}") for key, inner in value.items()}
    if kind in (list, tuple) or (kind is set and all(type(item) in PLAIN for item in value)):
        return kind(encode(item, name) for item in value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        data = torch.from_numpy(np.array(value).ravel().view(np.uint8))
        return {TAG: "numpy", "value": (data, value.dtype.str, value.shape, isinstance(value, np.generic))}
    if kind is collections.deque:
        return {TAG: "deque", "value": (encode(list(value), name), value.maxlen)}
    if kind in (dict, collections.Counter):
        return {TAG: kind.__name__, "value": encode(list(value.items()), name)}
    if kind is set:
        return {TAG: "set", "value": encode(list(value), name)}
    if kind is Obs:
        return {TAG: "obs", "value": (value.image, value.vector)}
    raise UsageError(
        f"a checkpoint cannot hold {name}, which has a {kind.__name__}; keep tensors, NumPy arrays, numbers and text, "
        "in dicts, lists, tuples, sets and deques, or give it a state_dict and a load_state_dict"
    )


def decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if not isinstance(value, dict):
        return value
    content: Any = decode(value["value"]) if TAG in value else None
    match value.get(TAG), content:
        case "numpy", (data, dtype, shape, scalar):
            array = data.numpy().view(dtype).reshape(shape)
            return array[()] if scalar else array
        case "deque", (items, maxlen):
            return collections.deque(items, maxlen)
        case "dict", items:
            return dict(items)
        case "Counter", items:
            return collections.Counter(dict(items))
        case "set", items:
            return set(items)
        case "obs", parts:
            return Obs(*parts)
    return {key: decode(inner) for key, inner in value.items()}


def capture(part: Any, name: str) -> Any:
    """The state of something named in `run.start`: its state_dict, its contents, or else its attributes."""
    if hasattr(part, "state_dict"):
        return encode(part.state_dict(), name)
    if isinstance(part, np.random.Generator):
        return encode(part.bit_generator.state, name)
    if isinstance(part, dict):
        return encode(dict(part), name)
    if isinstance(part, Tensor | np.ndarray | Obs | list | set | collections.deque):
        return encode(part, name)
    if hasattr(part, "__dict__") and not callable(part):
        return encode(vars(part), name)
    raise UsageError(f"a resume cannot restore {name}, a {type(part).__name__}, in place; keep it inside a dict")


def restore(part: Any, saved: Any) -> None:
    state = decode(saved)
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(state)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif isinstance(part, Tensor):
        part.detach().copy_(state)
    elif isinstance(part, np.ndarray | Obs):
        part[...] = state
    elif isinstance(part, list | collections.deque):
        part.clear()
        part.extend(state)
    elif isinstance(part, dict | set):
        part.clear()
        part.update(state)
    else:
        vars(part).update(state)
