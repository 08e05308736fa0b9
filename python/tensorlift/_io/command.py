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
        return _native.run_command(list(map(_as_path, words)), _open)
    except (Error, OSError, ImportError) as error:
        print(f"tensorlift: {error}", file=sys.stderr)
        return 1


def _as_path(word: str) -> str:
    """`convert` must know a file on this machine for one, so as not to overwrite its source."""
    if not word.startswith(("file://", "local://")):
        return word
    import fsspec

    return str(fsspec.core.strip_protocol(word)) + ("/" if word.endswith("/") else "")


def _open(file: str, options: _native.OpenOptions) -> _native.Checkpoint | None:
    return open_url(file, None, options) if is_url(file) else None
