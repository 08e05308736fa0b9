"""A save of DTensors: rank 0 writes, and the others send it their parts, a piece at a time."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import torch

from ..._base.errors import ArgumentError, Error, tensor_label
from ..._base.interpreter import uninterrupted
from ..._compat import private
from ..._transfer.in_pieces import InPieces
from .exchange import gather
from .parts import own_part

Box: TypeAlias = tuple[tuple[int, int], ...]  # A start and a stop for each axis.
Result = TypeVar("Result")

_DONE = -1


class Gathering:
    """Every rank of the job makes one, and calls `run`.

    The ranks go in steps, each of which starts with `_spread`. Signals wait for the end of a step,
    so a rank that is interrupted can tell the others at the start of the next.
    """

    def __init__(self, named: list[tuple[str, Any]], host_budget: int) -> None:
        self._named, self._piece_bytes = named, host_budget // 4
        self._ranks, self._rank = (
            range(torch.distributed.get_world_size()),
            torch.distributed.get_rank(),
        )
        self._group = torch.distributed.group.WORLD
        on_host = "cpu:" in torch.distributed.get_backend_config(self._group)
        self._carrier = "cpu" if on_host else named[0][1].device
        self._owners: list[dict[Box, int]] = []  # By tensor, the first rank that has each part.
        self._pieces: dict[int, Iterator[Box]] = {}
        self._latest: torch.Tensor | None = None
        self._is_over = False  # The other ranks expect no further step.

    def run(self, path: str | None, write: Callable[[Mapping[int, InPieces]], None]) -> bool:
        """`write` runs on rank 0. It gets the tensors by id. All ranks return, or all raise.

        False if each names a file of its own, where it is to save its parts as torch.save would.
        """
        try:
            with uninterrupted():
                if not self._is_for_one_file(path):
                    self._is_over = True
                    return False
                self._compare_notes()
            if self._rank == 0:
                write(dict(map(self._in_pieces, range(len(self._named)))))
            while not self._is_over:
                self._step(_DONE)
        except BaseException as error:
            if not self._is_over:
                self._spread(error, _DONE)
            raise
        return True

    def _step(self, wanted: int) -> None:
        with uninterrupted():
            self._latest = None
            number = self._spread(None, wanted)
            if number == _DONE:
                self._is_over = True
            else:
                self._latest = self._pass_piece(number)

    def _is_for_one_file(self, path: str | None) -> bool:
        self._spread(None, _DONE)
        own = path, path and os.path.realpath(path), self._piece_bytes
        spelled, real, piece_bytes = zip(*self._gather(own), strict=True)
        self._piece_bytes = min(piece_bytes)
        if path is not None and 1 in (len(set(spelled)), len(set(real))):
            return True
        files = [each for each in real if each is not None]
        if len(set(files)) < len(files):
            raise ArgumentError("some ranks give the same path, and others do not")
        return False

    def _gather(self, value: Any) -> list[Any]:
        return gather(value, self._ranks, self._group)

    def _in_pieces(self, number: int) -> tuple[int, InPieces]:
        name, tensor = self._named[number]
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return id(tensor), InPieces(tensor_label(name), twin, functools.partial(self._ask, number))

    def _ask(self, number: int) -> torch.Tensor:
        self._step(number)
        assert self._latest is not None
        return self._latest

    def _compare_notes(self) -> None:
        def describe() -> dict[str, tuple[Any, Box | None]]:
            return {name: ((t.shape, str(t.dtype)), _own_box(name, t)) for name, t in self._named}

        notes = self._gather(self._together(describe))
        for rank, own in enumerate(notes):
            for name in own.keys() | notes[0].keys():
                if name not in own or name not in notes[0] or own[name][0] != notes[0][name][0]:
                    raise ArgumentError(
                        f"ranks 0 and {rank} disagree on {tensor_label(name)}; every rank must "
                        "give the same DTensors"
                    )
        by_name = dict(self._named)
        self._named = [(name, by_name[name]) for name in notes[0]]
        for name, tensor in self._named:
            owners = {own[name][1]: rank for rank, own in reversed(list(enumerate(notes)))}
            owners.pop(None, None)
            if sum(map(_count, owners)) != math.prod(tensor.shape):
                raise ArgumentError(f"the ranks' parts of {tensor_label(name)} do not add up to it")
            self._owners.append(owners)

    def _pass_piece(self, number: int) -> torch.Tensor:
        """Gives rank 0 the next piece of that tensor."""
        tensor, owners = self._named[number][1], self._owners[number]
        if (piece := next(self._pieces.get(number, iter(())), None)) is None:
            # It starts again for a tensor that is written under a second name.
            self._pieces[number] = _cut(tensor.shape, self._piece_bytes // tensor.dtype.itemsize)
            piece = next(self._pieces[number])
        parts = [(rank, box, _common(box, piece)) for box, rank in owners.items()]
        parts = [part for part in parts if _count(part[2]) and self._rank in (0, part[0])]

        def prepare() -> tuple[torch.Tensor, list[torch.Tensor]]:
            local = private.local_tensor.of(tensor).detach()
            whole = torch.empty(
                _sizes(piece) if self._rank == 0 else 0, dtype=tensor.dtype, device="cpu"
            )
            return whole, [
                local[_index(common, box)].to(self._carrier).contiguous()
                if rank == self._rank
                else torch.empty(_sizes(common), dtype=tensor.dtype, device=self._carrier)
                for rank, box, common in parts
            ]

        whole, buffers = self._together(prepare)
        for (rank, _, _), buffer in zip(parts, buffers, strict=True):
            as_bytes = buffer.view(-1).view(torch.uint8)  # gloo lacks several dtypes.
            if self._rank != 0:
                torch.distributed.send(as_bytes, 0)
            elif rank != 0:
                torch.distributed.recv(as_bytes, rank)
        if self._rank == 0:
            for (_, _, common), buffer in zip(parts, buffers, strict=True):
                whole[_index(common, piece)] = buffer.cpu()
        return whole

    def _together(self, work: Callable[[], Result]) -> Result:
        result = work()  # If it fails, `run` tells the others in place of the next line.
        self._spread(None, _DONE)
        return result

    def _spread(self, failure: BaseException | None, number: int) -> int:
        """Gives the highest number of any rank. Raises if another rank has failed."""
        flags = torch.tensor([number, failure is not None], device=self._carrier)
        self._is_over = True  # Should the group itself fail, it is not tried again.
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
        highest, self._is_over = int(flags[0]), bool(flags[1])
        if self._is_over:
            texts = self._gather(failure and f"{type(failure).__name__}: {failure}")
            if failure is None:
                rank, text = next((rank, text) for rank, text in enumerate(texts) if text)
                raise Error(f"rank {rank} failed: {text}")
        return highest


def _own_box(name: str, tensor: Any) -> Box | None:
    if tensor.is_meta:
        raise ArgumentError(f"{tensor_label(name)} is on the meta device, and has no data to save")
    if tensor.device_mesh.get_coordinate() is None:
        return None
    return tuple((each.start or 0, each.stop) for each in own_part(tensor, tensor_label(name)))


def _sizes(box: Box) -> list[int]:
    return [max(0, stop - start) for start, stop in box]


def _count(box: Box) -> int:
    return math.prod(_sizes(box))


def _common(a: Box, b: Box) -> Box:
    return tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))


def _index(part: Box, whole: Box) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(part, whole, strict=True))


def _cut(shape: torch.Size, most: int) -> Iterator[Box]:
    """Boxes of at most that many elements, which follow one another in row-major order."""
    if not shape:
        yield ()
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step, rest = (
        most // math.prod(shape[axis + 1 :]),
        tuple((0, size) for size in shape[axis + 1 :]),
    )
    for lead in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*((at, at + 1) for at in lead), (start, min(start + step, shape[axis])), *rest)
