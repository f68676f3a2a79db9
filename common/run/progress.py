"""Progress on a terminal, for a run or a grid."""

import sys
import threading
from typing import Any

from tqdm import tqdm

LINE_SECONDS = 30  # between progress lines, when the output is no terminal


def progress_bar(unit: str, total: int, initial: int = 0) -> tqdm[Any]:
    """It shows only on a terminal."""
    tqdm.set_lock(threading.RLock())  # its own is a system semaphore, which a killed run would leave behind
    shape = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt} " + unit + "{postfix}"
    options: dict[str, Any] = {"file": sys.stdout, "disable": None, "dynamic_ncols": True, "unit_scale": total > 999}
    return tqdm(initial=initial, total=total, bar_format=shape, **options)


def say(text: str) -> None:
    tqdm.write(text, file=sys.stdout)
    sys.stdout.flush()
