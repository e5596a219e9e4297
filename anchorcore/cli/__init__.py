"""The ``anchorcore`` command, which needs the ``cli`` extra.

`app` declares the commands with few imports, so that ``--help`` is fast. `commands` runs them.
"""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from anchorcore._extras import require_extra

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the command line. The exit code is 1 for an exceeded threshold, 2 for invalid input."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the terminal may not encode all names
            stream.reconfigure(errors="backslashreplace")
    try:
        with require_extra("cli"):
            from anchorcore.cli.app import app

            app(args, prog_name="anchorcore")
    except ModuleNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    sys.exit(0)
