"""tensorlift's performance targets, judged against the figures of one run."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loaders import LOADERS
from measure import Comparison
from report import Row, table
from trial import CEILING

# "Flat" leaves room for noise and for the processor's caches; quadratic work would show as 10.
_FLAT = 1.5
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_LEVEL = 0.95  # Two loaders that are level differ by their noise.
_FIGURES = {
    "of_ceiling": "share of the ceiling",
    "extra_rss_mib": "extra RSS, MiB",
    "extra_device_mib": "extra device memory, MiB",
}


def verdict_of(target: str, measured: float | None, relation: str, bound: float) -> dict[str, Any]:
    return {
        "target": target,
        "measured": measured,
        "relation": relation,
        "bound": bound,
        "met": None if measured is None else _RELATIONS[relation](measured, bound),
    }


@dataclass(frozen=True)
class _Limit:
    """A bound on one figure of a row."""

    loader: str
    figure: str
    relation: str
    bound: float


@dataclass(frozen=True)
class _Race:
    """How many times faster than the fastest of its rivals a loader must be."""

    loader: str
    rivals: list[str]
    bound: float
    against: str = ""  # What to call the rivals, if there are several.
    interleaved: bool = True  # If not, our row does not wait for those of the rivals.


def _targets(workload: str, device: str, cache: str) -> Iterator[_Limit | _Race]:
    on_cpu = device == "cpu"
    if on_cpu:
        for name in ("tensorlift", "tensorlift-safetensors", "tensorlift-get"):
            rivals = [peer for peer, loader in LOADERS.items() if loader.is_rival_of(LOADERS[name])]
            yield _Race(name, rivals, 1, "the fastest peer that reads its data")
    if cache == "cold":
        if workload == ("large" if on_cpu else "llama"):
            yield _Limit("tensorlift", "of_ceiling", "at least", 0.95)
    elif workload == "small":
        yield _Race("tensorlift", ["torch"], 15)
        if on_cpu:
            yield _Race("tensorlift-get", ["safetensors-get"], _LEVEL)
            yield _Race("tensorlift-get-pt", ["safetensors-get"], _LEVEL)
    elif workload == "large":
        yield _Race("tensorlift-bf16", ["tensorlift"], 0.8)
        if on_cpu:
            yield _Limit("tensorlift", "of_ceiling", "at least", 0.9)
            yield _Race("tensorlift", ["safetensors-pread"], 1)
            yield _Race("tensorlift-mmap", ["safetensors-mmap"], _LEVEL)
    elif workload == "llama" and not on_cpu:
        peers = [name for name, loader in LOADERS.items() if not loader.is_ours]
        yield _Race("tensorlift", ["torch"], 25)
        yield _Race("tensorlift-safetensors", peers, 1.5, "the fastest peer", interleaved=False)
        for loader, share in (("tensorlift", 0.65), ("tensorlift-safetensors", 0.75)):
            yield _Limit(loader, "of_ceiling", "at least", share)
            yield _Limit(loader, "extra_rss_mib", "under", 96)
            yield _Limit(loader, "extra_device_mib", "at most", 0)
            yield _Limit(f"{loader}-second", "of_ceiling", "at least", 0.85)


def comparisons(workload: str, device: str, cache: str) -> Iterator[Comparison]:
    """The pairs of rows whose times decide the targets of a table."""
    for target in _targets(workload, device, cache):
        if isinstance(target, _Limit):
            if target.figure == "of_ceiling":
                yield Comparison(target.loader, CEILING, target.bound)
        elif target.interleaved:
            yield from (Comparison(target.loader, rival, target.bound) for rival in target.rivals)


def _verdict(target: _Limit | _Race, title: str, rows: dict[str, Row]) -> dict[str, Any]:
    title = f"{title}, {target.loader}"
    row = rows.get(target.loader, {})
    if isinstance(target, _Limit):
        title = f"{title}: {_FIGURES[target.figure]}"
        return verdict_of(title, row.get(target.figure), target.relation, target.bound)
    times = (rows.get(name, {}).get("seconds") for name in target.rivals)
    ours, best = row.get("seconds"), min(filter(None, times), default=None)
    title = f"{title}: times {target.against or target.rivals[0]}"
    return verdict_of(title, ours and best and best / ours, "at least", target.bound)


def judge(rows: list[Row]) -> list[dict[str, Any]]:
    """A verdict on each target of the tables that `rows` come from."""
    tables: dict[tuple[str, str, str], dict[str, Row]] = {}
    for row in rows:
        tables.setdefault((row["workload"], row["device"], row["cache"]), {})[row["loader"]] = row
    verdicts = [
        _verdict(target, "{} to {}, {}".format(*case), found)
        for case, found in tables.items()
        for target in _targets(*case)
    ]
    if ("many", "cpu", "warm") in tables:
        small, many = (
            tables.get((name, "cpu", "warm"), {}).get("tensorlift", {}).get("us_per_tensor")
            for name in ("small", "many")
        )
        growth = small and many and many / small
        title = "many to cpu: time per tensor over small's"
        verdicts.append(verdict_of(title, growth, "at most", _FLAT))
    return verdicts


def section(verdicts: list[dict[str, Any]], scale: float) -> str:
    lines = (
        [
            verdict["target"],
            "" if verdict["measured"] is None else f"{verdict['measured']:.3g}",
            f"{verdict['relation']} {verdict['bound']}",
            {True: "met", False: "**missed**", None: "not measured"}[verdict["met"]],
        ]
        for verdict in verdicts
    )
    caveat = f"They are set for the full size, and this run was at scale {scale:g}.\n\n"
    header = ["Target", "Measured", "Wanted", "Verdict"]
    return f"## Targets\n\n{'' if scale == 1 else caveat}{table(header, lines)}"
