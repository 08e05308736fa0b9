"""Gives tensors new data while they stay the same Python objects.

Optimizers and tied modules hold those objects, so replacing one would untie it, and would leave its
memory with whoever still held the old one.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from .._base.errors import UnsupportedError
from .._compat import private
from .._compat.lookup import require
from .._devices.routes import route_for
from .._transfer.tensors import is_plain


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
    require(private.backward_hooks, private.post_accumulate_hooks)  # While nothing has changed.
    trainable = tensor.requires_grad and tensor.is_leaf
    fresh = data.detach().requires_grad_(trainable)
    private.swap_tensor_impl(tensor, fresh)
    # Python keeps the hooks, but it is the C++ side that must be told to call them.
    for name in (private.backward_hooks, private.post_accumulate_hooks):
        if trainable and (hooks := name.of(tensor)) is not None:
            name.set(tensor, hooks)
    return fresh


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
