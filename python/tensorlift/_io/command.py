"""The `tensorlift` command, with the Python package's way of reading URLs."""

import signal
import sys

from .. import _native
from .._base.errors import Error
from .remote import open_url
from .store import is_url

COMMANDS = ("inspect", "load", "verify", "diff", "convert", "devices")


def run_command(words: list[str]) -> int:
    """Gives the exit status."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # As in the native program.
    try:
        return _native.run_command(words, _open)
    except (Error, OSError, ImportError) as error:
        print(f"tensorlift: {error}", file=sys.stderr)
        return 1


def _open(file: str, options: _native.OpenOptions) -> _native.Checkpoint | None:
    return open_url(file, None, options) if is_url(file) else None
