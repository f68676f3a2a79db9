"""From a command line to an exit status, for the grid and the report."""

import sys
from collections.abc import Callable

import tyro

from common.errors import Failed, exit_statuses


def run(main: Callable[..., int]) -> None:
    with exit_statuses():
        try:
            sys.exit(tyro.cli(main))
        except OSError as error:
            raise Failed(error) from None
