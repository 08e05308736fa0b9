"""Divides a device budget between the weights that stay, and a window for those that pass through.

A pass is a cyclic scan, on which any cache that adapts always misses. So those that stay are fixed.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

_MOST_OUTLIERS = 3


class Plan(NamedTuple):
    streamed: list[int]  # Positions among the sizes.
    window_bytes: int


def make_plan(
    sizes: Sequence[int], room_bytes: int, depth: int, present: Collection[int] = ()
) -> Plan:
    """The window holds `depth` of the largest streamed weights if it can. One must fit the room.

    Those that are `present` on the device are the first to stay.
    """
    if sum(sizes) <= room_bytes:
        return Plan([], 0)
    rest = sorted(range(len(sizes)), key=sizes.__getitem__)
    # A few weights far larger than the rest, such as embeddings, cost less to keep than to make
    # room for.
    for count in range(1, min(_MOST_OUTLIERS + 1, len(rest))):
        kept_bytes, next_bytes = sum(sizes[at] for at in rest[-count:]), sizes[rest[-count - 1]]
        if sizes[rest[-count]] > 2 * next_bytes and kept_bytes + next_bytes <= room_bytes:
            rest, room_bytes = rest[:-count], room_bytes - kept_bytes
            break
    window_bytes = min(room_bytes, depth * sizes[rest[-1]])
    staying: set[int] = set()
    for is_present in (True, False):
        left_bytes = room_bytes - window_bytes - sum(sizes[at] for at in staying)
        staying |= spread(
            sizes, sorted(at for at in rest if (at in present) == is_present), left_bytes
        )
    streamed = [at for at in sorted(rest) if at not in staying]
    return Plan(streamed, room_bytes - sum(sizes[at] for at in staying))


def spread(sizes: Sequence[int], among: Sequence[int], room_bytes: int) -> set[int]:
    """As many as fit, evenly apart, so that reading and computing overlap all through a pass."""
    total, passed, taken, chosen = sum(sizes[at] for at in among), 0, 0, set()
    for at in among:
        passed += sizes[at]
        if (taken + sizes[at]) * total <= passed * room_bytes and taken + sizes[at] <= room_bytes:
            chosen.add(at)
            taken += sizes[at]
    for at in among:
        if at not in chosen and taken + sizes[at] <= room_bytes:
            chosen.add(at)
            taken += sizes[at]
    return chosen
