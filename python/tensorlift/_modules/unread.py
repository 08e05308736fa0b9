"""CPU tensors that stand for a file's, and get their values only if something looks at them."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _native
from .._base.errors import UnsupportedError, tensor_label
from .._base.progress import ProgressMeter
from .._base.scratch import lay_end_to_end
from .._base.settings import Settings
from .._checkpoint.fill import fill_tensors
from .._compat import private
from .._devices.dtypes import TORCH_DTYPES
from .._devices.memory import on_buffer, on_whole_storage
from .._transfer.tensors import is_wrapper
from .saved_state import saved_bytes
from .swap import plain_mode

_SMALL_BYTES = 64 << 10


class UnreadTensors:
    """They are ordinary tensors of zeros, known by their storages, so a view of one counts too.

    All but the smallest lie in one temporary file, in which they take no room until they are read.
    """

    def __init__(
        self, checkpoint: _native.Checkpoint, entries: list[_native.TensorInfo], settings: Settings
    ) -> None:
        self._checkpoint, self._settings = checkpoint, settings
        self._unread: dict[int, tuple[StorageWeakRef, _native.TensorInfo, int | None]] = {}
        self._scratch: _native.Scratch | None = None
        self._entries = entries

    def make(self) -> dict[str, torch.Tensor]:
        """By their names in the file. Only the caller holds them."""
        in_ram: list[_native.TensorInfo] = []
        in_file: list[_native.TensorInfo] = []
        room_bytes = self._settings.host_budget // 4
        for entry in self._entries:
            size_bytes = saved_bytes(entry)
            is_small = size_bytes <= min(_SMALL_BYTES, room_bytes)
            room_bytes -= size_bytes * is_small
            (in_ram if is_small else in_file).append(entry)
        made = {}
        for entry in in_ram:
            zeros = torch.zeros(entry.shape or (), dtype=self._dtype(entry), device="cpu")
            made[entry.name] = self._note(zeros, entry, None)
        if in_file:
            *offsets, total = lay_end_to_end(map(saved_bytes, in_file))
            self._scratch = _native.allocate_scratch(total)
            memory = self._scratch.memory()
            for entry, offset in zip(in_file, offsets, strict=True):
                flat = on_buffer(memory, offset, self._dtype(entry), saved_bytes(entry))
                made[entry.name] = self._note(flat.view(entry.shape or ()).data, entry, offset)
        return made

    def entry_of(self, tensor: torch.Tensor) -> _native.TensorInfo | None:
        """The file's tensor, if this one is all of it and is still unread."""
        found = self._unread.get(_key(tensor))
        if found is None or not tensor.is_contiguous() or tensor.shape != found[1].shape:
            return None
        return found[1] if tensor.dtype == self._dtype(found[1]) else None

    def read(self, tensors: list[torch.Tensor]) -> None:
        """Gives their values to those that lack them."""
        self._read({key for key in map(_key, tensors) if key in self._unread})

    def read_survivors(self) -> None:
        """For the end of the load: any that is still alive has been kept by the module."""
        self._read({key for key, (weak, *_) in self._unread.items() if not weak.expired()})
        if self._scratch is not None:
            self._scratch.detach()

    def _read(self, keys: set[int]) -> None:
        named = []
        for key in keys:
            weak, entry, offset = self._unread[key]
            if (storage := private.storage_from_weak(weak.cdata)) is not None:
                if offset is not None and self._scratch is not None:
                    self._scratch.reserve(offset, saved_bytes(entry))
                flat = on_whole_storage(storage, self._dtype(entry))
                named.append((entry.name, flat.view(entry.shape or ())))
        if named:
            with plain_mode():
                fill_tensors(self._checkpoint, named, self._settings, ProgressMeter())
        for key in keys:
            del self._unread[key]

    def _note(
        self, tensor: torch.Tensor, entry: _native.TensorInfo, offset: int | None
    ) -> torch.Tensor:
        # The weak reference also keeps the storage's address from being used again.
        self._unread[_key(tensor)] = StorageWeakRef(tensor.untyped_storage()), entry, offset
        return tensor

    def _dtype(self, entry: _native.TensorInfo) -> torch.dtype:
        assert entry.dtype is not None
        dtype: torch.dtype | None = TORCH_DTYPES[entry.dtype]
        if dtype is None:
            label = f"{self._checkpoint.name}: {tensor_label(entry.name)}"
            raise UnsupportedError(f"{label}: torch {torch.__version__} has no {entry.dtype.name}")
        return dtype


def _key(tensor: torch.Tensor) -> int:
    if type(tensor).__torch_function__ is not torch.Tensor.__torch_function__ and (
        torch.nn.parameter.is_lazy(tensor) or is_wrapper(tensor)
    ):
        return 0
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return 0
    key: int = private.storage_id.of(tensor.untyped_storage())
    return key
