"""Writes to lazy tensors. A changed weight is streamed from a temporary file from then on."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from .._base.errors import Error
from .recipes import Cell, Lent, Loan, Recipe, Source, with_loans

T = TypeVar("T")


def overwrite(recipe: Recipe, values: torch.Tensor) -> bool:
    """`copy_` from the CPU, without the device. False if it takes the device."""
    cell = recipe.cell
    with cell.lock:
        is_weight = cell.source is cell.source.root or (cell.spills and cell.is_streamed)
        return is_weight and not recipe.steps and _spill(cell, cell.source, values)


def write(cells: Sequence[Cell], loans: Sequence[Loan | None], use: Callable[[Lent], T]) -> T:
    """As `with_loans`, while those cells have their values on the device too."""
    with contextlib.ExitStack() as stack:
        for cell in sorted(cells, key=id):
            stack.enter_context(cell.lock)
        streamed = {cell: cell.source for cell in cells if cell.is_streamed}

        def run(lent: Lent) -> T:
            for cell in streamed:
                cell.hold(lent)
            try:
                return use(lent)
            finally:  # Whatever stops this, the values stay in their cells.
                for cell, source in streamed.items():
                    _after_writing(cell, source)

        return with_loans([*loans, *(source.loan() for source in streamed.values())], run)


def _after_writing(cell: Cell, old: Source) -> None:
    if cell.spills and _spill(cell, old, cell.source.make({})):
        return
    if old.root is not None and (cell.spills or old is old.root):
        old.root.warn_of_staying()


def _spill(cell: Cell, source: Source, values: torch.Tensor) -> bool:
    assert source.root is not None
    if not source.twin.is_contiguous():
        return False
    try:
        cell.source = source.root.sibling(values, source.twin, replaces=source is source.root)
    except (OSError, Error):  # The temporary folder is full, and the device may not be.
        return False
    return True
