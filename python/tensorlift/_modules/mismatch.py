"""Says how a checkpoint does not fit a module, and which argument would make it fit."""

from collections.abc import Sequence

from .. import _native
from .._base.errors import ArgumentError, some_of
from .saved_state import SavedState

_MOST_TRIES = 64


def some_names(names: Sequence[str]) -> str:
    return some_of([_native.quote(name) for name in names])


def wrong_shape(label: str, saved: Sequence[int], own: Sequence[int]) -> str:
    return f"{label} has shape {list(saved)}, but the module's has {list(own)}"


def check_fit(
    saved: SavedState, problems: list[str], missing: Sequence[str], unexpected: Sequence[str]
) -> None:
    """Raises if any of the three is not empty."""
    problems = problems[:8]
    for kind, names in (("missing", missing), ("unexpected", unexpected)):
        if names:
            problems.append(f"{kind} keys: {some_names(names)}")
    if advice := _advice(saved, missing, unexpected):
        problems.append(advice)
    if problems:
        name = saved.checkpoint.name
        raise ArgumentError(f"{name} does not fit the module: {'; '.join(problems)}")


def _advice(saved: SavedState, missing: Sequence[str], unexpected: Sequence[str]) -> str | None:
    """The one change of prefix that finds the most of what is missing, if that is half or more."""
    spare, best, most = set(unexpected), None, (len(missing) - 1) // 2
    for old, new in _candidates(missing, unexpected):
        found = sum(name.startswith(new) and old + name[len(new) :] in spare for name in missing)
        if found > most:
            best, most = (old.rstrip("."), new.rstrip(".")), found
    if best is None or saved.rename is not None:
        return None
    others = saved.tensors.keys() - spare
    if not best[1] and not others:
        key = f"{saved.key}.{best[0]}" if saved.key else best[0]
        return f"try key={_native.quote(key)}"
    return f"try rename={{{_native.quote(best[0])}: {_native.quote(best[1])}}}"


def _candidates(missing: Sequence[str], unexpected: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of prefixes, each empty or with its dot, between which a missing name ends alike."""
    ranked: list[tuple[int, int, tuple[str, str]]] = []
    for wanted in (*missing[:1], *missing[-1:]):
        for name in unexpected:
            old, new, shared = name.split("."), wanted.split("."), 0
            while old and new and old[-1] == new[-1]:
                del old[-1], new[-1]
                shared += 1
            if shared:
                prefixes = "".join(f"{x}." for x in old), "".join(f"{x}." for x in new)
                ranked.append((-shared, len(ranked), prefixes))
    return list(dict.fromkeys(prefixes for *_, prefixes in sorted(ranked)))[:_MOST_TRIES]
