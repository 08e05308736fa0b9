"""safetensors' `safe_open`, `load_file` and `load`, with their own signatures and errors."""

import functools
import importlib
import importlib.util
import io
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._base.errors import DeviceError, Error, OutOfMemoryError, first_line, releasing_on_error
from .._base.settings import Settings
from .._checkpoint.load import wants_mmap
from .._checkpoint.safe_open import Slice, safe_open
from .._checkpoint.torch_reader import TorchReader
from .._compat.queries import is_faking
from .._devices import names
from .._io.sources import OpenedCheckpoint, name_of
from .._objects.unpickling import Unpickling
from . import state
from .edits import Edits
from .errors import also
from .loaders import cpu_route, load_reported
from .streamed_loads import StreamedReader

_FOR_TORCH, _FOR_NUMPY = ("pt", "torch", "pytorch"), ("np", "numpy")
_OWN_OPTIONS = {"dtype", "host_budget", "verify", "storage_options"}


def is_served(options: dict[str, Any]) -> bool:
    """Any other option is safetensors' to honour, or to refuse."""
    is_known = options.keys() <= {"backend", *_OWN_OPTIONS}
    return is_known and options.get("backend") in (None, "mmap", "pread") and not is_faking()


def _as_library_error(error: Exception) -> Exception:
    if isinstance(error, DeviceError | OutOfMemoryError):  # There, it lets torch's errors through.
        return error
    return also(error, importlib.import_module("safetensors").SafetensorError)


def _as_on_opening(error: Exception, open_really: Callable[[], object]) -> Exception:
    """safetensors runs nothing from a file, so it can be asked what it would have raised."""
    try:
        open_really()
    except Exception as theirs:
        # Applications tell its errors apart by their words, since it has only one class.
        words = f" (safetensors: {first_line(theirs)})" if isinstance(error, Error) else ""
        return also(error, type(theirs), note=words)
    return error


def _is_public(name: str) -> bool:
    return not name.startswith("_")


class _Slice(Slice):
    """Like safetensors' own, it can be read after its file has been closed."""

    def __init__(self, own: Slice, read: Callable[[Any], Any], really: Callable[[], Any]) -> None:
        vars(self).update(vars(own))
        self._read_part, self._slice_really = read, really

    def __getitem__(self, index: Any) -> Any:
        return self._read_part(index)

    def __getattr__(self, name: str) -> Any:
        if _is_public(name):
            return getattr(self._slice_really(), name)
        return super().__getattribute__(name)


class _StandsIn(type):
    """Lets a class answer for its `original`, which applications ask what this release can do."""

    original: Any = None

    def __getattr__(cls, name: str) -> Any:
        if _is_public(name):
            return getattr(cls.original, name)
        return super().__getattribute__(name)

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, cls.original)


class SafeOpen(safe_open, metaclass=_StandsIn):
    """Takes the place of safetensors' class, which still serves all that this one lacks."""

    def __new__(cls, filename: Any, framework: str, *args: Any, **options: Any) -> Any:
        rest = {name: value for name, value in options.items() if name != "device"}
        if framework in (*_FOR_TORCH, *_FOR_NUMPY) and len(args) < 2 and is_served(rest):
            return super().__new__(cls)
        return cls.original(filename, framework, *args, **options)

    def __init__(self, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> None:
        self._row = state.report.row("load", name_of(filename))
        self._file = filename
        self._is_for_numpy = framework in _FOR_NUMPY
        self._real: Any = None
        self._open_really = functools.partial(type(self).original, filename, framework, device)
        options.setdefault("host_budget", state.options.settings.host_budget)
        options.setdefault("verify", state.options.settings.verify)
        try:
            super().__init__(filename, framework, device, **options)
        except (Error, OSError, TypeError) as error:
            raise _as_on_opening(error, _probe(filename, self._open_really)) from error.__cause__

    def __getattr__(self, name: str) -> Any:
        if _is_public(name) and hasattr(type(self).original, name):
            return getattr(self._real_file(), name)
        return super().__getattribute__(name)

    def close(self) -> None:
        super().close()
        real, self._real = self._real, None
        if real is not None:
            real.__exit__(None, None, None)

    def get_slice(self, name: str) -> Slice:
        try:
            own = super().get_slice(name)
        except Error as error:
            raise _as_library_error(error) from error.__cause__
        read = functools.partial(self._read, self._open_reader().read_part, name)
        return _Slice(own, read, lambda: self._real_file().get_slice(name))

    def _real_file(self) -> Any:
        self._open_reader()
        if self._real is None:
            self._real = self._open_really()
        return self._real

    @staticmethod
    def _as_error(error: Exception) -> Exception:
        return _as_library_error(error)

    def _torch_reader(
        self, checkpoint: _native.Checkpoint, device: Any, settings: Settings
    ) -> TorchReader:
        on_cpu, budget = cpu_route(self._file, checkpoint), state.options.budget
        pool = budget and budget.pool_of(names.device(device))
        if pool:
            return StreamedReader(checkpoint, pool.supply.route, settings, on_cpu)
        return TorchReader(checkpoint, device, settings, on_cpu)

    def _read(self, read: Any, *arguments: Any) -> Any:
        try:
            if not state.report.is_started:
                return super()._read(read, *arguments)
            with self._row.timing():
                result = super()._read(read, *arguments)
        except (Error, IndexError, TypeError, ValueError) as error:
            # safetensors checks the index of an array itself, and leaves a tensor's to torch.
            if isinstance(error, Error) or self._is_for_numpy:
                raise _as_library_error(error) from error.__cause__
            raise
        for tensor in result if isinstance(result, list) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                self._row.add(tensor.device, tensor.nbytes)
        return result


def _probe(filename: Any, open_really: Callable[[], object]) -> Callable[[], object]:
    """A pipe has been read already, and to open it again would wait for another writer."""
    is_path = isinstance(filename, str | bytes | os.PathLike)
    return object if is_path and _native.is_pipe(os.fsdecode(filename)) else open_really


def _load_file(original: Any, /, filename: Any, device: Any = "cpu", **options: Any) -> Any:
    if not is_served(options):
        return original(filename, device, **options)
    path = os.fspath(filename)
    open_really = functools.partial(SafeOpen.original, path, "pt", device)
    return _load_tensors(path, device, _probe(path, open_really))


def _load_bytes(original: Any, /, data: bytes) -> Any:
    if is_faking():
        return original(data)
    deserialize = importlib.import_module("safetensors").deserialize
    return _load_tensors(io.BytesIO(data), "cpu", lambda: deserialize(data))


def _load_tensors(f: Any, device: Any, open_really: Callable[[], object]) -> Any:
    def run() -> Any:
        with state.report.timing("load", name_of(f)):
            opened = OpenedCheckpoint(f, state.options.settings.verify)
        place = "cpu" if device is None else device
        return load_reported(f, opened, place, Unpickling(None, True, {}), wants_mmap(None))

    with releasing_on_error():
        try:
            return run()
        except (DeviceError, OutOfMemoryError):
            raise
        except (Error, OSError, TypeError) as error:
            raise _as_on_opening(error, open_really) from error.__cause__


def install(edits: Edits) -> None:
    if importlib.util.find_spec("safetensors") is not None:
        loaders = importlib.import_module("safetensors.torch")
        edits.reroute(loaders.load_file, _load_file)
        edits.reroute(loaders.load, _load_bytes)
        SafeOpen.original = importlib.import_module("safetensors").safe_open
        edits.rebind_everywhere(SafeOpen.original, SafeOpen, spare=[__name__])
