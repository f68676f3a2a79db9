"""Stop signals, and child processes that neither outlive their parent nor fail in silence."""

import contextlib
import multiprocessing
import os
import selectors
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

import psutil

from common.errors import Failed

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
GRACE_SECONDS = 3  # for a child to close its environments


class StopRequest:
    """Notes a stop signal, so that the run can stop between two steps. A second Ctrl-C quits at once."""

    def __init__(self) -> None:
        self.signal = 0

    def __enter__(self) -> "StopRequest":
        self.handlers = {number: signal.signal(number, self.note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def note(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or number
        if number == signal.SIGINT:
            signal.signal(number, lambda *_: os._exit(128 + number))


@contextlib.contextmanager
def deaf_children() -> Iterator[None]:
    """Processes started here never hear stop signals, which terminals and Slurm send to every process of a job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Child:
    """`function(pipe, *arguments)` in a spawned process. Its error, or its death, is raised by `receive`."""

    def __init__(self, name: str, function: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=child_main, args=(function, far_end, *arguments), name=name)
        resource_tracker.ensure_running()  # now, because starting it unblocks signals
        with deaf_children():
            self.process.start()
        far_end.close()

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the next `receive` says why
            self.pipe.send(message)

    def can_send(self, seconds: float) -> bool:
        """Wait until a short message would not block."""
        with selectors.PollSelector() as selector:
            selector.register(self.pipe, selectors.EVENT_WRITE)
            return bool(selector.select(seconds))

    def receive(self) -> Any:
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(GRACE_SECONDS)
            code = self.process.exitcode or 0
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise Failed(f"{self.process.name} {cause}") from None
        if isinstance(message, Failed):
            raise Failed(f"{self.process.name} failed: {message}")
        return message

    def kill(self) -> None:
        """End the child now, with whatever it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.process.pid).children(recursive=True) if self.process.is_alive() else []:
                process.kill()
        self.process.kill()
        self.process.join()


def end(children: Sequence[Child]) -> None:
    """Hang up on the children, and kill those that do not leave in time."""
    for child in children:
        child.pipe.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        child.process.join(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.process.join()


def child_main(function: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        function(pipe, *arguments)
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # the parent has hung up, which is how it says to leave
            pipe.send(error if isinstance(error, Failed) else Failed("\n" + traceback.format_exc().rstrip()))


def follow_parent() -> None:
    """A child that is stuck in its environment would never notice that the pipe has closed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    time.sleep(GRACE_SECONDS)
    os._exit(1)
