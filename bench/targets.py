"""tensorlift's performance targets, judged against the figures of one run."""

import operator
from typing import Any

from report import Row, table

# "Flat" leaves room for noise and for the processor's caches; quadratic work would show as 10.
_FLAT = 1.5
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_FORMATS = {"tensorlift": ".pt with checksums", "tensorlift-safetensors": "safetensors"}


def verdict_of(target: str, measured: float | None, relation: str, bound: float) -> dict[str, Any]:
    return {
        "target": target,
        "measured": measured,
        "relation": relation,
        "bound": bound,
        "met": None if measured is None else _RELATIONS[relation](measured, bound),
    }


def judge(rows: list[Row]) -> list[dict[str, Any]]:
    def figure(workload: str, device: str, cache: str, loader: str, key: str) -> float | None:
        wanted = (workload, device, cache, loader)
        found = (r for r in rows if (r["workload"], r["device"], r["cache"], r["loader"]) == wanted)
        return next(found, {}).get(key)

    def on_cpu(workload: str, key: str) -> float | None:
        return figure(workload, "cpu", "warm", "tensorlift", key)

    small, many = on_cpu("small", "us_per_tensor"), on_cpu("many", "us_per_tensor")
    growth = many / small if small and many else None
    verdicts = [
        verdict_of(
            "large to cpu, warm: times torch.load", on_cpu("large", "speedup"), "at least", 4
        ),
        verdict_of(
            "small to cpu, warm: times torch.load", on_cpu("small", "speedup"), "at least", 10
        ),
        verdict_of("many to cpu, warm: time per tensor over small's", growth, "at most", _FLAT),
    ]
    for gpu in sorted({row["device"] for row in rows} - {"cpu"}):
        for loader, label in _FORMATS.items():
            for cache, share in (("warm", 0.5 if loader == "tensorlift" else 0.6), ("cold", 0.9)):
                for key, what, relation, bound in (
                    ("of_ceiling", "share of the ceiling", "at least", share),
                    ("extra_rss_mib", "extra RSS, MiB", "under", 96),
                    ("extra_device_mib", "extra device memory, MiB", "at most", 0),
                ):
                    target = f"llama to {gpu}, {cache}, {label}: {what}"
                    measured = figure("llama", gpu, cache, loader, key)
                    verdicts.append(verdict_of(target, measured, relation, bound))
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
