"""The step that every load into torch shares: from a selection to its filled blocks."""

from typing import Any, NamedTuple

from .. import _native
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .blocks import Blocks
from .location_fn import load_with_location_fn
from .placement import Placement


class Loaded(NamedTuple):
    """What a load gives, and the blocks that it was made of."""

    value: Any
    blocks: Blocks


def load_blocks(
    name: str,
    request: _native.Request,
    placement: Placement,
    settings: Settings,
    meter: ProgressMeter,
) -> Blocks:
    destinations = placement.place(request)
    if placement.location_fn is None:
        blocks = Blocks(name, request, list(map(placement.route, destinations)), settings, meter)
        blocks.check_bare_storages()
        blocks.load(placement.divert(blocks) if placement.divert else range(len(blocks)))
    else:
        on_cpu = [placement.route("cpu")] * len(destinations)
        blocks = Blocks(name, request, on_cpu, settings, meter)
        load_with_location_fn(blocks, destinations, placement)
        blocks.check_bare_storages()
    meter.finish()
    return blocks
