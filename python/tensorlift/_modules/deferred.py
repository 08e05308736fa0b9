"""tensorlift.deferred."""

import contextlib
import gc
import threading
from collections.abc import Iterator

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from .._transfer.tensors import is_plain
from .swap import replace


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Builds modules with their parameters on the meta device, ready for `load_into`.

    Buffers and the constructor's other computations stay real, which `torch.device("meta")` would
    not allow. It affects the calling thread alone, and no parameter that existed before.

    Example:
        >>> with tensorlift.deferred():
        ...     model = torch.nn.BatchNorm1d(4)
        >>> model.weight.device.type, model.running_mean.device.type
        ('meta', 'cpu')
    """
    thread = threading.get_ident()
    # A new module may borrow a trained one's weight. torch announces no parameter's birth, so those
    # alive now are looked up; holding them keeps their ids their own.
    older = {
        id(value): value
        for value in gc.get_objects()
        if issubclass(type(value), torch.nn.Parameter)
    }

    def defer(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
        if threading.get_ident() != thread or id(parameter) in older:
            return
        if (
            not torch.nn.parameter.is_lazy(parameter)
            and not parameter.is_meta
            and is_plain(parameter)
        ):
            # In place, because the constructor may already have tied it to another name.
            replace(parameter, torch.empty_like(parameter, device="meta"))

    with register_module_parameter_registration_hook(defer):
        yield
