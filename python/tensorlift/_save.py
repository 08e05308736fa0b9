"""tensorlift.save."""

import contextlib
import io
import itertools
import os
import pickle
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch

from . import _native, _units
from ._blocks import dtype_id
from ._errors import ArgumentError, UnsupportedError, releasing_on_error
from ._filling import copy_in_pieces
from ._pickling import pickle_without_data
from ._platform import system
from ._progress import Progress, metering
from ._scratch import temporary_file
from ._settings import make_settings
from ._sources import FileLike
from ._swap import is_plain
from ._targets import Route, device_failure, target_for
from ._units import Unit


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

    A path is replaced atomically and durably: a failed or killed save leaves the old file.

    Args:
        obj: Anything that pickles; for safetensors, a flat dict of dense tensors.
        f: A path or a binary file object.
        format: By default safetensors if the path ends in ".safetensors", and else torch's zip.
        metadata: The `__metadata__` of a safetensors file.
        pickle_module, pickle_protocol: As for torch.save.
        host_budget, progress: As for `load`.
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
        with _output(f, path) as output, metering(progress, path or "save") as meter:
            if format == "torch":
                pickled, units = pickle_without_data(obj, pickle_module, pickle_protocol)
            else:
                units = _packed_units(obj, budget)
            units = _units.readable(units)
            meter.expect(sum(unit.size_bytes for unit in units))
            flows = _units.flows(units, itertools.repeat(0))
            if format == "torch":
                output.write_zip(pickled, flows, budget, meter)
            else:
                arrays = [(name, dtype_id(t.dtype), tuple(t.shape)) for name, t in obj.items()]
                output.write_safetensors(arrays, dict(metadata or {}), flows, budget, meter)

    with releasing_on_error():
        run()


def _can_replace(path: str) -> bool:
    with contextlib.suppress(OSError):  # The core reports those that matter.
        if system.is_pipe(path):
            return False
    return os.path.isfile(path) or not os.path.exists(path)


@contextlib.contextmanager
def _output(f: Any, path: str | None) -> Iterator[_native.OutputFile]:
    """The engine writes out of order, so a stream gets a copy of a finished temporary file."""
    if path is not None and _can_replace(path):
        yield _native.replace_file(path)
        return
    with contextlib.ExitStack() as stack:
        stream = f if path is None else stack.enter_context(open(path, "wb"))
        file = stack.enter_context(temporary_file())
        yield _native.write_descriptor(system.native_descriptor(file), "the temporary file")
        file.seek(0)
        shutil.copyfileobj(file, stream)
        if hasattr(stream, "flush"):
            stream.flush()


def _packed_units(tensors: Any, host_budget: int) -> list[Unit]:
    """One unit for each tensor, with its elements in row-major order."""
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"safetensors holds a dict of tensors, not a {type(tensors).__name__}")
    units, strided = [], []
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"safetensors holds tensors under strings, and {name!r} is not one")
        subject = _units.tensor_subject(name)
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_meta or not is_plain(tensor):
            raise UnsupportedError(f"{subject}: safetensors holds only dense tensors with data")
        units.append(Unit(subject, target_for(tensor.device), tensor))
        if not tensor.is_contiguous() and units[-1].target.route is not Route.WHOLE:
            strided.append(units[-1])
    for unit, host in zip(strided, _units.scratch_like(strided), strict=True):
        try:
            copy_in_pieces(host, unit.base, host_budget)
        except (RuntimeError, MemoryError) as error:
            raise device_failure(unit.subject, unit.target.device, error) from error
        unit.target, unit.base = target_for(host.device), host
    return units
