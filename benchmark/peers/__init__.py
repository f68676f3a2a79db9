"""Other libraries on the same work as ours. Each module is a command that prints its steps a second."""

import time
from collections.abc import Callable


def print_speed(turn: Callable[[], object], num_envs: int, warm_up: int, steps: int) -> None:
    """Time `steps` after `warm_up` others. A turn is one step of every environment, with its updates."""
    for _ in range(warm_up // num_envs):
        turn()
    started = time.perf_counter()
    for _ in range(steps // num_envs):
        turn()
    print(steps // num_envs * num_envs / (time.perf_counter() - started))
