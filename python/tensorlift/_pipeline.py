"""The steps that every torch load shares, from a selection to its objects."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from . import _native
from ._blocks import HOST, Blocks, collector_paused
from ._chooser import load_with_chooser
from ._errors import CorruptError, Error, UnsupportedError, first_line
from ._placement import Placement
from ._progress import Meter
from ._rebuild import Rebuilder
from ._safe import AllowList, SafeBuilder
from ._settings import Settings
from ._targets import Route
from ._views import Views


def load_blocks(
    name: str, request: _native.Request, placement: Placement, settings: Settings, meter: Meter
) -> Blocks:
    destinations = placement.place(request)
    if placement.chooser is None:
        targets = [placement.target(destination) for destination in destinations]
        blocks = Blocks(name, request, targets, settings, meter)
        blocks.check_bare_storages()
        blocks.load(range(len(blocks)))
    else:
        blocks = Blocks(name, request, [HOST] * len(destinations), settings, meter)
        load_with_chooser(blocks, destinations, placement)
        blocks.check_bare_storages()
    meter.finish()
    if settings.witness:
        sizes: Counter[object] = Counter()
        for block, target in enumerate(blocks.targets):
            sizes[target.device] += blocks.size_bytes(block)
        for device, size_bytes in sizes.items():
            settings.witness(device, size_bytes)
    return blocks


def build_safely(
    blocks: Blocks,
    placement: Placement,
    allowed: AllowList,
    encoding: str = "utf-8",
    errors: str = "strict",
) -> list[Any]:
    rebuilder = Rebuilder(Views(blocks), placement, checked=True)
    try:
        with collector_paused(), explaining_encoding(blocks.name):
            builder = SafeBuilder(rebuilder, allowed, encoding, errors)
            return blocks.request.build(builder, blocks.wholes)
    except (Error, UnicodeDecodeError, MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        reason = first_line(error)
        devices = {
            str(target.device) for target in blocks.targets if target.route is not Route.HOST
        }
        if devices:
            where = ", ".join(sorted(devices))
            message = f"{blocks.name}: a value cannot be rebuilt on {where}: {reason}"
            raise UnsupportedError(message) from error
        raise CorruptError(f"{blocks.name}: a value cannot be rebuilt: {reason}") from error


@contextlib.contextmanager
def explaining_encoding(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        error.reason += f' in {name}; if Python 2 wrote it, pass encoding="latin1"'
        raise
