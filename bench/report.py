"""Turns results into figures, and figures into Markdown."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from machine import MIB
from measure import Result
from trial import CEILING, Case

Row = dict[str, Any]  # One loader in one case, as written to the JSON file.

LEGEND = """\
Times are medians, each run in a fresh process and checked. `torch` is `torch.load`; `tensorlift`
verifies checksums. Extra RSS is the growth of peak resident memory, mapped file pages included,
less the tensors when they are on the CPU. Extra device memory is the peak beyond the tensors, in
and outside torch's allocator, from one more run that is not timed."""

_COLUMNS = {
    "seconds": ("Time, s", "{:.3f}"),
    "spread": ("Spread", "{:.0%}"),
    "gb_per_second": ("GB/s", "{:.2f}"),
    "us_per_tensor": ("µs per tensor", "{:.1f}"),
    "speedup": ("vs torch.load", "{:.2f}x"),
    "of_ceiling": ("Of ceiling", "{:.1%}"),
    "extra_rss_mib": ("Extra RSS, MiB", "{:.1f}"),
    "extra_device_mib": ("Extra device, MiB", "{:.1f}"),
}


def table(header: list[str], lines: Iterable[Iterable[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |"
        for line in (header, ["---"] * len(header), *lines)
    )


def _figures(case: Case, name: str, results: dict[str, Result]) -> dict[str, float]:
    result = results[name]
    times = [sample.seconds for sample in result.samples]
    figures = {
        "seconds": result.seconds,
        "gb_per_second": case.workload.data_bytes / result.seconds / 1e9,
    }
    if len(times) > 1:
        figures["spread"] = (max(times) - min(times)) / result.seconds
    for key, other in (("speedup", "torch"), ("of_ceiling", CEILING)):
        if other in results and not results[other].problem:
            figures[key] = results[other].seconds / result.seconds
    if name == CEILING:
        return figures
    figures["extra_rss_mib"] = round(result.extra_rss_bytes / MIB * 10) / 10
    if case.workload.name in ("small", "many"):
        figures["us_per_tensor"] = result.seconds / case.workload.tensors * 1e6
    if result.extra_device_bytes is not None:
        figures["extra_device_mib"] = result.extra_device_bytes / MIB
    return figures


def rows(case: Case, results: dict[str, Result]) -> list[Row]:
    return [
        {
            "workload": case.workload.name,
            "device": case.device,
            "cache": case.cache,
            "loader": name,
            "format": case.loader(name).format,
            **({} if result.problem else _figures(case, name, results)),
            **asdict(result),
        }
        for name, result in results.items()
    ]


def _notes(row: Row) -> Iterable[str]:
    if row["tried"]:
        yield "tried " + "; ".join(
            f"{setting}: {outcome if isinstance(outcome, str) else f'{outcome:.3f} s'}"
            for setting, outcome in row["tried"].items()
        )
    wanted = 1 if row["cache"] == "warm" else 0
    cached = [sample["cached_fraction"] for sample in row["samples"]]
    worst = max(cached, key=lambda fraction: abs(fraction - wanted), default=wanted)
    if abs(worst - wanted) > 0.01:
        yield f"**was not {row['cache']}**: {worst:.0%} of its file was in the page cache"
    if late := {module for sample in row["samples"] for module in sample["late_imports"]}:
        yield f"imported while timed: {', '.join(sorted(late))}"


def section(case: Case, case_rows: list[Row]) -> str:
    workload = case.workload
    columns = {key: c for key, c in _COLUMNS.items() if any(key in row for row in case_rows)}
    lines = (
        [
            row["loader"],
            "" if row["loader"] == CEILING else row["format"],
            *(form.format(row[key]) if key in row else "" for key, (_, form) in columns.items()),
            f"**{row['problem']}**" if row["problem"] else row["setting"],
        ]
        for row in case_rows
    )
    parts = [
        f"## {workload.name} to {case.device}, {case.cache}: "
        f"{workload.tensors:,} tensors, {workload.data_bytes / 1e9:.3g} GB",
        table(["Loader", "Format", *(title for title, _ in columns.values()), "Setting"], lines),
        "\n".join(f"- {row['loader']} {note}" for row in case_rows for note in _notes(row)),
    ]
    return "\n\n".join(filter(None, parts))
