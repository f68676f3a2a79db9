"""Stop signals, lost output, and child processes that neither outlive their parent nor fail in silence."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from types import FrameType, ModuleType
from typing import Any, TextIO

import psutil

from common.errors import RunError

CONTEXT = multiprocessing.get_context("spawn")  # a forked emulator hangs
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
GRACE_SECONDS = 3  # for a child to close its environments
PATIENCE_SECONDS = 8  # after a stop signal, for the environments to answer


class Stalled(BaseException):
    """Raised in an environment that keeps a stopped run waiting."""


class Waiting:
    """The context in which a run waits for its environments. Its learner is whole meanwhile, and can be saved."""

    def __init__(self) -> None:
        self.learner = threading.Lock()
        self.learner.acquire()

    def __enter__(self) -> None:
        self.learner.release()

    def __exit__(self, *_: object) -> None:
        self.learner.acquire()


class StopRequest:
    """Notes a stop signal, so that the run can stop between two steps. Outside the main thread it hears none.

    An environment that hangs after one is interrupted. If it hangs where Python cannot interrupt it, another thread
    calls `abandon` and ends the process.
    """

    second_ctrl_c: Callable[..., Any] = staticmethod(signal.default_int_handler)

    def __init__(self, abandon: Callable[[], None] | None = None) -> None:
        self.signal, self.overdue, self.abandon = 0, False, abandon
        self.waiting = Waiting()
        self.stack = contextlib.ExitStack()

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                self.stack.callback(signal.signal, number, signal.signal(number, self.note))
        if self.abandon:
            ear, mouth = socket.socketpair()
            mouth.setblocking(False)
            over = threading.Event()
            watchdog = threading.Thread(target=self.watch, args=(ear, over), daemon=True)
            watchdog.start()
            for callback in (ear.close, watchdog.join, mouth.close, over.set):
                self.stack.callback(callback)
            self.stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(mouth.fileno(), warn_on_full_buffer=False))
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def note(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or number
        if number == signal.SIGINT:
            signal.signal(number, self.second_ctrl_c)
        if self.overdue and not self.waiting.learner.locked():
            raise Stalled

    def watch(self, ear: socket.socket, over: threading.Event) -> None:
        """`ear` gets each signal's number even while the main thread is in C, where no handler of Python's runs."""
        while (heard := ear.recv(1)) and heard[0] not in STOP_SIGNALS:
            pass
        attempts = 0
        while heard and not over.wait(1 if attempts else PATIENCE_SECONDS):
            self.signal, self.overdue, attempts = self.signal or heard[0], True, attempts + 1
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            if attempts > 3 and self.abandon and self.waiting.learner.acquire(blocking=False):
                try:
                    self.abandon()
                finally:
                    os._exit(128 + self.signal)


class ForgivingStream:
    """A standard stream that goes to /dev/null from the moment that its pipe or terminal closes."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"  # which may not have all of a path or a label
        self.attempt(self.stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self.attempt(self.stream.flush)

    def attempt(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextlib.contextmanager
def tolerate_lost_output() -> Iterator[None]:
    for name in "stdout", "stderr":  # closed from the start; the next file to be opened would get what is printed
        if not getattr(sys, name):
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    output: Any = ForgivingStream(sys.stdout)
    errors: Any = ForgivingStream(sys.stderr)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            yield
        finally:
            output.flush()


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
        self.pipe, far_end = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=child_main, args=(function, far_end, *arguments), name=name)
        with deaf_children():  # in a block of its own, because starting it may unblock signals
            resource_tracker.ensure_running()
        with deaf_children():
            # A spawned process runs the main module again, and a user's own may call `train` with no guard around it.
            main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                with contextlib.suppress(pickle.PicklingError):  # something of the main module's is needed there
                    self.process.start()
            finally:
                sys.modules["__main__"] = main
            if self.process.pid is None:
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
        except EOFError, ConnectionError:
            self.process.join(GRACE_SECONDS)
            code = self.process.exitcode or 0
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise RunError(f"{self.process.name} {cause}") from None
        if isinstance(message, RunError):
            raise RunError(f"{self.process.name} failed: {message}")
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
    try:
        for child in children:
            child.process.join(max(0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.join()


def child_main(function: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    gc.freeze()  # as `launch` does
    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        with tolerate_lost_output():
            function(pipe, *arguments)
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # the parent has hung up, which is how it says to leave
            pipe.send(error if isinstance(error, RunError) else RunError("\n" + traceback.format_exc().rstrip()))


def follow_parent() -> None:
    """A child that is stuck in its environment would never notice that the pipe has closed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    time.sleep(GRACE_SECONDS)
    os._exit(1)
