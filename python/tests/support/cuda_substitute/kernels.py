"""Stands in for a kernel: reads tensors from a pretend GPU, and queues writes to them.

A read runs the current stream up to now, and no other stream. A write happens only when that stream
is waited for.
"""

import contextlib

import torch

from .library import loaded

# Taken now, because tensorlift.patch replaces some of torch's names.
Device = torch.device
CPU = Device("cpu")
aten = torch.ops.aten
_CudaError = getattr(torch, "AcceleratorError", RuntimeError)


@contextlib.contextmanager
def _launch(index):
    """Yields the GPU's current stream. Ends as torch's launches do, by raising the last error."""
    previous = torch._C._cuda_exchangeDevice(index)
    try:
        yield torch._C._cuda_getCurrentRawStream(index)
        error = loaded().cudaGetLastError()
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)
    if error:
        runtime = torch._C._cudart
        raise _CudaError(f"CUDA error: {runtime.cudaGetErrorString(runtime.cudaError(error))}")


def _span_bytes(tensor):
    """From the start of the first element to the end of the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def _element_mask(tensor):
    """Marks the bytes of the span that belong to elements. None where all of them do."""
    span_bytes, size = _span_bytes(tensor), tensor.element_size()
    if span_bytes == tensor.numel() * size:
        return None
    mask = aten.zeros([span_bytes], dtype=torch.bool, device=CPU)
    strides = [stride * size for stride in tensor.stride()]
    mask.as_strided([*tensor.shape, size], [*strides, 1]).fill_(True)
    return mask


def blank_like(tensor, device=CPU):
    blank = aten.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    torch._C._set_conj(blank, tensor.is_conj())
    torch._C._set_neg(blank, tensor.is_neg())
    return blank


def read(tensor):
    """A CPU tensor with the same elements and strides."""
    snapshot = blank_like(tensor)
    if tensor.numel():
        with _launch(tensor.get_device()) as stream:
            loaded().substitute_kernel_read(
                snapshot.data_ptr(), tensor.data_ptr(), _span_bytes(tensor), stream
            )
    return snapshot


def write(tensor, values):
    """Queues a write of the CPU tensor `values`. The gaps between elements are left alone."""
    if not tensor.numel():
        return
    if values.stride() != tensor.stride():
        values = blank_like(tensor).copy_(values)
    mask = _element_mask(tensor)
    mask_address = None if mask is None else mask.data_ptr()
    with _launch(tensor.get_device()) as stream:
        loaded().substitute_kernel_write(
            tensor.data_ptr(), values.data_ptr(), mask_address, _span_bytes(tensor), stream
        )


def sleep(cycles):
    """However many the cycles, the stream is busy until it is waited for."""
    with _launch(torch._C._cuda_getDevice()) as stream:
        loaded().substitute_kernel_sleep(stream)


def fail_assertion(index):
    with _launch(index) as stream:
        loaded().substitute_kernel_assert(stream)
