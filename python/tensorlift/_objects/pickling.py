"""Pickles an object as torch.save does, and collects its storages instead of copying them."""

import io
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._base.errors import ArgumentError, UnsupportedError
from .._base.strides import Geometry
from .._compat import private
from .._compat.queries import is_dtensor
from .._devices.dtypes import ALLOCATED_DTYPES, core_dtype
from .._devices.routes import HOST, route_for
from .._transfer.in_pieces import InPieces
from .._transfer.lazy import Lazy
from .._transfer.storage_groups import StorageGroup


class _Call:
    """Pickles as the call."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.reduced


class _Id(NamedTuple):
    fields: tuple[Any, ...]


def pickle_without_data(
    obj: Any, pickle_module: Any, protocol: int
) -> tuple[bytes, list[StorageGroup]]:
    """The pickle calls `groups[i]` storage "i"."""
    return pickle_with_pieces(obj, pickle_module, protocol, {})  # type: ignore[return-value]


def pickle_with_pieces(
    obj: Any, pickle_module: Any, protocol: int, in_pieces: Mapping[int, InPieces]
) -> tuple[bytes, list[StorageGroup | InPieces]]:
    """The same, where the tensors of those ids are saved as plain ones on the CPU."""

    # A class is freed only by the collector, so this one must not close over any tensor.
    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            return self.collector.persistent_id(value)

        def reducer_override(self, value: Any) -> Any:
            reduced = self.collector.reduce(value)
            inherited = getattr(super(), "reducer_override", None)  # cloudpickle has one.
            return inherited(value) if inherited and reduced is NotImplemented else reduced

    buffer = io.BytesIO()
    pickler = Pickler(buffer, protocol=protocol)
    collector = pickler.collector = _Collector(in_pieces)
    pickler.dump(obj)
    return buffer.getvalue(), collector.groups


class _Collector:
    def __init__(self, in_pieces: Mapping[int, InPieces]) -> None:
        self.groups: list[StorageGroup | InPieces] = []
        self._in_pieces = in_pieces
        self._known: dict[int, tuple[str, torch.dtype]] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) is _Id:
            return value.fields
        if isinstance(value, torch.TypedStorage):
            return self._storage_id(private.untyped_storage.of(value), value.dtype, typed=True)
        if isinstance(value, torch.UntypedStorage):
            return self._storage_id(value, torch.uint8, typed=False)
        return None

    def _storage_id(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, typed: bool
    ) -> tuple[Any, ...]:
        if storage.device.type == "meta":
            raise UnsupportedError("a storage on the meta device has no data to save")
        identity = private.storage_id.of(storage)
        if identity not in self._known:
            self._known[identity] = str(len(self.groups)), dtype
            raw = ALLOCATED_DTYPES[core_dtype(dtype)]
            self.groups.append(StorageGroup.of_storage(f"storage {len(self.groups)}", storage, raw))
        key, first_dtype = self._known[identity]
        if dtype != first_dtype and storage.nbytes():
            raise ArgumentError(
                f"torch's format cannot hold one storage as {first_dtype} and as {dtype}"
            )
        return _id_fields(dtype if typed else None, key, _tag(storage), storage.nbytes())

    def reduce(self, tensor: Any) -> Any:
        """torch would copy a tensor without storage to RAM, and keep it there until the end."""
        if (pieces := self._in_pieces.get(id(tensor))) is not None:
            return self._rebuild(pieces, tensor.dtype, HOST.geometry(pieces.twin), False)
        if self._in_pieces and is_dtensor(tensor):
            raise UnsupportedError(
                "an object makes a new DTensor each time that it is pickled; save its state instead"
            )
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, torch.nn.Parameter):
            return NotImplemented  # A Parameter pickles its data as a tensor, which comes here.
        if isinstance(tensor, Lazy):
            return NotImplemented  # It pickles a copy that lies in a temporary file.
        if tensor.layout != torch.strided or route_for(tensor.device).has_storage:
            return NotImplemented
        group = StorageGroup.of_tensor(f"storage {len(self.groups)}", tensor)
        # torch.load crashes on a storage tagged with such a device. From 2.6 on, it has a call that
        # names the device instead; before that, the tensor is saved as the CPU's.
        to_device = private.rebuild_on_device.find()
        is_trained = tensor.requires_grad and not to_device
        call = self._rebuild(group, tensor.dtype, group.route.geometry(tensor), is_trained)
        if to_device:
            call = to_device, (_Call(*call), tensor.dtype, str(tensor.device), tensor.requires_grad)
        state = private.object_state(tensor)
        if type(tensor) is torch.Tensor and not state:
            return call
        return private.rebuild_from_type_v2.get(), (call[0], type(tensor), call[1], state)

    def _rebuild(
        self, data: StorageGroup | InPieces, dtype: torch.dtype, geometry: Geometry, trained: bool
    ) -> tuple[Any, tuple[Any, ...]]:
        """The call that makes a CPU tensor, whose storage is that data."""
        typed = bool(core_dtype(dtype).storage_class)
        key = str(len(self.groups))
        self.groups.append(data)
        storage = _Id(_id_fields(dtype if typed else None, key, "cpu", data.size_bytes))
        arguments: tuple[Any, ...] = (storage, *geometry, trained, OrderedDict())
        if typed:
            return private.rebuild_tensor_v2.get(), arguments
        return private.rebuild_tensor_v3.get(), (*arguments, dtype)


def _tag(storage: torch.UntypedStorage) -> str:
    """A program can register taggers of its own."""
    try:
        return str(torch.serialization.location_tag(storage))
    except RuntimeError:  # No tagger knows this device.
        return str(storage.device)


def _id_fields(dtype: torch.dtype | None, key: str, tag: str, size_bytes: int) -> tuple[Any, ...]:
    if dtype is None:
        return "storage", torch.UntypedStorage, key, tag, size_bytes
    core = core_dtype(dtype)
    return "storage", getattr(torch, core.storage_class), key, tag, size_bytes // core.size_bytes
