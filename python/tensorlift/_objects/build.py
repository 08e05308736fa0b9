"""Builds a checkpoint's objects over its filled blocks, and explains a failure to."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import _native
from .._base.errors import CorruptError, Error, UnsupportedError, first_line
from .._base.interpreter import collector_paused
from .._transfer.blocks import Blocks
from .._transfer.placement import Placement
from .._transfer.views import Views
from .builder import UnrestrictedBuilder, unpickle
from .rebuild import Rebuilder
from .safe import AllowList, SafeBuilder
from .unpickling import Unpickling


def build_safely(
    blocks: Blocks,
    placement: Placement,
    allowed: AllowList,
    encoding: str = "utf-8",
    errors: str = "strict",
) -> list[Any]:
    rebuilder = Rebuilder(Views(blocks), placement, checked=True)
    try:
        with collector_paused(), _explaining_encoding(blocks.name):
            builder = SafeBuilder(rebuilder, allowed, encoding, errors)
            return blocks.build(builder)
    except (Error, UnicodeDecodeError, MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        reason = first_line(error)
        devices = {str(device) for device in blocks.bytes_by_device() if device.type != "cpu"}
        if devices:
            where = ", ".join(sorted(devices))
            message = f"{blocks.name}: a value cannot be rebuilt on {where}: {reason}"
            raise UnsupportedError(message) from error
        raise CorruptError(f"{blocks.name}: a value cannot be rebuilt: {reason}") from error


def build_unrestricted(
    checkpoint: _native.Checkpoint,
    blocks: Blocks,
    placement: Placement,
    unpickling: Unpickling,
    is_whole: bool,
) -> Any:
    rebuilder = Rebuilder(Views(blocks), placement, checked=False)
    with _explaining_encoding(blocks.name):
        if is_whole and checkpoint.has_pickle:
            return unpickle(checkpoint, rebuilder, unpickling.module, unpickling.options)
        return blocks.build(UnrestrictedBuilder(rebuilder, unpickling.module, unpickling.options))[
            0
        ]


@contextlib.contextmanager
def _explaining_encoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        error.reason += f' in {name}; if Python 2 wrote it, pass encoding="latin1"'
        raise
