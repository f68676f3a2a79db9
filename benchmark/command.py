"""From a command line to an exit status, for the grid and the report."""

import sys
from collections.abc import Callable

import tyro

from common.errors import Failed, Refused


def run(main: Callable[..., int]) -> None:
    try:
        sys.exit(tyro.cli(main))
    except Refused as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (Failed, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
