"""Runs a module's own `load_state_dict`, with its hooks, on tensors that have not been read.

A torch function mode watches this thread meanwhile. A copy from such a tensor into one of the
module's becomes a job for the engine. Any other use first completes those jobs, and reads the
tensor, so the module's code sees what it would see under torch.
"""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _native
from .._base.errors import Error, RefusedError
from .._base.settings import Settings
from .._compat import private
from .._compat.callers import is_fully_shard
from .._compat.queries import is_dtensor
from .._transfer.tensors import is_wrapper
from .filler import Filler
from .matching import copies_plainly, entries_for, is_torchs_own
from .mismatch import check_fit, some_names
from .saved_state import SavedState
from .swap import plain_mode, replace_all
from .unread import UnreadTensors
from .walk import state_tensors, tensors_in

_COPIES = {"copy_", "module_load"}
# The answers to these are the same before a tensor has its values, and after.
_SHAPE = {"shape", "size", "dim", "ndim", "numel", "__len__", "requires_grad", "__hash__"}
# And to these, unless it is to move.
_KIND = {
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex"),
    *("device", "is_meta", "is_cpu", "is_cuda"),
    *("layout", "is_sparse", "is_quantized", "is_leaf", "grad"),
}

_MISMATCH = "Error(s) in loading state_dict"


def drive(
    module: torch.nn.Module, saved: SavedState, filler: Filler, strict: bool, settings: Settings
) -> tuple[list[str], list[str]]:
    """Returns the missing keys and the unexpected ones. The last jobs are left in the filler."""
    own = state_tensors(module)
    with filler.ranks.failing_together():
        state, unread, optional = _state_dict(module, own, saved, settings)
    filler.expect(saved.tensors.values())
    mode = _Watching(filler, unread, own)
    try:
        with mode.raising_its_failure(), mode:
            # An override may not say what it missed, so it must be the judge itself.
            result = module.load_state_dict(
                state, strict and not is_torchs_own(module.load_state_dict)
            )
    except RuntimeError as error:
        if isinstance(error, Error) or not str(error).startswith(_MISMATCH):
            raise
        check_fit(
            saved, [_native.printable(x.strip()) for x in str(error).splitlines()[1:]], (), ()
        )
        raise
    del state
    missing = list(getattr(result, "missing_keys", ()))
    unexpected = [key for key in getattr(result, "unexpected_keys", ()) if key not in optional]
    if strict:
        check_fit(saved, [], missing, unexpected)
    with filler.ranks.failing_together():
        unread.read_survivors()
    mode.take_back_unwritten([own[key] for key in missing if key in own])
    return missing, unexpected


def _state_dict(
    module: torch.nn.Module, own: dict[str, torch.Tensor], saved: SavedState, settings: Settings
) -> tuple[dict[str, Any], UnreadTensors, set[str]]:
    """Also returns the keys of the plain values that the module need not take, such as "epoch"."""
    values, optional = _values(module, own, saved)
    entries = {
        name: entry
        for name, entry in entries_for(saved, own).items()
        if not any(path in values for path in _paths_above(name))
    }
    if empty := [
        k for k, e in entries.items() if k in own and e.shape is not None and e.storage is None
    ]:
        check_fit(saved, [f"saved on the meta device, without data: {some_names(empty)}"], (), ())
    by_saved_name = {entry.name: entry for entry in entries.values()}
    plain = _native.Request.plain(saved.checkpoint, list(by_saved_name)).plain_tensors()
    lazy = [entry for entry, tensor in zip(by_saved_name.values(), plain, strict=True) if tensor]
    with plain_mode():
        unread = UnreadTensors(saved.checkpoint, lazy, settings)
        tensors: dict[str, Any] = unread.make()
        others = [name for name in by_saved_name if name not in tensors]
        tensors.update(zip(others, saved.read(others), strict=True))
    state: Any = OrderedDict((name, tensors[entry.name]) for name, entry in entries.items())
    state.update(values)
    private.state_dict_metadata.set(state, saved.metadata)
    return state, unread, optional


def _values(
    module: torch.nn.Module, own: dict[str, torch.Tensor], saved: SavedState
) -> tuple[dict[str, Any], set[str]]:
    """The entries that are not tensors: extra state, packed weights, and what a hook may read."""
    paths = {path for path, _ in module.named_modules(remove_duplicate=False)}
    takes_strays = not callable(saved.rename) and is_torchs_own(module.load_state_dict)
    required: dict[str, str] = {}  # The name in the file, by key.
    optional: dict[str, str] = {}
    for value in saved.values:
        is_extra = value.name.rpartition(".")[2] == "_extra_state"
        is_stray = not is_extra and "." not in value.name.removeprefix(f"{saved.key}.")
        if not is_extra and value.holds_tensors and (value.is_dict or is_stray):
            continue  # Its tensors have keys of their own.
        name = saved.renamed(value.name) if takes_strays or not is_stray else None
        if name is None or name in paths or name in own:
            continue
        if any(path in required or path in optional for path in _paths_above(name)):
            continue
        if is_extra or value.holds_tensors:
            required[name] = value.name
        elif name.rpartition(".")[0] in paths:
            optional[name] = value.name
    values = dict(zip(required, saved.read(list(required.values())), strict=True))
    return values | _read_allowed(saved, list(optional.items())), set(optional)


def _read_allowed(saved: SavedState, names: list[tuple[str, str]]) -> dict[str, Any]:
    """Leaves out what safe mode refuses, such as a training script's arguments."""
    try:
        values = saved.read([saved_name for _, saved_name in names])
    except RefusedError:
        if (half := len(names) // 2) == 0:
            return {}
        return _read_allowed(saved, names[:half]) | _read_allowed(saved, names[half:])
    return {key: value for (key, _), value in zip(names, values, strict=True)}


def _paths_above(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


class _Watching(TorchFunctionMode):
    def __init__(self, filler: Filler, unread: UnreadTensors, own: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._filler, self._unread = filler, unread
        self._own = {id(tensor): tensor for tensor in own.values()}
        self._zeroed: dict[int, torch.dtype] = {}  # Tensors that had no data, and what they were.
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def raising_its_failure(self) -> Iterator[None]:
        """torch, and some hooks, turn any exception into a line of text, and go on."""
        try:
            yield
        except Exception:
            if self._failure is None:
                raise
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def take_back_unwritten(self, missing: list[torch.Tensor]) -> None:
        """Puts back on `meta` those that a hook only looked at: zeros must not pass for weights."""
        with plain_mode():
            replace_all(
                [
                    (
                        tensor,
                        torch.empty(tensor.shape, dtype=self._zeroed[id(tensor)], device="meta"),
                    )
                    for tensor in missing
                    if id(tensor) in self._zeroed
                    and not self._filler.is_queued(tensor)
                    and not tensor.cpu().any()
                ]
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        caller = sys._getframe(1)
        # FSDP's hooks only find their shards again, as they will once more when those are filled.
        if name in _SHAPE or is_fully_shard(caller):
            return func(*args, **kwargs)
        if name in _KIND and caller.f_code.co_name == private.load_from_state_dict.attribute:
            if name == "is_meta" and caller.f_globals is vars(torch.nn.modules.module):
                return False  # Or torch would warn that the copy does nothing.
            if not self._filler.is_queued(args[0]):
                return func(*args, **kwargs)
        # One with no tensor may be the end of a `no_grad` block, which must still take effect.
        if self._failure is not None and next(tensors_in([args, kwargs]), None) is not None:
            raise self._failure
        try:
            if name in _COPIES and self._take_copy(args, kwargs):
                return args[0] if name == "copy_" else args[0].detach()
            self._make_current(list(tensors_in([args, kwargs])), needs_values=name not in _KIND)
        except Exception as error:
            self._failure = error
            raise
        return func(*args, **kwargs)

    def _take_copy(self, args: Any, kwargs: Any) -> bool:
        """Queues a copy into one of the module's tensors, unless torch had better make it."""
        tensor, source = args[0], args[1] if len(args) > 1 else None
        if (
            id(tensor) not in self._own
            or not isinstance(source, torch.Tensor)
            or kwargs.get("assign")
        ):
            return False
        if source.shape != tensor.shape or not (copies_plainly(tensor) or tensor.is_meta):
            return False
        if (entry := self._unread.entry_of(source)) is not None and copies_plainly(tensor):
            self._filler.queue(tensor, entry)
            return True
        if is_dtensor(tensor) or source.is_meta or (is_wrapper(source) and not tensor.is_meta):
            return False
        self._make_current([source], needs_values=True, is_urgent=False)
        is_small = source.numel() <= 1 and not is_wrapper(source)
        self._filler.queue(tensor, source.detach().clone() if is_small else source.detach())
        if not is_small:  # Its owner may change it, or be waiting to free it.
            self._filler.flush()
        return True

    def _make_current(
        self, tensors: list[torch.Tensor], needs_values: bool, is_urgent: bool = True
    ) -> None:
        filler = self._filler
        if needs_values:
            for tensor in tensors:
                if id(tensor) in self._own and _lacks_data(tensor) and not filler.is_queued(tensor):
                    self._zeroed[id(tensor)] = tensor.dtype
                    filler.queue(tensor, torch.zeros((), dtype=tensor.dtype, device="cpu"))
        # Any tensor may be a view of a queued one. But ranks must all flush at the same points, and
        # each has other local tensors to look at.
        may_alias = is_urgent and needs_values and filler.ranks.device_type is None
        if filler and ((may_alias and tensors) or any(map(filler.is_queued, tensors))):
            filler.flush()
        if needs_values:
            self._unread.read(tensors)


def _lacks_data(tensor: torch.Tensor) -> bool:
    return copies_plainly(tensor) and not is_dtensor(tensor) and tensor.is_meta
