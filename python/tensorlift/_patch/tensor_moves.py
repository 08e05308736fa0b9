"""`Tensor.to` and `copy_`, for file-backed tensors and for DirectML."""

import functools
from typing import Any

import torch

from .. import _devices, _directml, _filling, _native
from .._blocks import dtype_id
from .._errors import DeviceUnavailableError, releasing_on_error, warn
from .._progress import Meter
from .._rebuild import SPARSE_STAYS
from .._targets import Route, copies_by_stream, run_of, target_for, write_piece
from .._views import check_dtype
from . import backed, state
from .edits import Edits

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
    return bool(
        needs_graph or torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack()
    )


def _suits_engine(source: torch.Tensor) -> bool:
    return (
        backed.is_backed(source)
        and backed.size_bytes(source) >= _ENGINE_BYTES
        and source.is_contiguous()
    )


def _unmapped(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    """What torch's own copy is to read. On ROCm, one from a file mapping crawls."""
    if device.type == "cpu" or not backed.is_mapped(source):
        return source
    try:
        is_slow = copies_by_stream(_devices.device(device))
    except DeviceUnavailableError:  # torch is about to say so, in its own words.
        return source
    return source.clone() if is_slow else source


def _stream(to: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    array = ("tensor", dtype_id(source.dtype), tuple(source.shape), False, source.data_ptr())
    with releasing_on_error(), torch.no_grad(), state.report.timing("move", "tensors") as row:
        checkpoint = _native.open_arrays([array], None, "a file-backed tensor")
        _filling.fill(checkpoint, [("tensor", to)], state.choice.settings, Meter())
        row.add(to.device, backed.size_bytes(to))
    return to


def _cast_to_host(to: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """torch would cast through a whole copy in RAM."""
    has_views = target_for(source.device).route is not Route.WHOLE
    if not (has_views and to.is_contiguous() and source.is_contiguous()):
        if copies_by_stream(source.device):
            _filling.copy_in_pieces(to.detach(), source.detach(), state.choice.settings.host_budget)
            return to
        return to.copy_(backed.like(source, source.dtype).copy_(source))
    step = state.choice.settings.host_budget // 4 // source.element_size()
    for start in range(0, to.numel(), step):
        count = min(step, to.numel() - start)
        write_piece(to.detach(), start, run_of(source.detach(), start, count).cpu())
    return to


def _copy(original: Any, to: Any, /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args and not torch.compiler.is_compiling() else None
    if not isinstance(source, torch.Tensor):
        return original(to, *args, **kwargs)
    if (
        not (backed.is_backed(source) or backed.is_backed(to))
        or not (backed.is_ordinary(to) and backed.is_ordinary(source))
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
        and (to.dtype != source.dtype or copies_by_stream(source.device))
    ):
        return _cast_to_host(to, source)
    if not to.is_cpu and _suits_engine(source) and to.is_contiguous():
        torch.autograd.graph.increment_version(to)
        return _stream(to, source)
    # Only for a model on its way to a device: on the CPU, its weights must not wait for the disk.
    is_passing = state.choice.spares_ram and source.is_cpu and backed.is_backed(to)
    if is_passing and to is not source and backed.is_sole_owner(to):
        with torch.inference_mode(to.is_inference()), torch.no_grad():
            backed.overwrite(to, source)
        return to
    return original(to, _unmapped(source, to.device), *args[1:], **kwargs)


def _is_of_interest(tensor: Any) -> bool:
    if torch.compiler.is_compiling() or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return _directml.is_imported() or backed.is_mapped(tensor)


def _to(original: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_of_interest(tensor):
        return original(tensor, *args, **kwargs)
    try:
        parsed = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **parsed)
    except (TypeError, RuntimeError):  # torch says what is wrong, or takes a positional `copy`.
        return original(tensor, *args, **kwargs)
    dtype, device = dtype or tensor.dtype, device or tensor.device
    if _directml.is_directml(device):
        device = _devices.device(device)
        check_dtype(dtype, target_for(device), lambda: "Tensor.to")
        if tensor.layout != torch.strided:
            warn(f"Tensor.to: {SPARSE_STAYS}")
            return original(tensor, dtype)
        if tensor.device != device and not tensor.is_cpu:  # Between adapters, a copy gives zeros.
            return _to(original, tensor.cpu(), *args, **kwargs)
        if not target_for(device).holds(tensor.dtype) and not _suits_engine(tensor):
            tensor = original(tensor, dtype)
    if memory_format in (None, torch.preserve_format) and not _is_recorded(tensor):
        if device.type == "cpu" and _casts_into_file(tensor, dtype):
            return cast_into_file(tensor, dtype)
        if device.type not in ("cpu", "meta") and _suits_engine(tensor):
            return _stream(torch.empty(tensor.shape, dtype=dtype, device=device), tensor)
    return original(_unmapped(tensor, device), *args, **kwargs)


def _casts_into_file(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Not a parameter, which a model may cast in every forward pass."""
    is_plain_cast = dtype != tensor.dtype and type(tensor) is torch.Tensor
    return is_plain_cast and state.choice.spares_ram and backed.is_backed(tensor)


def cast_into_file(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return backed.like(tensor, dtype).copy_(tensor.detach())


def _cast(dtype: torch.dtype, original: Any, tensor: Any, /, **kwargs: Any) -> Any:
    return tensor.to(dtype, **kwargs) if _is_of_interest(tensor) else original(tensor, **kwargs)


def install(edits: Edits) -> None:
    edits.wrap(torch.Tensor, "copy_", _copy)
    edits.wrap(torch.Tensor, "to", _to)
    for name, dtype in CASTS.items():
        edits.wrap(torch.Tensor, name, functools.partial(_cast, dtype))
