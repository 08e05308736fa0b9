"""Keeps track of which modules are offloaded, and brings their tensors back.

An offload *holds* each tensor that it moved. A module may share a tensor with another, or be part
of another, so a restore also takes over the tensors that other offloads hold.

Whoever changes anything here has claimed the module.
"""

import dataclasses
import os
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from .. import _native
from .._base.background import Background
from .._base.errors import ArgumentError, Error, releasing_on_error, some_of, warn
from .._base.progress import Progress, track_progress
from .._base.settings import Settings, make_settings
from .._compat import private
from .._devices import streams
from .._devices.routes import route_for
from .._transfer.host_memory import OnDisk
from .._transfer.moves import to_device
from .._transfer.tensors import NamedTensors, Replacements
from . import claims
from .claims import Use
from .guards import Checks, Guard, require_guards
from .source_offload import Reloadable, reload
from .swap import flatten_rnns, plain_mode, replace_all
from .walk import named_tensors


@dataclasses.dataclass
class _Pending:
    """A restore in the background. The first caller to wait for it gives the tensors their data."""

    fetched: Background[Replacements]
    process: int = dataclasses.field(default_factory=os.getpid)

    def is_lost(self) -> bool:
        """Whether a fork has left its thread behind."""
        return self.process != os.getpid()


@dataclasses.dataclass(eq=False)
class Offload:
    """Must not hold its module, or the module would never be freed."""

    module: weakref.ref[torch.nn.Module]
    arguments: dict[str, Any]
    homes: dict[str, torch.device]  # By name, which outlasts a tensor that the caller replaces.
    disk: OnDisk | None
    dropped: list[Reloadable]
    holders: dict[str, torch.Tensor]  # The dropped tensors, by each of their names in the module.
    versions: dict[str, int] = dataclasses.field(default_factory=dict)  # Of those, when they left.
    lent: set[int] = dataclasses.field(default_factory=set)  # Held ones that others have restored.
    pending: _Pending | None = None
    parts: list[weakref.ref[torch.nn.Module]] = dataclasses.field(default_factory=list)
    held: list[int] = dataclasses.field(default_factory=list)  # The ids of the tensors it moved.


@dataclasses.dataclass
class _Part:
    """A module, and the offloads of it and of the modules that contain it."""

    offloads: tuple[Offload, ...] = ()
    guard: Guard | None = None


_parts: weakref.WeakKeyDictionary[torch.nn.Module, _Part] = weakref.WeakKeyDictionary()
_held_by: weakref.WeakValueDictionary[int, Offload] = weakref.WeakValueDictionary()  # By tensor id.


def _covering(module: torch.nn.Module) -> tuple[Offload, ...]:
    part = _parts.get(module)
    return () if part is None else part.offloads


def offload_of(module: torch.nn.Module) -> Offload | None:
    return next((each for each in _covering(module) if each.module() is module), None)


def is_in_an_offload(module: torch.nn.Module) -> bool:
    """Whether it is offloaded, or a module that contains it is."""
    return any(each.module() is not None for each in _covering(module))


def held_among(tensors: Iterable[object], but: Offload | None = None) -> dict[int, Offload]:
    """The offloads that hold any of the tensors, by the tensors' ids."""
    found = {id(each): holder for each in tensors if (holder := _held_by.get(id(each)))}
    # The caller may have replaced a held tensor, whose id can then be any other's.
    present = {
        holder: {id(tensor) for _, tensor in _tensors_of(holder)}
        for holder in set(found.values())
        if holder is not but
    }
    return {key: holder for key, holder in found.items() if key in present.get(holder, ())}


def _tensors_of(offload: Offload) -> list[tuple[str, torch.Tensor]]:
    module = offload.module()
    return [] if module is None else list(named_tensors(module))


def add(offload: Offload, module: torch.nn.Module, tensors: Iterable[torch.Tensor]) -> None:
    offload.held = list(map(id, tensors))
    _held_by.update(dict.fromkeys(offload.held, offload))
    for child in module.modules():
        offload.parts.append(weakref.ref(child))
        _parts.setdefault(child, _Part()).offloads += (offload,)
    _update_guards(offload)


def _remove(offload: Offload) -> None:
    for key in offload.held:
        if _held_by.get(key) is offload:
            del _held_by[key]
    for child in _living_parts(offload):
        part = _parts[child]
        part.offloads = tuple(each for each in part.offloads if each is not offload)
    _update_guards(offload)


def _living_parts(offload: Offload) -> list[torch.nn.Module]:
    return [child for reference in offload.parts if (child := reference()) is not None]


def _update_guards(offload: Offload) -> None:
    for child in _living_parts(offload):
        part = _parts[child]
        is_needed = any(each.dropped or each.pending for each in part.offloads)
        if is_needed and part.guard is None:
            part.guard = Guard(child, _CHECKS)
        elif not is_needed and part.guard is not None:
            part.guard.remove(child)
            part.guard = None
        if not part.offloads:
            del _parts[child]


def _wait(module: torch.nn.Module) -> None:
    for offload in _covering(module):
        _finish(offload)


def _require_weights(module: torch.nn.Module) -> None:
    _require(module, lambda: any(tensor.is_meta for _, tensor in named_tensors(module)))


def _require_unguarded(module: torch.nn.Module) -> None:
    _require(module, lambda: True)


def _require(module: torch.nn.Module, is_affected: Callable[[], bool]) -> None:
    def has_dropped() -> bool:
        return any(each.dropped for each in _covering(module))

    _wait(module)
    if not has_dropped():
        return
    with claims.claimed(Use.of(module)):  # Another thread may be restoring it.
        if has_dropped() and is_affected():
            raise Error(
                'the module is offloaded to "source", so it has no weights; call '
                "tensorlift.restore(module), or use `with tensorlift.on_device(module):`"
            )


_CHECKS = Checks(_wait, _require_weights, _require_unguarded)


def finish_pending(module: torch.nn.Module, but: Offload | None = None) -> None:
    """Ends the background restores of the module, its parts, and the modules that contain it."""
    for offload in {each for child in module.modules() for each in _covering(child)} - {but}:
        _finish(offload)


def refuse_own_thread(offload: Offload | None) -> None:
    pending = None if offload is None else offload.pending
    if pending is not None and pending.fetched.is_this_thread():
        raise ArgumentError("the progress function of a restore cannot wait for that restore")


def _finish(offload: Offload) -> None:
    module, pending = offload.module(), offload.pending
    if module is None or pending is None:
        return
    refuse_own_thread(offload)
    use = Use.of(module)
    with releasing_on_error(), claims.claimed(use):
        if offload.pending is pending:
            bring_back(module, use, None, None)
        elif offload_of(module) is offload:  # Another caller was first, and it failed for both.
            pending.fetched.raise_failure()


def start_restore(offload: Offload, settings: Settings, progress: Progress) -> None:
    require_guards()
    fetch = _fetcher([_plan(offload)], settings, progress)
    adopt_streams = streams.carry_over(set(offload.homes.values()))

    def work() -> Replacements:
        with claims.in_one_step():  # Waits until `pending` is set, for `refuse_own_thread`.
            pass
        adopt_streams()
        return fetch()

    with claims.in_one_step():
        offload.pending = _Pending(Background("tensorlift-restore", work))
        _update_guards(offload)


def bring_back(
    module: torch.nn.Module, use: Use, host_budget: int | str | None, progress: Progress
) -> None:
    """Restores what the module's own offload holds, and what it shares with other modules."""
    own = offload_of(module)
    # A part that was offloaded by itself stays so.
    holders = set(held_among(use.members.values(), but=own).values())
    lenders = [holder for holder in holders if id(holder.module()) not in use.members]
    borrowed = [plan for lender in lenders if (plan := _plan(lender, use.members)).tensors()]
    if own is None and not borrowed:
        return
    refuse_reentry(use)
    for plan in borrowed:  # Its thread may be reading the tensors.
        refuse_own_thread(plan.offload)
        if (other := plan.offload.pending) is not None and not other.is_lost():
            other.fetched.wait()

    pending = None if own is None or own.pending is None or own.pending.is_lost() else own.pending
    if pending is not None:
        pending.fetched.wait()
    try:
        pairs: Replacements = []
        plans = list(borrowed)
        if own is not None and pending is not None:
            pairs += [pair for pair in pending.fetched.take() if id(pair[0]) not in own.lent]
        elif own is not None:
            plans.append(_plan(own))
        if plans:
            budget = host_budget or plans[-1].offload.arguments["host_budget"]
            pairs += _fetcher(plans, make_settings(budget, True), progress)()
        offloads = [plan.offload for plan in borrowed] + ([own] if own else [])
        _warn_of_writes(offloads, {id(tensor) for tensor, _ in pairs})
        _commit(module, own, borrowed, pairs)
    finally:
        if own is not None and own.pending is not None:
            with claims.in_one_step():
                own.pending = None
                _update_guards(own)


def count_writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(private.version.of(tensor))


def _warn_of_writes(offloads: list[Offload], returning: set[int]) -> None:
    """No guard sees an operator that is given a dropped tensor itself."""
    written = [
        _native.quote(name)
        for offload in offloads
        for name, tensor in offload.holders.items()
        if id(tensor) in returning and count_writes(tensor) != offload.versions[name]
    ]
    if written:
        warn(
            f'{some_of(written)} had no data while offloaded to "source", so what was written to '
            "it then is lost; restore a module before you change its weights"
        )


def _commit(
    module: torch.nn.Module, own: Offload | None, borrowed: list["_Plan"], pairs: Replacements
) -> None:
    with plain_mode(), claims.in_one_step():
        replace_all(pairs)
        for plan in borrowed:
            for tensor in plan.tensors():
                plan.offload.lent.add(id(tensor))
                _held_by.pop(id(tensor), None)
        try:
            flatten_rnns(module)
        finally:  # Last, because until then the guards make other threads wait.
            if own is not None:
                own.pending = None
                _remove(own)


def refuse_reentry(use: Use) -> None:
    if claims.is_claimed_twice(use):
        raise ArgumentError(
            "the module is being loaded, offloaded or restored, and a function that runs meanwhile "
            "cannot move it"
        )


def with_gradients(named: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    """Each once, with its gradient."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        found.setdefault(id(tensor), (name, tensor))
        if tensor.is_leaf and tensor.grad is not None:
            found.setdefault(id(tensor.grad), (f"{name}.grad", tensor.grad))
    return list(found.values())


def size_bytes(named: NamedTensors) -> int:
    return sum(t.numel() * t.element_size() for _, t in named if t.layout == torch.strided)


@dataclasses.dataclass
class _Plan:
    """What is to be fetched from one offload."""

    offload: Offload
    by_home: dict[torch.device, list[tuple[str, torch.Tensor]]]
    dropped: list[Reloadable]

    def groups(self) -> list[NamedTensors]:
        return [*self.by_home.values(), *(group.named for group in self.dropped)]

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for named in self.groups() for _, tensor in named]


def _plan(offload: Offload, only: Container[int] | None = None) -> _Plan:
    """`only` has the ids of the tensors that are wanted. The others are not even looked at, because
    another thread may have claimed them."""

    everything = _tensors_of(offload)
    others = offload.lent | held_among((tensor for _, tensor in everything), but=offload).keys()

    def is_wanted(tensor: torch.Tensor) -> bool:
        return id(tensor) not in others and (only is None or id(tensor) in only)

    named = [item for item in everything if is_wanted(item[1])]
    by_home: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in with_gradients(named):
        home = offload.homes.get(name) or offload.homes.get(name.removesuffix(".grad"))
        if home is not None and tensor.is_cpu:
            by_home.setdefault(home, []).append((name, tensor))
    successors: dict[int, dict[int, torch.Tensor]] = {
        id(old): {} for old in offload.holders.values() if not is_wanted(old)
    }
    # `.half()` and its like replace a buffer with another, which is as much in need of the data.
    for name, tensor in named:
        old = offload.holders.get(name)
        if old is not None and tensor.is_meta and tensor.shape == old.shape:
            successors.setdefault(id(old), {})[id(tensor)] = tensor
    groups = (group.passed_on(successors) for group in offload.dropped)
    return _Plan(offload, by_home, [group for group in groups if group.named])


def _fetcher(
    plans: list[_Plan], settings: Settings, progress: Progress
) -> Callable[[], Replacements]:
    """The slow part of a restore, which changes nothing, and which any thread can run."""

    def fetch() -> Replacements:
        with releasing_on_error():
            return run()

    def run() -> Replacements:
        pairs: Replacements = []
        with plain_mode(), track_progress(progress, "restore") as meter:
            meter.expect(sum(size_bytes(named) for plan in plans for named in plan.groups()))
            for plan in plans:
                for group in plan.dropped:
                    pairs += reload(group, settings, meter)
                for home, named in plan.by_home.items():
                    pairs += to_device(named, route_for(home), plan.offload.disk, settings, meter)
            meter.finish()
        return pairs

    return fetch
