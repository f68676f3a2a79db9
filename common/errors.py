"""The two errors that reach the user as a message, without a traceback of ours."""

import contextlib
import sys
from collections.abc import Iterator


class Refused(Exception):
    """Bad input. The message names the cause and the cure; the exit status is 2."""


class Failed(Exception):
    """The run cannot go on. The exit status is 1."""


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    """End a command with one line and its exit status, in place of a traceback."""
    try:
        yield
    except (Refused, Failed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refused) else 1)
    except KeyboardInterrupt:  # outside a run, so there is nothing to save
        sys.exit(130)
