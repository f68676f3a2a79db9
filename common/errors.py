"""The ways in which a run ends early. On the command line each is a message and an exit status."""

import contextlib
import sys
from collections.abc import Iterator


class UsageError(Exception):
    """Bad input. The message names the cause and the cure; the exit status is 2."""


class RunError(Exception):
    """The run cannot go on. The exit status is 1."""


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, which has saved. The exit status is 128 + `signal`."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    """End a command with a message and its exit status, in place of a traceback."""
    try:
        yield
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:  # outside a run, so there is nothing to save
        sys.exit(130)
