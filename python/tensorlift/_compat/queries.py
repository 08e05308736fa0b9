"""Questions that torch's releases answer in different ways, or only in private."""

import sys
from typing import Any

import torch

from . import private


def may_have_mode() -> bool:
    """Whether a function mode or a dispatch mode, such as a default device, could be at work."""
    functions, dispatches = private.function_mode_count.find(), private.dispatch_mode_count.find()
    return not (functions and dispatches) or bool(functions() or dispatches())


def privateuse1_name() -> str:
    ask = private.privateuse1_name.find()
    return str(ask()) if ask else "privateuseone"


def maps_by_default() -> bool:
    serialization = getattr(torch.utils, "serialization", None)  # From torch 2.6.
    return bool(serialization and serialization.config.load.mmap)


def is_safe_by_default() -> bool:
    """The default of `torch.load`'s `weights_only`."""
    return not torch.__version__ < "2.6"


def skips_data() -> bool:
    """Whether this thread is inside `torch.serialization.skip_data`."""
    return bool(getattr(private.serialization_state.find(), "skip_data", False))


def is_dtensor(value: object) -> bool:
    """Without importing it, which is slow. It moved in torch 2.5."""
    homes = ("torch.distributed.tensor", "torch.distributed._tensor")
    found = (getattr(sys.modules.get(home), "DTensor", None) for home in homes)
    return isinstance(value, tuple(cls for cls in found if cls is not None))


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Without the warning that the class is deprecated: torch's own loader makes them too."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def script_attributes(cpp_module: object) -> list[str]:
    """The names of a compiled module's parameters, buffers and other attributes."""
    return list(_describe(cpp_module).get_attributes())


def script_submodules(cpp_module: object) -> list[str]:
    return [name for name, _ in _describe(cpp_module).get_modules()]


def _describe(cpp_module: object) -> Any:
    return private.concrete_module_type.get().from_jit_type(private.script_type.of(cpp_module)())
