"""torch's and safetensors' functions for files, with their own signatures and defaults."""

import importlib
import importlib.util
import inspect
import io
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._base.errors import releasing_on_error
from .._base.settings import Settings
from .._checkpoint.load import load_opened, wants_mmap
from .._checkpoint.safe_open import safe_open
from .._checkpoint.save import save
from .._checkpoint.torch_reader import TorchReader
from .._compat import private
from .._compat.queries import is_safe_by_default, skips_data
from .._devices.route import Route
from .._devices.routes import HOST
from .._io.sources import OpenedCheckpoint, name_of
from .._objects.unpickling import Unpickling
from .._transfer.loading import Loaded
from .._transfer.placement import Placement
from . import state
from .edits import Edits
from .file_backed_route import FileBackedRoute


def _cpu_route(f: Any, checkpoint: _native.Checkpoint, is_lazy: bool = False) -> Route:
    # Bytes in memory are mostly tensors that pickle sends between processes.
    return HOST if isinstance(f, io.BytesIO) else FileBackedRoute(checkpoint, is_lazy)


def _reported(f: Any, load: Callable[[], Loaded]) -> Any:
    with releasing_on_error(), state.report.timing("load", name_of(f)) as row:
        value, blocks = load()
        if state.report.is_started:
            for device, size_bytes in blocks.bytes_by_device().items():
                row.add(device, size_bytes)
        return value


def _load(
    original: Any,
    /,
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    # Before torch 2.6 the default was False, and applications written then rely on it.
    if weights_only is None and not is_safe_by_default():
        weights_only = False
    unpickling = Unpickling(pickle_module, weights_only, pickle_load_args)

    def run() -> Loaded:
        opened = OpenedCheckpoint(f, True)
        cpu_route = _cpu_route(f, opened.checkpoint, wants_mmap(mmap))
        placement = Placement(opened.checkpoint, map_location, cpu_route=cpu_route)
        return load_opened(opened, placement, state.options.settings, unpickling)

    return _reported(f, run)


def _load_script(
    original: Any,
    /,
    f: Any,
    map_location: Any = None,
    _extra_files: dict[str, Any] | None = None,
    _restore_shapes: bool = False,
) -> Any:
    if _restore_shapes:  # The shapes come from tracing inputs that only torch's own loader reads.
        return original(f, map_location, _extra_files, _restore_shapes)

    from .._script.load import check_is_archive, load_module

    def run() -> Loaded:
        checkpoint = OpenedCheckpoint(f, True).checkpoint
        check_is_archive(checkpoint)
        placement = Placement(checkpoint, map_location, cpu_route=_cpu_route(f, checkpoint))
        return load_module(checkpoint, placement, state.options.settings, None, _extra_files)

    return _reported(f, run)


def _save(original: Any, /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if skips_data() or not given.get("_use_new_zipfile_serialization", True):
        original(*args, **kwargs)  # tensorlift writes only whole zip files.
        return
    with state.report.timing("save", name_of(given["f"])) as row:
        totals = [0]
        save(
            given["obj"],
            given["f"],
            format="torch",
            pickle_module=given.get("pickle_module", pickle),
            pickle_protocol=given.get("pickle_protocol", 2),
            host_budget=state.options.settings.host_budget,
            progress=lambda _done, total: totals.__setitem__(0, total),
        )
        row.add("file", totals[0])


class _SafeOpen(safe_open):
    """Takes the place of safetensors' class, whose other frameworks stay its own."""

    original: Any = None

    def __new__(cls, filename: Any, framework: str, *args: Any, **kwargs: Any) -> Any:
        if framework in ("pt", "torch", "pytorch", "np", "numpy"):
            return super().__new__(cls)
        return cls.original(filename, framework, *args, **kwargs)

    def __init__(self, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> None:
        self._row = state.report.row("load", name_of(filename))
        self._file = filename
        options.setdefault("host_budget", state.options.settings.host_budget)
        super().__init__(filename, framework, device, **options)

    def _torch_reader(
        self, checkpoint: _native.Checkpoint, device: Any, settings: Settings
    ) -> TorchReader:
        return TorchReader(checkpoint, device, settings, _cpu_route(self._file, checkpoint))

    def _read(self, read: Any, *arguments: Any) -> Any:
        if not state.report.is_started:
            return super()._read(read, *arguments)
        with self._row.timing():
            result = super()._read(read, *arguments)
        for tensor in result if isinstance(result, list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                self._row.add(tensor.device, tensor.nbytes)
        return result


def _load_file(_original: Any, /, filename: Any, device: Any = "cpu", **_options: Any) -> Any:
    return _load_tensors(os.fspath(filename), device)


def _load_bytes(_original: Any, /, data: bytes) -> Any:
    return _load_tensors(io.BytesIO(data), "cpu")


def _load_tensors(f: Any, device: Any) -> Any:
    return _load(None, f, "cpu" if device is None else device, weights_only=True)


def install(edits: Edits) -> None:
    edits.reroute(torch.serialization.load, _load)
    edits.reroute(torch.serialization.save, _save)
    if importlib.util.find_spec("safetensors") is not None:
        loaders = importlib.import_module("safetensors.torch")
        edits.reroute(loaders.load_file, _load_file)
        edits.reroute(loaders.load, _load_bytes)
        _SafeOpen.original = importlib.import_module("safetensors").safe_open
        edits.rebind_everywhere(_SafeOpen.original, _SafeOpen, spare=__name__)


def install_for_torchscript(edits: Edits) -> None:
    edits.reroute(private.script_load.get(), _load_script)
