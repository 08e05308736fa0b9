"""Replaces those of torch's rebuild functions that assume a storage, a dtype or a device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _native
from .._base.errors import CorruptError, LimitError, UnsupportedError
from .._base.strides import Geometry, reach
from .._compat import private
from .._compat.queries import validates_sparse
from .._devices import directml
from .._devices.dtypes import TORCH_DTYPES, is_cast_source
from .._devices.failures import DEVICE_ERRORS, device_text
from .._devices.memory import on_storage
from .._devices.routes import HOST, route_for
from .._transfer.copy_out import host_copy
from .._transfer.placement import Placement
from .._transfer.views import Views

STORAGE_CLASSES = frozenset(dtype.storage_class for dtype in _native.dtypes().values()) - {""}

_FREE_ELEMENTS = 1 << 16

# The methods of Rebuilder, by the function of torch._utils that each replaces.
REPLACED = {
    "_rebuild_tensor": "tensor",
    "_rebuild_tensor_v2": "tensor",
    "_rebuild_tensor_v3": "typed_tensor",
    "_rebuild_qtensor": "quantized",
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_meta_tensor_no_storage": "meta",
    "_rebuild_wrapper_subclass": "wrapper_subclass",
    "_rebuild_device_tensor_from_cpu_tensor": "from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy": "from_numpy",
    "_rebuild_xla_tensor": "from_numpy",
}


def _sparse_tensor(
    layout: torch.layout, data: tuple[Any, ...], device: torch.device, is_checked: bool
) -> torch.Tensor:
    options: dict[str, Any] = {"device": device, "check_invariants": is_checked}
    if layout == torch.sparse_coo:
        coalesced = data[3] if len(data) > 3 else None
        return torch.sparse_coo_tensor(*data[:3], is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*data, layout=layout, **options)


class Rebuilder:
    """With `checked`, indices and offsets that the file supplies are validated."""

    def __init__(self, views: Views, placement: Placement, checked: bool) -> None:
        self.views = views
        self.name = views.blocks.name
        self._placement = placement
        self._checked = checked
        cast = views.blocks.settings.cast
        self._cast: torch.dtype | None = None if cast is None else TORCH_DTYPES[cast]
        self._wrapper_devices = iter(views.blocks.request.wrapper_devices())

    def find(self, module: str, name: str) -> Any:
        """What replaces a global, or None."""
        if name in STORAGE_CLASSES:
            return torch.serialization.StorageType(name)
        if module == "torch._utils" and name in REPLACED:
            method: Callable[..., Any] = getattr(self, REPLACED[name])
            return method
        return None

    def tensor(
        self,
        storage: Any,
        offset: int,
        shape: Any,
        strides: Any,
        requires_grad: bool = False,
        hooks: Any = None,
        metadata: Any = None,
    ) -> torch.Tensor:
        return self.typed_tensor(
            storage, offset, shape, strides, requires_grad, hooks, None, metadata
        )

    def typed_tensor(
        self,
        storage: Any,
        offset: int,
        shape: Any,
        strides: Any,
        requires_grad: bool,
        hooks: Any,
        dtype: torch.dtype | None,
        metadata: Any = None,
    ) -> torch.Tensor:
        reference = self.views.reference_of(storage)
        if reference is not None:
            geometry = Geometry(offset, tuple(shape), tuple(strides))
            tensor = self.views.tensor(reference, dtype, geometry)
        else:  # The pickle made this storage by itself.
            untyped = private.untyped_storage.of(storage)
            flat = torch.empty(0, dtype=dtype or storage.dtype, device=untyped.device)
            view = flat.set_(untyped).as_strided(shape, strides, offset).data
            tensor = self._place(view, str(view.device))
        tensor.requires_grad = requires_grad
        if metadata:
            private.set_tensor_metadata(tensor, metadata)
        private.backward_hooks.set(tensor, hooks)
        return tensor

    def quantized(self, storage: Any, *arguments: Any) -> Any:
        on_cpu = (
            isinstance(storage, torch.TypedStorage)
            and private.untyped_storage.of(storage).device.type == "cpu"
        )
        rebuild = private.rebuild_quantized.get()
        with self._if_device_allows("quantized", storage, on_cpu):
            return rebuild(storage, *arguments)

    def sparse(self, layout: torch.layout, data: tuple[Any, ...]) -> torch.Tensor:
        is_coo = layout == torch.sparse_coo
        values = data[1 if is_coo else 2]
        self._refuse_expanded(*data[: 1 if is_coo else 2])
        moved = values.is_cpu and self.views.blocks.keeps_sparse_on_cpu
        if moved or not route_for(values.device).holds_sparse:
            directml.warn_sparse_stays(self.views.label(values))
            data = tuple(part.cpu() if isinstance(part, torch.Tensor) else part for part in data)
            values = data[1 if is_coo else 2]
        is_checked = (self._checked or validates_sparse()) and not values.is_meta
        if is_checked and not values.is_cpu:
            self._check_on_cpu(layout, data)
        with self._if_device_allows("sparse", values, values.is_cpu):
            return _sparse_tensor(layout, data, values.device, is_checked and values.is_cpu)

    def _check_on_cpu(self, layout: torch.layout, data: tuple[Any, ...]) -> None:
        """A GPU checks indices with an assertion, after which it is of no more use."""
        count = 1 if layout == torch.sparse_coo else 2
        values, settings = data[count], self.views.blocks.settings
        indices = [
            part if part.is_cpu else host_copy(self.views.label(part), part, settings)
            for part in data[:count]
        ]
        with self._if_device_allows("sparse", values, True):
            blank = torch.empty((), dtype=values.dtype, device="cpu").expand(values.shape)
            _sparse_tensor(layout, (*indices, blank, *data[count + 1 :]), blank.device, True)

    def nested(
        self,
        buffer: torch.Tensor,
        sizes: torch.Tensor,
        strides: torch.Tensor,
        offsets: torch.Tensor,
    ) -> torch.Tensor:
        if self._checked and sizes.dim() > 0:
            self._refuse_expanded(sizes, strides, offsets)
            rows = zip(sizes.tolist(), strides.tolist(), offsets.tolist(), strict=True)
            for shape, steps, offset in rows:
                last = offset + reach(shape, steps) - 1
                if min(offset, 0, *shape, *steps) < 0 or (
                    0 not in shape and last >= buffer.numel()
                ):
                    raise CorruptError(
                        f"{self.views.label(buffer)}: it reaches outside its storage"
                    )
        rebuild = private.nested_from_buffer.get()
        with self._if_device_allows("nested", buffer, buffer.is_cpu):
            nested: torch.Tensor = rebuild(buffer, sizes, strides, offsets)
            return nested

    def _refuse_expanded(self, *tensors: torch.Tensor) -> None:
        """A few stored elements can pose as any number, and these are about to be visited."""
        for tensor in tensors if self._checked else ():
            stored = reach(tensor.shape, tensor.stride())
            if tensor.numel() > stored + _FREE_ELEMENTS:
                raise LimitError(
                    f"{self.views.label(tensor)}: {stored} stored elements expand to "
                    f"{tensor.numel()}, over the limit of {_FREE_ELEMENTS} more"
                )

    @contextlib.contextmanager
    def _if_device_allows(self, kind: str, part: object, on_cpu: bool) -> Iterator[None]:
        """The CPU holds every kind of tensor, so a failure there is the file's."""
        try:
            yield
        except (*DEVICE_ERRORS, AttributeError) as error:
            label, reason = self.views.label(part), device_text(error)
            if on_cpu:
                raise CorruptError(f"{label}: this {kind} tensor is malformed: {reason}") from error
            raise UnsupportedError(
                f"{label}: its device cannot hold this {kind} tensor; put it on the CPU with "
                f"device_map=, or leave it out with keys= ({reason})"
            ) from error

    def meta(
        self, dtype: torch.dtype, shape: Any, strides: Any, requires_grad: bool
    ) -> torch.Tensor:
        return torch.empty_strided(
            shape,
            strides,
            dtype=self._after_cast(dtype),
            device="meta",
            requires_grad=requires_grad,
        )

    def wrapper_subclass(self, cls: type, dtype: torch.dtype, *arguments: Any) -> Any:
        shape, strides, offset, layout, saved, requires_grad = arguments
        placement, named = self._placement, next(self._wrapper_devices, "")
        device = (placement.route(named) if named else placement.route_of_tag(str(saved))).device
        return private.rebuild_wrapper_subclass(
            cls, self._after_cast(dtype), shape, strides, offset, layout, device, requires_grad
        )

    def from_cpu_tensor(
        self, data: torch.Tensor, dtype: torch.dtype, _saved: str, requires_grad: bool
    ) -> torch.Tensor:
        """The core has placed `data` as if it had been saved from that device."""
        is_spared = self._after_cast(data.dtype) != data.dtype
        dtype = data.dtype if is_spared else self._after_cast(dtype)
        route_for(data.device).check_dtype(dtype, lambda: self.views.label(data))
        if dtype != data.dtype:
            self._refuse_expanded(data)
        return data.to(dtype).requires_grad_(requires_grad)

    def from_numpy(self, data: Any, dtype: torch.dtype, saved: str, requires_grad: bool) -> Any:
        tensor = torch.from_numpy(data).to(dtype)
        return self._place(tensor, str(saved)).requires_grad_(requires_grad)

    def _after_cast(self, dtype: torch.dtype) -> torch.dtype:
        return self._cast if self._cast is not None and is_cast_source(dtype) else dtype

    def _place(self, tensor: torch.Tensor, tag: str) -> torch.Tensor:
        """Casts and places a tensor whose data was inside the pickle."""
        tensor = tensor.to(self._after_cast(tensor.dtype))
        if self._placement.location_fn is None:
            route = self._placement.route_of_tag(tag)
        else:
            route, storage = self._placement.ask(tensor.untyped_storage(), tag)
            if storage is not None:
                return on_storage(storage, tensor.dtype, HOST.geometry(tensor))
        return tensor.cpu() if route.is_cpu else route.upload(tensor, lambda: self.name)
