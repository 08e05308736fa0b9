"""tensorlift.save."""

import io
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from .. import _native
from .._base.errors import ArgumentError, UnsupportedError, releasing_on_error, tensor_label
from .._base.platform import system
from .._base.progress import Progress, ProgressMeter, track_progress
from .._base.settings import make_settings, parse_budget
from .._devices.dtypes import core_dtype
from .._devices.failures import TRANSFER_ERRORS, device_failure
from .._devices.memory import scratch_like
from .._devices.routes import HOST, route_for
from .._io.output import can_replace, open_output
from .._io.sources import FileLike
from .._objects.pickling import pickle_with_pieces
from .._transfer.copy_out import plan_copies
from .._transfer.in_pieces import InPieces
from .._transfer.lazy import Lazy
from .._transfer.storage_groups import StorageGroup
from .._transfer.tensors import copy_in_pieces, is_plain
from .ranks.finding import find_dtensors
from .ranks.gathering import Gathering
from .shards import size_of, split


def save(
    obj: Any,
    f: FileLike,
    *,
    format: Literal["torch", "safetensors"] | None = None,
    metadata: Mapping[str, str] | None = None,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    host_budget: int | str | None = None,
    progress: Progress = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Saves as torch.save does, streaming from any device within the host budget.

    A path is replaced atomically and durably: a failed or killed save leaves the old file. One
    that names a descriptor, such as /dev/stdout, is written into instead.

    If `obj` holds DTensors, every rank must call this. Given one path, they write one ordinary
    checkpoint there.

    Args:
        obj: Anything that pickles; for safetensors, a flat dict of dense tensors.
        f: A path or a binary file object.
        format: By default safetensors if the path ends in ".safetensors", and else torch's zip.
        metadata: The `__metadata__` of a safetensors file.
        pickle_module, pickle_protocol: As for torch.save.
        host_budget, progress: As for `load`.
        max_shard_size: Such as "5GB". Splits a flat dict of tensors into shards, with an index.

    Example:
        >>> tensorlift.save({"w": torch.ones(2), "epoch": 3}, "train.pt")
        >>> torch.load("train.pt", weights_only=True)
        {'w': tensor([1., 1.]), 'epoch': 3}
        >>> tensorlift.save({"w": torch.ones(2)}, "model.safetensors", metadata={"format": "pt"})
    """
    path = os.fsdecode(f) if isinstance(f, str | bytes | os.PathLike) else None
    if path is None and (not hasattr(f, "write") or isinstance(f, io.TextIOBase)):
        raise TypeError(f"cannot save to {type(f).__name__}; give a path or a binary file object")
    if format is None:
        format = "safetensors" if path and path.lower().endswith(".safetensors") else "torch"
    if format not in ("torch", "safetensors"):
        raise ArgumentError(f'format is "torch" or "safetensors", not {format!r}')
    if metadata is not None and format != "safetensors":
        raise ArgumentError("only safetensors has metadata; put it in the object instead")
    if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
        raise TypeError("metadata maps strings to strings")
    budget = make_settings(host_budget, True).host_budget

    shard_bytes = None if max_shard_size is None else parse_budget("max_shard_size", max_shard_size)
    if shard_bytes is not None and (path is None or not can_replace(path)):
        raise ArgumentError("max_shard_size needs the path of a regular file")

    def write(in_pieces: Mapping[int, InPieces]) -> None:
        def contents(value: Any) -> _Contents:
            if format == "torch":
                return _Contents(
                    *pickle_with_pieces(value, pickle_module, pickle_protocol, in_pieces)
                )
            data = _packed_groups(value, budget, in_pieces)
            arrays = [_native.ArraySpec(k, core_dtype(t.dtype), t.shape) for k, t in value.items()]
            return _Contents((arrays, dict(metadata or {})), data)

        with track_progress(progress, path or "save") as meter:
            if path is not None and shard_bytes is not None:
                shards = split(obj, shard_bytes, keeps_sharing=format == "torch")
                output, total_bytes = _native.ShardedOutput(path, len(shards)), size_of(obj)
                if len(shards) > 1:
                    output.refuse_to_break_links()
                meter.expect(total_bytes)
                for shard in shards:
                    contents(shard).write(output.add_shard(), budget, meter, commits=False)
                meter.finish()
                return output.commit(list(map(list, shards)), total_bytes)
            with open_output(f, path) as file:
                whole = contents(obj)
                if path is not None and not can_replace(path):
                    check_not_mapped(path, whole.groups())
                whole.write(file, budget, meter, commits=True)

    with releasing_on_error():
        named = find_dtensors(obj, pickle_module, pickle_protocol)
        if not (named and Gathering(named, budget).run(path, write)):
            write({})


class _Contents(NamedTuple):
    """Of one file."""

    head: bytes | tuple[list[_native.ArraySpec], dict[str, str]]  # A pickle, or a header.
    data: Sequence[StorageGroup | InPieces]

    def groups(self) -> list[StorageGroup]:
        return [each for each in self.data if isinstance(each, StorageGroup)]

    def write(
        self, file: _native.OutputFile, budget: int, meter: ProgressMeter, commits: bool
    ) -> None:
        meter.expect(sum(each.size_bytes for each in self.data))
        planned = iter(plan_copies(self.groups()))
        copies = [
            each.plan_copy(meter) if isinstance(each, InPieces) else next(planned)
            for each in self.data
        ]
        if isinstance(self.head, bytes):
            file.write_zip(self.head, copies, budget, meter, commits)
        else:
            file.write_safetensors(*self.head, copies, budget, meter, commits)
        meter.count(sum(group.size_bytes for group in self.groups()))


def check_not_mapped(path: str, groups: Sequence[StorageGroup]) -> None:
    """For a file that is about to be written in place."""
    spans = system.mappings_of(path)
    for group in groups if spans else ():
        if group.base.is_cpu and any(group.base.data_ptr() in span for span in spans):
            raise UnsupportedError(
                f"{_native.printable(path)}: {group.label} is mapped from this file, which cannot "
                "be replaced, and to write into it would destroy that data; save to another path, "
                "or load without mmap=True"
            )


def _packed_groups(
    tensors: Any, host_budget: int, in_pieces: Mapping[int, InPieces]
) -> list[StorageGroup | InPieces]:
    """One group for each tensor, with its elements in row-major order."""
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"safetensors holds a dict of tensors, not a {type(tensors).__name__}")
    groups: list[StorageGroup | InPieces] = []
    strided = []
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"safetensors holds tensors under strings, and {name!r} is not one")
        if id(tensor) in in_pieces:
            groups.append(in_pieces[id(tensor)])
            continue
        label = tensor_label(name)
        tensor = tensor.on_host() if isinstance(tensor, Lazy) else tensor
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_meta or not is_plain(tensor):
            raise UnsupportedError(f"{label}: safetensors holds only dense tensors with data")
        groups.append(group := StorageGroup(label, route_for(tensor.device), tensor))
        if not tensor.is_contiguous() and group.route.copies_pieces:
            strided.append(group)
    for group, host in zip(strided, scratch_like([group.base for group in strided]), strict=True):
        try:
            copy_in_pieces(host, group.base, host_budget)
        except TRANSFER_ERRORS as error:
            raise device_failure(group.label, group.route.device, error) from error
        group.route, group.base = HOST, host
    return groups
