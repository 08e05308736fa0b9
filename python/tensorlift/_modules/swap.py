"""Gives tensors new data while they stay the same Python objects.

Optimizers and tied modules hold those objects, so replacing one would untie it, and would leave its
memory with whoever still held the old one.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from .._base.errors import ArgumentError, UnsupportedError
from .._compat import private
from .._devices.routes import route_for
from .._transfer.lazy import Lazy
from .._transfer.tensors import is_plain, swap_data


@contextlib.contextmanager
def plain_mode() -> Iterator[None]:
    """What is made here must outlive an inference mode, and record no gradient."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def check_movable(module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
        raise UnsupportedError("a ScriptModule keeps its tensors in C++; use tensorlift.jit.load")
    if any(isinstance(tensor, Lazy) for tensor in (*module.parameters(), *module.buffers())):
        raise ArgumentError(
            "the module's weights are streamed; close() its stream first or, under a patch with a "
            "device budget, move it to the CPU"
        )


def replace_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Gives each tensor the data beside it: all of them, or none."""
    grads = [
        (tensor, tensor.grad) for tensor, _ in pairs if tensor.is_leaf and tensor.grad is not None
    ]
    done = []
    count_users = private.tensor_use_count.get()
    try:
        for tensor, _ in grads:
            tensor.grad = None
        for tensor, data in pairs:
            done.append((tensor, replace(tensor, data)))
    except BaseException:
        for tensor, old in reversed(done):
            replace(tensor, old)
        raise
    finally:
        for tensor, grad in grads:
            if (grad.device, grad.dtype) == (tensor.device, tensor.dtype):
                tensor.grad = grad
    for _, old in done:
        # A graph that the caller still holds refers to the old tensor, and would keep its memory.
        if old.is_leaf and count_users(old) > 1 and is_plain(old):
            old.data = torch.empty(0, dtype=old.dtype, device=old.device)


def flatten_rnns(module: torch.nn.Module) -> None:
    """Puts each RNN's weights in one buffer, as `.to()` does, or cuDNN would at every call."""
    for child in module.modules():
        if not isinstance(child, torch.nn.RNNBase):
            continue
        weights = list(child.parameters(recurse=False))
        on_gpu = all(weight.is_cuda and is_plain(weight) for weight in weights)
        if on_gpu and len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
            # The weights are whole either way, even if the GPU has no room or no cuDNN for this.
            with contextlib.suppress(RuntimeError):
                private.init_flat_weights.of(child)()


def replace(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns a tensor with the old data."""
    if _takes_assignment(tensor, data):
        old, tensor.data = tensor.data, data
        return old
    return swap_data(tensor, data)


def _takes_assignment(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """`.data =` keeps all of autograd's state, but a view would keep its base, and torch allows it
    between kinds of tensor whose insides differ."""
    return (
        tensor.is_leaf
        and private.view_base.of(tensor) is None
        and not tensor.is_inference()
        and all(is_plain(side) and route_for(side.device).has_storage for side in (tensor, data))
        and bool(private.can_assign_data(tensor, data))
    )
