"""`Tensor.to`, `copy_` and `.data =`, for file-backed tensors and for DirectML."""

import contextlib
import functools
from typing import Any

import torch

from .. import _native
from .._base.errors import DeviceUnavailableError, releasing_on_error
from .._base.progress import ProgressMeter
from .._checkpoint.fill import fill_tensors
from .._compat import private
from .._compat.lookup import require
from .._devices import directml, names
from .._devices.dtypes import core_dtype
from .._devices.memory import flat_view
from .._devices.routes import route_for
from .._transfer.assignments import guarding_assignments
from .._transfer.lazy import Lazy
from .._transfer.tensors import copy_in_pieces
from . import file_backed, scratch_tensors, state
from .edits import Edits
from .streamed_moves import stand_in_for

CASTS = {
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}

# Below this, torch's own copy is over before the engine has started.
_ENGINE_BYTES = 8 << 20


def _is_recorded(*tensors: torch.Tensor) -> bool:
    """Whether autograd, the tracer or a dispatch mode must see the operation itself."""
    needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return bool(needs_graph or torch.jit.is_tracing() or private.dispatch_mode_count())


def _suits_engine(source: torch.Tensor) -> bool:
    return (
        file_backed.is_backed(source) and source.nbytes >= _ENGINE_BYTES and source.is_contiguous()
    )


def _unmapped(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    """What torch's own copy is to read. On ROCm, one from a file mapping crawls."""
    if device.type == "cpu" or not file_backed.is_mapped(source):
        return source
    try:
        is_slow = route_for(names.device(device)).is_slow_with_mappings
    except DeviceUnavailableError:  # torch is about to say so, in its own words.
        return source
    return source.clone() if is_slow else source


def _stream(to: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    spec = _native.ArraySpec("tensor", core_dtype(source.dtype), source.shape)
    array = _native.HostArray(spec, source.data_ptr(), None)
    with releasing_on_error(), torch.no_grad(), state.report.timing("move", "tensors") as row:
        checkpoint = _native.open_arrays([array], None, "a file-backed tensor")
        settings = state.options.settings
        fill_tensors(checkpoint, [("tensor", to)], settings, ProgressMeter(), warns=False)
        row.add(to.device, to.nbytes)
    return to


def _cast_to_host(to: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """torch would cast through a whole copy in RAM."""
    route = route_for(source.device)
    if not (route.copies_pieces and to.is_contiguous() and source.is_contiguous()):
        if route.is_slow_with_mappings:
            copy_in_pieces(to.detach(), source.detach(), state.options.settings.host_budget)
            return to
        return to.copy_(scratch_tensors.zeros_like(source, source.dtype).copy_(source))
    step = state.options.settings.host_budget // 4 // source.element_size()
    for start in range(0, to.numel(), step):
        count = min(step, to.numel() - start)
        flat_view(to.detach(), start, count).copy_(flat_view(source.detach(), start, count).cpu())
    return to


def _copy(original: Any, to: Any, /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args and not torch.compiler.is_compiling() else None
    if not isinstance(source, torch.Tensor):
        return original(to, *args, **kwargs)
    if directml.is_other_adapter(source.device, to.device):
        return original(to, source.cpu(), *args[1:], **kwargs)
    if (
        not (file_backed.is_backed(source) or file_backed.is_backed(to))
        or not (file_backed.is_ordinary(to) and file_backed.is_ordinary(source))
        or to.shape != source.shape
        or to.is_meta
        or source.is_meta
        or (to.is_inference() and not torch.is_inference_mode_enabled())
        or _is_recorded(to, source)
    ):
        return original(to, _unmapped(source, to.device), *args[1:], **kwargs)
    if (
        to.is_cpu
        and not source.is_cpu
        and (to.dtype != source.dtype or route_for(source.device).is_slow_with_mappings)
    ):
        return _cast_to_host(to, source)
    if not to.is_cpu and _suits_engine(source) and to.is_contiguous():
        torch.autograd.graph.increment_version(to)
        return _stream(to, source)
    return original(to, _unmapped(source, to.device), *args[1:], **kwargs)


def _is_of_interest(tensor: Any) -> bool:
    if torch.compiler.is_compiling() or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return directml.is_imported() or file_backed.is_mapped(tensor)


def _to(original: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_streamed = isinstance(tensor, Lazy) and directml.is_directml(tensor.device)
    if not (_is_of_interest(tensor) or (is_streamed and not torch.compiler.is_compiling())):
        return original(tensor, *args, **kwargs)
    try:
        parsed = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, non_blocking, memory_format = private.parse_to(*args, **parsed)
    except (TypeError, RuntimeError):  # torch says what is wrong, or takes a positional `copy`.
        return original(tensor, *args, **kwargs)
    dtype, device = dtype or tensor.dtype, device or tensor.device
    device = names.device(device) if directml.is_directml(device) else device
    if directml.is_other_adapter(tensor.device, device):
        return _to(original, tensor.cpu(), *args, **kwargs)
    if non_blocking and device.type == "cpu" and directml.is_directml(tensor.device):
        # torch would ask for pinned memory, which DirectML lacks.
        return original(tensor, device, dtype, memory_format=memory_format or torch.preserve_format)
    if is_streamed:
        return original(tensor, *args, **kwargs)
    if directml.is_directml(device):
        route_for(device).check_dtype(dtype, lambda: "Tensor.to")
        if tensor.layout != torch.strided:
            directml.warn_sparse_stays("Tensor.to")
            return original(tensor, dtype)
        if tensor.device != device and not tensor.is_cpu:  # It copies only from the CPU.
            return _to(original, tensor.cpu(), *args, **kwargs)
        if not route_for(device).holds(tensor.dtype) and not _suits_engine(tensor):
            tensor = original(tensor, dtype)
    if memory_format in (None, torch.preserve_format) and not _is_recorded(tensor):
        if device.type == "cpu" and _casts_into_file(tensor, dtype):
            return cast_into_file(tensor, dtype)
        if (
            file_backed.is_backed(tensor)
            and (lazy := stand_in_for(tensor, device, dtype)) is not None
        ):
            return lazy
        if device.type not in ("cpu", "meta") and _suits_engine(tensor):
            return _stream(torch.empty(tensor.shape, dtype=dtype, device=device), tensor)
    return original(_unmapped(tensor, device), *args, **kwargs)


def _casts_into_file(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Not a parameter, which a model may cast in every forward pass."""
    is_plain_cast = dtype != tensor.dtype and type(tensor) is torch.Tensor
    return is_plain_cast and state.options.spares_ram and file_backed.is_backed(tensor)


def cast_into_file(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return scratch_tensors.zeros_like(tensor, dtype).copy_(tensor.detach())


def _cast(dtype: torch.dtype, original: Any, tensor: Any, /, **kwargs: Any) -> Any:
    return tensor.to(dtype, **kwargs) if _is_of_interest(tensor) else original(tensor, **kwargs)


_guard = contextlib.ExitStack()


def follow_options() -> None:
    """Offloading hooks move a tensor with `tensor.data = tensor.data.to(device)`."""
    _guard.close()
    device = state.options.device
    if device is not None and device.type not in ("cpu", "cuda", "meta"):
        _guard.enter_context(guarding_assignments(device.type))


def install(edits: Edits) -> None:
    require(private.parse_to, private.dispatch_mode_count, *file_backed.NEEDS)
    edits.wrap(torch.Tensor, "copy_", _copy)
    edits.wrap(torch.Tensor, "to", _to)
    for name, dtype in CASTS.items():
        edits.wrap(torch.Tensor, name, functools.partial(_cast, dtype))
