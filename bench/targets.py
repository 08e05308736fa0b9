"""tensorlift's performance targets, judged against the figures of one run."""

import operator
from typing import Any

from loaders import LOADERS
from report import Row, table

# "Flat" leaves room for noise and for the processor's caches; quadratic work would show as 10.
_FLAT = 1.5
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_LEVEL = 0.95  # Two loaders that are level differ by their noise.
_PEERS = [name for name, loader in LOADERS.items() if loader.package != "tensorlift"]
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


def judge(rows: list[Row]) -> list[dict[str, Any]]:
    found = {(r["workload"], r["device"], r["cache"], r["loader"]): r for r in rows}
    verdicts = []

    def hold(case: tuple[str, ...], loader: str, key: str, relation: str, bound: float) -> None:
        target = f"{case[0]} to {case[1]}, {case[2]}, {loader}: {_FIGURES[key]}"
        measured = found.get((*case, loader), {}).get(key)
        verdicts.append(verdict_of(target, measured, relation, bound))

    def race(case: tuple[str, ...], loader: str, rivals: list[str], bound: float) -> None:
        ours, *theirs = (found.get((*case, name), {}).get("seconds") for name in (loader, *rivals))
        best = min(filter(None, theirs), default=None)
        against = rivals[0] if len(rivals) == 1 else "the fastest peer"
        target = f"{case[0]} to {case[1]}, {case[2]}, {loader}: times {against}"
        verdicts.append(verdict_of(target, ours and best and best / ours, "at least", bound))

    large = ("large", "cpu", "warm")
    race(large, "tensorlift", ["torch"], 5)
    race(large, "tensorlift", ["safetensors-pread"], 1)
    race(large, "tensorlift-mmap", ["safetensors-mmap"], _LEVEL)
    small, many = (
        found.get((n, "cpu", "warm", "tensorlift"), {}).get("us_per_tensor")
        for n in ("small", "many")
    )
    growth = many / small if small and many else None
    verdicts.append(
        verdict_of("many to cpu: time per tensor over small's", growth, "at most", _FLAT)
    )
    for device in sorted({"cpu", *(row["device"] for row in rows)}):
        race(("small", device, "warm"), "tensorlift", ["torch"], 15)
        race(("large", device, "warm"), "tensorlift-bf16", ["tensorlift"], 0.8)
        hold(
            ("large" if device == "cpu" else "llama", device, "cold"),
            "tensorlift",
            "of_ceiling",
            "at least",
            0.95,
        )
        if device == "cpu":
            continue
        warm = ("llama", device, "warm")
        race(warm, "tensorlift", ["torch"], 25)
        race(warm, "tensorlift-safetensors", _PEERS, 1.5)
        for loader, share in (("tensorlift", 0.65), ("tensorlift-safetensors", 0.75)):
            hold(warm, loader, "of_ceiling", "at least", share)
            hold(warm, loader, "extra_rss_mib", "under", 96)
            hold(warm, loader, "extra_device_mib", "at most", 0)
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
