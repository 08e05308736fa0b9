"""Does what `load_state_dict` would for a module that brings no loading code of its own.

torch's own walk filters every key for every child, which takes minutes on the widest modules.
"""

from typing import Any

import torch

from .. import _native
from .._base.errors import tensor_label
from .._compat import private
from .._compat.queries import is_dtensor
from .._transfer.tensors import is_wrapper
from .filler import Filler
from .mismatch import check_fit, wrong_shape
from .saved_state import SavedState
from .walk import own_state, state_tensors

_TORCHS_OWN = ("torch.nn.modules.module", "torch.nn.modules.batchnorm")


def is_torchs_own(method: Any) -> bool:
    return getattr(method, "__globals__", {}).get("__name__") in _TORCHS_OWN


def has_loading_code(module: torch.nn.Module) -> bool:
    """Whether anything but torch's plain `copy_` could act while the module loads."""
    if not is_torchs_own(module.load_state_dict):
        return True
    for owner in module.modules():
        if (
            private.load_pre_hooks.of(owner)
            or private.load_post_hooks.of(owner)
            or not is_torchs_own(private.load_from_state_dict.of(owner))
            or not is_torchs_own(owner.set_extra_state)
            or not all(copies_plainly(tensor) for _, tensor in own_state(owner))
        ):
            return True
    return False


def copies_plainly(tensor: torch.Tensor) -> bool:
    """Whether a copy into it is just a copy: its class has no say."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_dtensor(tensor):
        return True
    hook = type(tensor).__torch_function__
    is_inherited = hook is torch.nn.Parameter.__torch_function__ or (
        getattr(hook, "__func__", None) is torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    )
    return is_inherited and not is_wrapper(tensor) and not torch.nn.parameter.is_lazy(tensor)


def entries_for(saved: SavedState, own: dict[str, torch.Tensor]) -> dict[str, _native.TensorInfo]:
    """The file's tensors, with each tied name that it lacks: safetensors keeps only one."""
    entries = {**saved.tensors, **{k: v for k, v in saved.spare.items() if k in own}}
    by_tensor = {id(tensor): entries[name] for name, tensor in own.items() if name in entries}
    for name, tensor in own.items():
        if name not in entries and id(tensor) in by_tensor:
            entries[name] = by_tensor[id(tensor)]
    return entries


def queue_matches(
    module: torch.nn.Module, saved: SavedState, filler: Filler, strict: bool
) -> tuple[list[str], list[str]]:
    """Returns the missing keys and the unexpected ones."""
    own = state_tensors(module)
    entries, owners = entries_for(saved, own), dict(module.named_modules(remove_duplicate=False))
    problems, missing = [], []
    for name, tensor in own.items():
        if name in entries:
            problems += _problems(name, entries[name], tensor)
            filler.queue(tensor, entries[name])
        elif not _is_newer_counter(name, owners, saved):
            missing.append(name)
        elif tensor.is_meta:
            filler.queue(tensor, torch.zeros((), dtype=tensor.dtype, device="cpu"))
    unexpected = _unexpected([name for name in entries if name not in own], owners)
    check_fit(saved, problems, *((missing, unexpected) if strict else ((), ())))
    return missing, unexpected


def _problems(name: str, entry: _native.TensorInfo, tensor: torch.Tensor) -> list[str]:
    shape = entry.shape
    if shape is not None and entry.storage is None:
        return [f"{tensor_label(name)} was saved on the meta device, without data"]
    # Before torch 0.4, a scalar had one dimension.
    if shape is not None and shape != tensor.shape and (shape, tensor.shape) != ((1,), ()):
        return [wrong_shape(tensor_label(name), shape, tensor.shape)]
    return []


def _is_newer_counter(name: str, owners: dict[str, torch.nn.Module], saved: SavedState) -> bool:
    """Files from before torch 0.4.1, such as torchvision's ResNets, lack a norm's counter."""
    path, _, attribute = name.rpartition(".")
    owner: Any = owners.get(path)
    if attribute != "num_batches_tracked" or not isinstance(owner, private.norm_base.get()):
        return False
    return bool(
        owner.track_running_stats and (saved.metadata.get(path, {}).get("version") or 0) < 2
    )


def _unexpected(names: list[str], owners: dict[str, torch.nn.Module]) -> list[str]:
    """In torch's order: by the module that a key reaches. A child that is None takes any key."""
    order = {path: position for position, path in enumerate(owners)}
    found: list[tuple[int, int, str]] = []
    for name in names:
        path = name.rpartition(".")[0]
        while path not in order:
            path = path.rpartition(".")[0]
        child, dot, _ = name[len(path) :].removeprefix(".").partition(".")
        if not (dot and child in private.submodules.of(owners[path])):
            found.append((order[path], len(found), name))
    return [name for *_, name in sorted(found)]
