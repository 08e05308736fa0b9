"""Questions that torch's releases answer in different ways, or only in private."""

import functools
import importlib
import mmap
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


@functools.cache
def _serialization_config() -> Any:
    try:
        return importlib.import_module("torch.utils.serialization.config")
    except ImportError:  # Before torch 2.7.
        return None


def _option(section: str, name: str) -> Any:
    """None if this release lacks it."""
    return getattr(getattr(_serialization_config(), section, None), name, None)


def maps_by_default() -> bool:
    return bool(_option("load", "mmap"))


def maps_shared() -> bool:
    """Whether writes to the tensors of `torch.load(mmap=True)` are to reach the file."""
    shared = getattr(mmap, "MAP_SHARED", None)  # Windows has no such choice.
    return shared is not None and torch.serialization.get_default_mmap_options() == shared


def computes_checksums() -> bool:
    ask = getattr(torch.serialization, "get_crc32_options", None)  # From torch 2.6.
    return ask is None or bool(ask())


def storage_alignment() -> int:
    return int(_option("save", "storage_alignment") or 64)


def layout_records() -> dict[str, bytes]:
    """Those by which this release's torch.save tells a reader how to work out offsets."""
    records = {}
    if _option("load", "calculate_storage_offsets") is not None:
        records[".format_version"] = b"1"
    if _option("save", "storage_alignment") is not None:
        records[".storage_alignment"] = b"%d" % storage_alignment()
    return records


def validates_sparse() -> bool:
    """Whether `torch.load` checks the indices of sparse tensors even outside safe mode."""
    is_enabled: Any = torch.sparse.check_sparse_tensor_invariants.is_enabled
    return bool(torch.__version__ < "2.8" or is_enabled())


def is_faking() -> bool:
    """Whether this thread is inside a `FakeTensorMode`."""
    detect = private.detect_fake_mode.find()
    return detect is not None and may_have_mode() and detect(None) is not None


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
