"""Importing this replaces torch's CUDA operators with ones that compute on the CPU.

Allocation, views, and copies that need no kernel stay torch's own code. A kernel that is reached
all the same, as by a quantized operator, is refused by the substitute.
"""

import functools
import warnings

import torch
from torch.utils._pytree import tree_map, tree_map_only

from . import kernels
from .kernels import CPU, Device, aten
from .library import loaded

# These launch no kernel themselves. Nor do views, which their schemas give away.
_KEPT = (
    "_efficientzerotensor",
    "_local_scalar_dense",
    "_pin_memory",
    "_to_sparse",
    "empty",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
)
# These do not read their first argument, so they leave the work before them queued.
_OVERWRITING = ("aten::copy_", "aten::fill_", "aten::zero_")
# These take indices that are on the CPU.
_INDEXING = ("aten::index", "aten::_index_put_impl_")
# Batch normalisation writes these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _is_written(argument):
    return argument.name in _STATISTICS or (argument.alias_info and argument.alias_info.is_write)


def _next_on_cpu(generator):
    """A GPU's generator is a seed and an offset, which each use advances."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(generator.initial_seed() ^ offset)


class _Call:
    """The arguments of one call of an operator, and their stand-ins on the CPU."""

    def __init__(self, schema):
        self.schema = schema
        self.device = None
        self.snapshots, self.originals, self.written = {}, {}, {}

    def note_device(self, device):
        if self.device not in (None, device):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{self.device} and {device}!"
            )
        self.device = device

    def to_cpu(self, argument, value):
        if isinstance(value, Device) and value.type == "cuda":
            index = torch._C._cuda_getDevice() if value.index is None else value.index
            self.note_device(Device("cuda", index))
            return CPU
        if isinstance(value, torch.Generator) and value.device.type == "cuda":
            return _next_on_cpu(value)
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            if value.dim() and self.schema.name not in _INDEXING:
                self.note_device(value.device)
            return value
        self.note_device(value.device)
        if id(value) not in self.snapshots:
            is_read = argument.name != "self" or self.schema.name not in _OVERWRITING
            snapshot = kernels.read(value) if is_read else kernels.blank_like(value)
            self.snapshots[id(value)], self.originals[id(snapshot)] = snapshot, value
        if _is_written(argument):
            self.written[id(value)] = value
        return self.snapshots[id(value)]

    def write_back(self):
        for key, tensor in self.written.items():
            values = self.snapshots[key]
            if tensor.shape != values.shape:
                tensor.resize_(values.shape)
            kernels.write(tensor, values)

    def to_gpu(self, values):
        if id(values) in self.originals:
            return self.originals[id(values)]
        tensor = kernels.blank_like(values, self.device)
        kernels.write(tensor, values)
        return tensor


def _emulate(operator, *args, **kwargs):
    call, arguments = _Call(operator._schema), operator._schema.arguments

    def to_cpu(argument, value):
        return tree_map(functools.partial(call.to_cpu, argument), value)

    args = [to_cpu(*pair) for pair in zip(arguments, args, strict=False)]
    kwargs = {
        each.name: to_cpu(each, kwargs[each.name]) for each in arguments if each.name in kwargs
    }
    result = operator(*args, **kwargs)
    call.write_back()
    return tree_map_only(torch.Tensor, call.to_gpu, result)


def _as_on_cpu(operator, *args, **kwargs):
    """Runs torch's device-independent code for the operator, on the tensors as they are."""
    return operator.redispatch(_CPU_KEY, *args, **kwargs)


def _copy(operator, to, source, non_blocking=False):
    def form(tensor):
        return tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg(), tensor.is_contiguous()

    # Between devices, torch leaves any conversion to a further copy_ within one of them.
    is_within = isinstance(source, torch.Tensor) and source.device == to.device
    if is_within and not (to.is_contiguous() and form(to) == form(source)):
        return _emulate(operator, to, source)
    return _as_on_cpu(operator, to, source, non_blocking)


def _flatten_rnn_weights(_operator, weights, *_layout):
    """cuDNN has an order of its own within the buffer, which no caller can rely on."""
    sizes = [weight.numel() for weight in weights]
    buffer = weights[0].new_empty(sum(sizes))
    for weight, part in zip(weights, buffer.split(sizes), strict=True):
        weight.set_(part.view_as(weight).copy_(weight))
    return buffer


def _validate_indices(operator, is_crow, compressed, plain, *sizes):
    """On a GPU the check is an assertion in a kernel, so nothing is raised here."""
    snapshots = kernels.read(compressed), kernels.read(plain)
    try:
        operator(is_crow, *snapshots, *sizes)
    except RuntimeError:
        kernels.fail_assertion(compressed.get_device())


def _build_coo(operator, indices, values, *size, is_coalesced=None, **options):
    """torch checks a claim that indices are coalesced with a kernel that is no operator."""
    tensor = operator.decompose(indices, values, *size, **options)
    if not is_coalesced:
        return tensor
    if torch.sparse.check_sparse_tensor_invariants.is_enabled():
        aten._validate_sparse_coo_tensor_args(indices, values, tensor.shape, True)
    return tensor._coalesced_(True)


def _histogram(operator, values, *args, **kwargs):
    """A GPU also counts integers, which the CPU refuses."""
    if values.is_floating_point() or "out" in kwargs:
        return _emulate(operator, values, *args, **kwargs)
    return _emulate(operator, values.double(), *args, **kwargs).to(values.dtype)


_SPECIAL = {
    "_cudnn_rnn_flatten_weight": _flatten_rnn_weights,
    "_validate_compressed_sparse_indices": _validate_indices,
    "copy_": _copy,
    "histc": _histogram,
}


def _kernel(function, operator):
    def run(*args, **kwargs):
        # Modes, such as that of torch.set_default_device, do not see inside a real kernel either.
        with torch._C.DisableTorchFunction():
            return function(operator, *args, **kwargs)

    return run


def _install():
    library = torch.library.Library("aten", "IMPL")
    # copy_ reaches its CUDA code without the dispatcher, and convolution would choose cuDNN.
    for full_name in {
        *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"),
        "aten::convolution",
        "aten::copy_",
    }:
        space, _, name = full_name.partition("::")
        base, _, overload = name.partition(".")
        if space != "aten" or base.startswith(_KEPT):
            continue
        operator = getattr(getattr(aten, base), overload or "default")
        if not operator.is_view:
            # The CPU's foreach operators are loops over the plain ones, on any devices.
            function = _as_on_cpu if base.startswith("_foreach") else _SPECIAL.get(base, _emulate)
            library.impl(operator, _kernel(function, operator), "CUDA")
    # These have no CUDA kernel to replace, and are taken apart as early as autograd's turn.
    for function, operator in (
        (_build_coo, aten.sparse_coo_tensor.indices),
        (_build_coo, aten.sparse_coo_tensor.indices_size),
        (_emulate, aten._validate_sparse_coo_tensor_args.default),
    ):
        for key in ("AutogradCUDA", "CUDA", "SparseCUDA"):
            library.impl(operator, _kernel(function, operator), key)
    torch._C._cuda_sleep = kernels.sleep
    # The fused forms of attention have no operator for the CPU.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    return library


loaded()  # Fails in a process that might have a real GPU.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch warns of the kernels that are replaced.
    _LIBRARY = _install()  # The operators last as long as this does.
