"""A callable map_location sees each storage on the CPU, and says where it goes."""

from collections.abc import Iterator

from .._devices.routes import LENT
from .blocks import Blocks
from .placement import Placement


def load_with_location_fn(blocks: Blocks, tags: list[str], placement: Placement) -> None:
    """Holds at most half the budget of storages at once; a larger one is shown file-backed."""
    limit = blocks.settings.host_budget // 2
    tag_of = [tags[destination] for destination in blocks.request.block_destinations()]
    elsewhere = []
    for batch in _batches(blocks, limit):
        size_bytes = blocks.spec(batch[0]).size_bytes
        is_borrowed = size_bytes > limit and not blocks.route(batch[0]).maps(size_bytes)
        blocks.load(batch, by=LENT if is_borrowed else None)
        for block in batch:
            if not _settle(blocks, block, tag_of[block], placement, is_borrowed):
                elsewhere.append(block)
    blocks.load(elsewhere)


def _batches(blocks: Blocks, limit: int) -> Iterator[list[int]]:
    batch: list[int] = []
    batch_bytes = 0
    for block in range(len(blocks)):
        size_bytes = blocks.spec(block).size_bytes
        if batch and batch_bytes + size_bytes > limit:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(block)
        batch_bytes += size_bytes
    if batch:
        yield batch


def _settle(blocks: Blocks, block: int, tag: str, placement: Placement, is_borrowed: bool) -> bool:
    """False if the block has still to be loaded by its new route."""
    shown = blocks.base(block).untyped_storage()
    route, storage = placement.ask(shown, tag)
    is_on_cpu = storage is not None and storage.device.type == "cpu"
    if storage is not None and is_borrowed and is_on_cpu and storage.data_ptr() == shown.data_ptr():
        storage = storage.clone()  # The result must outlive the file.
    blocks.reroute(block, route, storage)
    return storage is not None
