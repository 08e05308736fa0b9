"""Under a device budget, the part of a move that leaves tensors in temporary files."""

from collections.abc import Sequence
from typing import Any

import torch

from .._base.errors import tensor_label
from .._devices import names
from .._modules.streaming.eligibility import can_stream
from .._modules.streaming.pool import Arrival, Pool
from .._modules.streaming.weights import Weight
from .._transfer.copy_out import host_copy
from .._transfer.lazy import Lazy
from .._transfer.tensors import shares_storage
from . import file_backed, ownership, scratch_tensors, state
from .budget import Budget
from .edits import Edits


class StreamedMove:
    def __init__(
        self, budget: Budget, module: torch.nn.Module, device: torch.device | None
    ) -> None:
        self._budget, self._module, self._device = budget, module, device
        self._arrivals: dict[Pool, dict[int, Arrival]] = {}

    def prepare(self, wanted: Sequence[Arrival]) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """By id, the tensors that are or were streamed, each with its data after the move."""
        changing = {id(each.tensor): each for each in wanted if self._changes(each)}
        for key, each in changing.items():
            if (pool := self._pool_for(each.tensor)) is not None:
                pool.supply.route.check_dtype(each.dtype, tensor_label(each.name).__str__)
                self._arrivals.setdefault(pool, {})[key] = each
        chosen: set[int] = set()
        for pool, arrivals in self._arrivals.items():
            chosen |= pool.make_room(self._module, arrivals)
        moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for key, (name, tensor, dtype) in changing.items():
            if key not in chosen and not self._budget.streams(tensor):
                continue
            if (pool := self._pool_for(tensor)) is not None:
                moved[key] = tensor, _stand_in(pool, tensor_label(name), tensor, dtype)
            elif isinstance(tensor, Lazy) and self._device == names.CPU:
                copy = scratch_tensors.zeros(tensor.shape, dtype)
                moved[key] = tensor, copy.copy_(tensor.recipe.now().on_host())
        return moved

    def finish(self) -> None:
        pools = set(self._arrivals)
        pool = None if self._device is None else self._budget.pool_of(self._device)
        if pool is not None and not pool.has_settled(self._module):
            pools.add(pool)
        for pool in pools:
            pool.settle(self._module)

    def _pool_for(self, tensor: torch.Tensor) -> Pool | None:
        return self._budget.pool_of(self._device or tensor.device)

    def _changes(self, wanted: Arrival) -> bool:
        _, tensor, dtype = wanted
        if isinstance(tensor, Lazy) and tensor.recipe.cell.is_streamed:
            if not self._budget.streams(tensor):  # `stream_weights` does.
                return False
        elif tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return False
        return (self._device or tensor.device, dtype) != (tensor.device, tensor.dtype)


def _stand_in(pool: Pool, label: str, tensor: torch.Tensor, dtype: torch.dtype) -> Lazy:
    if isinstance(tensor, Lazy):
        values = tensor.recipe.now().on_host()
    elif not tensor.is_cpu:
        values = host_copy(label, tensor, pool.supply.settings)
    elif dtype == tensor.dtype and _can_give_up_its_memory(tensor):
        return Weight.of_tensor(pool.supply, label, tensor.detach()).as_tensor()
    else:
        values = tensor.detach()
    twin = torch.empty(tensor.shape, dtype=dtype, device="meta")
    return Weight.of_copy(pool.supply, label, values, twin).as_tensor()


def _can_give_up_its_memory(tensor: torch.Tensor) -> bool:
    """A move gives a parameter new data in place, while the old buffer may live on."""
    return (
        isinstance(tensor, torch.nn.Parameter)
        and file_backed.is_backed(tensor)
        and ownership.may_be_sole_owner(tensor)
        and shares_storage(tensor) is False
    )


def stand_in_for(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Lazy | None:
    """`tensor.to(device, dtype)` for what looks like a weight: the whole of a loaded matrix."""
    budget = state.options.budget
    if budget is None or not tensor.is_cpu or not can_stream(tensor, dtype):
        return None
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return None
    pool = budget.pool_of(names.device(device))
    if pool is None:
        return None
    pool.supply.route.check_dtype(dtype, lambda: "a tensor")
    twin = torch.empty(tensor.shape, dtype=dtype, device="meta")
    return Weight.of_copy(pool.supply, "a tensor", tensor.detach(), twin).as_tensor()


def _copy_parameter(original: Any, parameter: torch.nn.Parameter, /, memo: dict[int, Any]) -> Any:
    """A copy of a model gets its share of the budget at its first call."""
    budget = state.options.budget
    pool = budget and id(parameter) not in memo and budget.pool_of(parameter.device)
    if not pool or not can_stream(parameter, parameter.dtype):
        return original(parameter, memo)
    lazy = _stand_in(pool, "a copy of a weight", parameter.detach(), parameter.dtype)
    memo[id(parameter)] = torch.nn.Parameter(lazy, parameter.requires_grad)
    return memo[id(parameter)]


def install(edits: Edits) -> None:
    edits.wrap(torch.nn.Parameter, "__deepcopy__", _copy_parameter)
