"""tensorlift.save."""

import io
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from .. import _native
from .._base.errors import ArgumentError, UnsupportedError, releasing_on_error, tensor_label
from .._base.platform import system
from .._base.progress import Progress, track_progress
from .._base.settings import make_settings
from .._devices.dtypes import core_dtype
from .._devices.failures import TRANSFER_ERRORS, device_failure
from .._devices.memory import scratch_like
from .._devices.routes import HOST, route_for
from .._io.output import can_replace, open_output
from .._io.sources import FileLike
from .._objects.pickling import pickle_without_data
from .._transfer.copy_out import plan_copies
from .._transfer.lazy import Lazy
from .._transfer.storage_groups import StorageGroup
from .._transfer.tensors import copy_in_pieces, is_plain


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
) -> None:
    """Saves as torch.save does, streaming from any device within the host budget.

    A path is replaced atomically and durably: a failed or killed save leaves the old file. One
    that names a descriptor, such as /dev/stdout, is written into instead.

    Args:
        obj: Anything that pickles; for safetensors, a flat dict of dense tensors.
        f: A path or a binary file object.
        format: By default safetensors if the path ends in ".safetensors", and else torch's zip.
        metadata: The `__metadata__` of a safetensors file.
        pickle_module, pickle_protocol: As for torch.save.
        host_budget, progress: As for `load`.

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

    def run() -> None:
        with open_output(f, path) as output, track_progress(progress, path or "save") as meter:
            if format == "torch":
                pickled, groups = pickle_without_data(obj, pickle_module, pickle_protocol)
            else:
                groups = _packed_groups(obj, budget)
            if path is not None and not can_replace(path):
                check_not_mapped(path, groups)
            meter.expect(sum(group.size_bytes for group in groups))
            copies = plan_copies(groups)
            if format == "torch":
                output.write_zip(pickled, copies, budget, meter)
            else:
                arrays = [
                    _native.ArraySpec(k, core_dtype(t.dtype), t.shape) for k, t in obj.items()
                ]
                output.write_safetensors(arrays, dict(metadata or {}), copies, budget, meter)

    with releasing_on_error():
        run()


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


def _packed_groups(tensors: Any, host_budget: int) -> list[StorageGroup]:
    """One group for each tensor, with its elements in row-major order."""
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"safetensors holds a dict of tensors, not a {type(tensors).__name__}")
    groups, strided = [], []
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"safetensors holds tensors under strings, and {name!r} is not one")
        label = tensor_label(name)
        tensor = tensor.on_host() if isinstance(tensor, Lazy) else tensor
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_meta or not is_plain(tensor):
            raise UnsupportedError(f"{label}: safetensors holds only dense tensors with data")
        groups.append(StorageGroup(label, route_for(tensor.device), tensor))
        if not tensor.is_contiguous() and groups[-1].route.copies_pieces:
            strided.append(groups[-1])
    for group, host in zip(strided, scratch_like([group.base for group in strided]), strict=True):
        try:
            copy_in_pieces(host, group.base, host_budget)
        except TRANSFER_ERRORS as error:
            raise device_failure(group.label, group.route.device, error) from error
        group.route, group.base = HOST, host
    return groups
