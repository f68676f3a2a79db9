"""From a command line to an exit status, for the grid and the report."""

import importlib
import os
import signal
import sys


def run(module: str) -> None:
    """Call the `main` of this module. Imports take seconds, so they wait until Ctrl-C is quiet."""
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # the grid takes it over while it has runs to save

    import tyro

    from common.errors import RunError, exit_statuses
    from common.processes import tolerate_lost_output

    with tolerate_lost_output(), exit_statuses():
        try:
            sys.exit(tyro.cli(importlib.import_module(module).main))
        except OSError as error:
            raise RunError(error) from None
