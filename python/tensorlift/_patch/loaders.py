"""torch's and safetensors' functions for files, with their own signatures and defaults."""

import dataclasses
import importlib
import importlib.util
import inspect
import io
import os
import pickle
from typing import Any

import torch
from torch.jit import _serialization as script_serialization

from .. import _native, jit
from .._errors import releasing_on_error
from .._load import Unpickling, load_opened, wants_mmap
from .._placement import Placement
from .._safe_open import safe_open
from .._save import save
from .._settings import Settings
from .._sources import Opened, name_of
from . import state
from .backed import Backing
from .edits import Edits


def _settings(f: Any, checkpoint: _native.Checkpoint, is_lazy: bool = False) -> Settings:
    # Bytes in memory are mostly tensors that pickle sends between processes.
    backing = None if isinstance(f, io.BytesIO) else Backing(checkpoint, is_lazy)
    witness = state.report.row("load", name_of(f)).add
    return dataclasses.replace(state.choice.settings, backing=backing, witness=witness)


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
    if weights_only is None and torch.__version__ < "2.6":
        weights_only = False
    unpickling = Unpickling(pickle_module, weights_only, pickle_load_args)

    def run() -> Any:
        opened = Opened(f, True)
        settings = _settings(f, opened.checkpoint, wants_mmap(mmap))
        return load_opened(opened, Placement(opened.checkpoint, map_location), settings, unpickling)

    with releasing_on_error(), state.report.timing("load", name_of(f)):
        return run()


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

    def run() -> Any:
        checkpoint = Opened(f, True).checkpoint
        jit.check_is_archive(checkpoint)
        placement, settings = Placement(checkpoint, map_location), _settings(f, checkpoint)
        return jit.load_module(checkpoint, placement, settings, None, _extra_files)

    with releasing_on_error(), state.report.timing("load", name_of(f)):
        return run()


def _save(original: Any, /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    skips_data = getattr(
        getattr(torch.serialization, "_serialization_tls", None), "skip_data", False
    )
    if skips_data or not given.get("_use_new_zipfile_serialization", True):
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
            host_budget=state.choice.settings.host_budget,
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
        super().__init__(filename, framework, device, **options)

    def _adjust(self, checkpoint: _native.Checkpoint, settings: Settings) -> Settings:
        return dataclasses.replace(_settings(self._file, checkpoint), unshared=True)

    def _read(self, read: Any, *arguments: Any) -> Any:
        with self._row.timing():
            return super()._read(read, *arguments)


def _load_file(_original: Any, /, filename: Any, device: Any = "cpu", **_options: Any) -> Any:
    return _load_tensors(os.fspath(filename), device)


def _load_bytes(_original: Any, /, data: bytes) -> Any:
    return _load_tensors(io.BytesIO(data), "cpu")


def _load_tensors(f: Any, device: Any) -> Any:
    return _load(None, f, "cpu" if device is None else device, weights_only=True)


def install(edits: Edits) -> None:
    edits.reroute(torch.serialization.load, _load)
    edits.reroute(torch.serialization.save, _save)
    edits.reroute(script_serialization.load, _load_script)
    if importlib.util.find_spec("safetensors") is not None:
        loaders = importlib.import_module("safetensors.torch")
        edits.reroute(loaders.load_file, _load_file)
        edits.reroute(loaders.load, _load_bytes)
        _SafeOpen.original = importlib.import_module("safetensors").safe_open
        edits.rebind_everywhere(_SafeOpen.original, _SafeOpen, spare=__name__)
