"""A tensor to be saved that is never whole in this process."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import _native
from .._base.progress import ProgressMeter


class InPieces(NamedTuple):
    label: str
    twin: torch.Tensor  # On the meta device.
    # In row-major order, contiguous and on the CPU. Each lasts until any other is asked for.
    next_piece: Callable[[], torch.Tensor]

    @property
    def size_bytes(self) -> int:
        return self.twin.nbytes

    def plan_copy(self, meter: ProgressMeter) -> _native.CopyOut:
        def next_bytes() -> tuple[int, int]:
            piece = self.next_piece()
            meter.count(piece.nbytes)
            meter(0)
            return piece.data_ptr(), piece.nbytes

        return _native.CopyOut.in_pieces(self.label, self.size_bytes, next_bytes)
