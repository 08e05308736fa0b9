"""tensorlift.deferred."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from ._swap import is_plain, replace


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Builds modules with their parameters on the meta device, ready for `load_into`.

    Buffers and the constructor's other computations stay real, which `torch.device("meta")` would
    not allow. It affects the calling thread alone.
    """
    thread = threading.get_ident()

    def defer(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
        if threading.get_ident() != thread or torch.nn.parameter.is_lazy(parameter):
            return
        # Only one fresh from a constructor: one that is on a device belongs to a working model.
        if parameter.is_cpu and is_plain(parameter):
            # In place, because the constructor may already have tied it to another name.
            replace(parameter, torch.empty_like(parameter, device="meta"))

    with register_module_parameter_registration_hook(defer):
        yield
