"""A callable map_location: it sees each storage on the CPU, and says where it goes."""

from collections.abc import Iterator

import torch

from . import _devices
from ._blocks import Blocks
from ._errors import ArgumentError
from ._placement import Chooser, Placement
from ._targets import Route, Target


def load_with_chooser(blocks: Blocks, tags: list[str], placement: Placement) -> None:
    """Holds at most half the budget of storages at once; a larger one is shown file-backed."""
    limit = blocks.settings.host_budget // 2
    costs_no_ram = blocks.settings.mmap or blocks.settings.backing is not None
    elsewhere = []
    for batch in _batches(blocks, limit):
        borrowed = blocks.size_bytes(batch[0]) > limit and not costs_no_ram
        if borrowed:
            blocks.load_file_backed(batch)
        else:
            blocks.load(batch)
        for block in batch:
            if not _choose(blocks, block, tags[blocks.destination(block)], placement, borrowed):
                blocks.bases[block] = blocks.wholes[block] = None
                elsewhere.append(block)
    blocks.load(elsewhere)


def ask(
    placement: Placement, chooser: Chooser, storage: torch.UntypedStorage, tag: str
) -> tuple[Target, torch.UntypedStorage | None]:
    """The chooser's answer: a target, and the storage if it made one."""
    answer = chooser(storage, tag)
    if isinstance(answer, torch.TypedStorage):
        answer = answer._untyped_storage
    if isinstance(answer, torch.UntypedStorage):
        if answer.nbytes() < storage.nbytes():
            raise ArgumentError(
                f"map_location returned a storage of {answer.nbytes()} bytes "
                f"for one of {storage.nbytes()}"
            )
        target = placement.target(str(answer.device))
    else:
        try:
            name = tag if answer is None else _devices.spell(answer)
        except TypeError:
            message = f"map_location must return a storage, a device or None, not {answer!r}"
            raise TypeError(message) from None
        target = placement.target(name)
        answer = storage if target.route is Route.HOST else None
    placement.chosen[tag] = target
    return target, answer


def _batches(blocks: Blocks, limit: int) -> Iterator[list[int]]:
    batch: list[int] = []
    size_bytes = 0
    for block in range(len(blocks)):
        size_bytes += blocks.size_bytes(block)
        if batch and size_bytes > limit:
            yield batch
            batch, size_bytes = [], blocks.size_bytes(block)
        batch.append(block)
    if batch:
        yield batch


def _choose(blocks: Blocks, block: int, tag: str, placement: Placement, borrowed: bool) -> bool:
    """False if the block has still to be loaded to its new target."""
    assert placement.chooser is not None
    shown = blocks.bases[block].untyped_storage()
    blocks.targets[block], storage = ask(placement, placement.chooser, shown, tag)
    if storage is None:
        return False
    if borrowed and storage.device.type == "cpu" and storage.data_ptr() == shown.data_ptr():
        storage = storage.clone()  # The result must outlive the file.
    if storage is not shown:
        empty = torch.empty(0, dtype=blocks.dtype(block), device=storage.device)
        count = storage.nbytes() // empty.element_size()
        blocks.bases[block] = empty.set_(storage, 0, (count,), (1,))
        blocks.wholes[block] = None
    return True
