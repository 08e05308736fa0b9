"""torch.load and torch.jit.load, with their own signatures and defaults."""

import dataclasses
import io
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._base.errors import CorruptError, Error, releasing_on_error
from .._checkpoint.load import load_opened, wants_mmap
from .._compat import private
from .._compat.queries import is_faking, is_safe_by_default, maps_shared
from .._devices.route import Route
from .._devices.routes import HOST
from .._io.sources import OpenedCheckpoint, name_of
from .._objects.unpickling import Unpickling
from .._transfer.loading import Loaded
from .._transfer.placement import Placement
from . import load_errors, load_settings, state, streamed_loads
from .edits import Edits
from .errors import also
from .file_backed_route import FileBackedRoute


def cpu_route(f: Any, checkpoint: _native.Checkpoint, is_lazy: bool = False) -> Route:
    # Bytes in memory are mostly tensors that pickle sends between processes.
    return HOST if isinstance(f, io.BytesIO) else FileBackedRoute(checkpoint, is_lazy)


def load_reported(
    f: Any, opened: OpenedCheckpoint, map_location: Any, unpickling: Unpickling, is_mmap: bool
) -> Any:
    def run() -> Loaded:
        route = cpu_route(f, opened.checkpoint, is_mmap)
        is_script = opened.checkpoint.format == "torchscript"  # Its tensors go to C++.
        divert = None if state.options.budget is None or is_script else streamed_loads.divert
        placement = Placement(opened.checkpoint, map_location, cpu_route=route, divert=divert)
        settings = state.options.settings
        if maps_shared():  # The program edits its files in place, and so outdates their checksums.
            settings = dataclasses.replace(settings, verify=False)
        return load_opened(opened, placement, settings, unpickling)

    return _reported(f, run)


def _reported(f: Any, load: Callable[[], Loaded]) -> Any:
    with state.report.timing("load", name_of(f)) as row:
        try:
            value, blocks = load()
        except CorruptError as error:
            if "failed its checksum" not in str(error):
                raise
            note = ". If its data was changed on purpose, use --no-verify or patch(verify=False)"
            raise also(error, note=note) from None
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
    def by_torch() -> Any:
        options = {"weights_only": weights_only, "mmap": mmap, **pickle_load_args}
        return original(f, map_location, pickle_module, **options)

    if load_settings.wants_no_data():
        return by_torch()
    # Before torch 2.6 the default was False, and applications written then rely on it.
    is_unsafe_default = weights_only is None and not is_safe_by_default()
    unpickling = Unpickling(
        pickle_module, False if is_unsafe_default else weights_only, pickle_load_args
    )
    is_mmap, start = wants_mmap(mmap), load_errors.position_of(f)

    def run() -> Any:
        try:
            with state.report.timing("load", name_of(f)):
                opened = OpenedCheckpoint(f, state.options.settings.verify)
        except (Error, TypeError, OSError) as error:
            raise load_errors.on_opening(
                error, f, start, unpickling.asks_for_safe_mode
            ) from error.__cause__
        if load_settings.needs_torch(f, opened.checkpoint, map_location, is_mmap):
            if start is not None:
                f.seek(start)
            return by_torch()
        try:
            return load_reported(f, opened, map_location, unpickling, is_mmap)
        except Error as error:
            raise load_errors.on_reading(error) from error.__cause__

    with releasing_on_error():
        return run()


def _load_script(
    original: Any,
    /,
    f: Any,
    map_location: Any = None,
    _extra_files: dict[str, Any] | None = None,
    _restore_shapes: bool = False,
) -> Any:
    # The shapes come from tracing inputs that only torch's own loader reads.
    if _restore_shapes or is_faking():
        return original(f, map_location, _extra_files, _restore_shapes)

    from .._script.load import check_is_archive, load_module

    def run() -> Loaded:
        settings = state.options.settings
        checkpoint = OpenedCheckpoint(f, settings.verify).checkpoint
        check_is_archive(checkpoint)
        placement = Placement(checkpoint, map_location, cpu_route=cpu_route(f, checkpoint))
        return load_module(checkpoint, placement, settings, None, _extra_files)

    with releasing_on_error():
        try:
            return _reported(f, run)
        except (Error, OSError, TypeError) as error:
            raise also(error, _script_error_kind(f, map_location)) from error.__cause__


def _script_error_kind(f: Any, map_location: Any) -> type[Exception]:
    is_path = isinstance(f, str | os.PathLike)
    if is_path and (os.path.isdir(f) or not os.path.exists(f)):
        return ValueError
    if not (map_location is None or isinstance(map_location, str | torch.device)):
        return ValueError
    return RuntimeError if is_path or hasattr(f, "read") else AttributeError


def install(edits: Edits) -> None:
    edits.reroute(torch.serialization.load, _load)


def install_for_torchscript(edits: Edits) -> None:
    edits.reroute(private.script_load.get(), _load_script)
