"""Groups tensors by the memory that they view, so that it moves once and they still share it."""

import dataclasses
from collections.abc import Iterable

import torch

from .._base.errors import tensor_label
from .._compat import private
from .._devices.memory import on_storage, on_whole_storage
from .._devices.route import Route
from .._devices.routes import route_for
from .tensors import Replacements


@dataclasses.dataclass
class StorageGroup:
    """A storage and the tensors on it; or, on a device without storage, one tensor."""

    label: str
    route: Route
    base: torch.Tensor  # All of that memory.
    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)

    @classmethod
    def of_storage(
        cls, label: str, storage: torch.UntypedStorage, dtype: torch.dtype
    ) -> "StorageGroup":
        base = on_whole_storage(
            storage, torch.uint8 if storage.nbytes() % dtype.itemsize else dtype
        )
        return cls(label, route_for(storage.device), base)

    @classmethod
    def of_tensor(cls, label: str, tensor: torch.Tensor) -> "StorageGroup":
        route = route_for(tensor.device)
        return cls(label, route, route.span(tensor.detach()))

    @property
    def size_bytes(self) -> int:
        return self.base.nbytes

    def views_of(self, copy: torch.Tensor) -> Replacements:
        """Each tensor, and its counterpart in a copy of the base."""
        storage = copy.untyped_storage()
        return [(t, on_storage(storage, t.dtype, self.route.geometry(t))) for t in self.tensors]


def group_by_storage(named: Iterable[tuple[str, torch.Tensor]]) -> list[StorageGroup]:
    """The tensors are plain, and each is given once."""
    groups: dict[int, StorageGroup] = {}
    for name, tensor in named:
        storage = tensor.untyped_storage() if route_for(tensor.device).has_storage else None
        key = id(tensor) if storage is None else private.storage_id.of(storage)
        if key not in groups:
            groups[key] = (
                StorageGroup.of_tensor(tensor_label(name), tensor)
                if storage is None
                else StorageGroup.of_storage(tensor_label(name), storage, tensor.dtype)
            )
        groups[key].tensors.append(tensor)
    return list(groups.values())
