"""The command line. torch is imported only once the settings have been checked."""

import sys
import warnings

from ..errors import TCompressError
from .commands import app


def main() -> None:
    warnings.formatwarning = lambda message, *args, **kwargs: f"Warning: {message}\n"
    try:
        app(prog_name="tcompress")
    except TCompressError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
