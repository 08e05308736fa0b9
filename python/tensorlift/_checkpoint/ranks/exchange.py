"""Passes small values among ranks without device memory, which a failing rank may have none of."""

import pickle
import time
from collections.abc import Sequence
from typing import Any

import torch

from ..._base.errors import Error
from ..._compat import private

_MOST_SLEEP_SECONDS = 0.02


def gather(value: Any, ranks: Sequence[int], group: Any) -> list[Any]:
    """Each rank's value, on every rank."""
    if "cpu:" not in torch.distributed.get_backend_config(group):
        return _through_store(value, ranks, group)  # Under NCCL, a collective would allocate.
    values: list[Any] = [None] * len(ranks)
    torch.distributed.all_gather_object(values, value, group)
    return values


def _through_store(value: Any, ranks: Sequence[int], group: Any) -> list[Any]:
    """The store is the server that the ranks met through."""
    store: Any = private.group_store(group)
    own = torch.distributed.get_rank()
    turn = f"tensorlift/{store.add(f'tensorlift/turns/{own}', 1)}"
    keys = [f"{turn}/{rank}" for rank in ranks]
    arrived, left = f"{turn}/arrived", f"{turn}/left"
    store.set(f"{turn}/{own}", pickle.dumps(value))
    store.add(arrived, 1)
    _await_count(store, arrived, len(ranks))
    values = [pickle.loads(each) for each in store.multi_get(keys)]
    store.add(left, 1)
    if own == min(ranks):  # The store may be in this process, which may be about to end.
        _await_count(store, left, len(ranks))
        for key in (*keys, arrived, left):
            store.delete_key(key)
    return values


def _await_count(store: Any, key: str, count: int) -> None:
    """By polling, because the store's own wait ignores Ctrl-C and locks out its other users."""
    started = time.monotonic()
    while (found := store.add(key, 0)) < count:
        waited = time.monotonic() - started
        if waited > store.timeout.total_seconds():
            raise Error(f"only {found} of {count} ranks answered within {waited:.0f} s")
        time.sleep(min(waited / 4, _MOST_SLEEP_SECONDS))
