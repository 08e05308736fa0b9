"""Gives tensors new data while they stay the same Python objects.

Optimizers and tied modules hold those objects, so replacing one would untie it, and would leave its
memory with whoever still held the old one.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ._errors import UnsupportedError
from ._targets import target_for

_internals: Any = torch._C
_SIGNALS = signal.valid_signals()


@contextlib.contextmanager
def plain_mode() -> Iterator[None]:
    """What is made here must outlive an inference mode, and record no gradient."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block is over, and any other signal whose handler might raise."""
    pending: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_raise_signals, pending)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda arrived, _frame: pending.append(arrived))
        yield


def _raise_signals(numbers: list[int]) -> None:
    with contextlib.ExitStack() as stack:  # All of them, although the first may raise.
        for number in reversed(dict.fromkeys(numbers)):
            stack.callback(signal.raise_signal, number)


def check_movable(module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
        raise UnsupportedError("a ScriptModule keeps its tensors in C++; use tensorlift.jit.load")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are just the elements in its memory."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special and not is_wrapper(tensor)


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def replace_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Gives each tensor the data beside it: all of them, or none."""
    grads = [
        (tensor, tensor.grad) for tensor, _ in pairs if tensor.is_leaf and tensor.grad is not None
    ]
    done = []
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
        if old.is_leaf and old._use_count() > 1 and is_plain(old):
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
                child._init_flat_weights()


def replace(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Returns a tensor with the old data."""
    if _takes_assignment(tensor, data):
        old, tensor.data = tensor.data, data
        return old
    trainable = tensor.requires_grad and tensor.is_leaf
    fresh = data.detach().requires_grad_(trainable)
    _internals._swap_tensor_impl(tensor, fresh)
    # Python keeps the hooks, but it is the C++ side that must be told to call them.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if trainable and (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)
    return fresh


def _takes_assignment(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """`.data =` keeps all of autograd's state, but a view would keep its base, and torch allows it
    between kinds of tensor whose insides differ."""
    return (
        tensor.is_leaf
        and tensor._base is None
        and not tensor.is_inference()
        and all(is_plain(side) and target_for(side.device).has_storage for side in (tensor, data))
        and bool(torch._has_compatible_shallow_copy_type(tensor, data))
    )
