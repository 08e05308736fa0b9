"""Turns results into figures, and figures into Markdown."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from machine import MIB
from measure import Result
from trial import CEILING, Case

Row = dict[str, Any]  # One loader in one case, as written to the JSON file.

LEGEND = """\
Times are medians. Each run has a new process, and each loader's result is checked once. `torch` is
`torch.load`; `tensorlift` verifies checksums; `get` is `safe_open`, then `get_tensor` on each name.
Extra RSS is the growth of peak resident memory, mapped file pages included, less the tensors when
they are on the CPU. Extra device memory is the peak beyond the tensors, in and outside torch's
allocator, from one more run that is not timed, and that slow peers and cold tables go without."""

_COLUMNS = {
    "seconds": ("Time, s", "{:.3f}"),
    "runs": ("Runs", "{}"),
    "spread": ("Spread", "{:.0%}"),
    "gb_per_second": ("GB/s", "{:.2f}"),
    "us_per_tensor": ("µs per tensor", "{:.1f}"),
    "speedup": ("vs torch.load", "{:.2f}x"),
    "of_ceiling": ("Of ceiling", "{:.1%}"),
    "extra_rss_mib": ("Extra RSS, MiB", "{:.1f}"),
    "extra_device_mib": ("Extra device, MiB", "{:.1f}"),
}


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def table(header: list[str], lines: Iterable[Iterable[str]]) -> str:
    return "\n".join(map(_line, (header, ["---"] * len(header), *lines)))


def _columns(case: Case) -> dict[str, tuple[str, str]]:
    applies = {
        "us_per_tensor": case.workload.name in ("small", "many"),
        "extra_device_mib": case.watches_device,
    }
    return {key: column for key, column in _COLUMNS.items() if applies.get(key, True)}


def _figures(case: Case, name: str, results: dict[str, Result]) -> dict[str, float]:
    result = results[name]
    times = [sample.seconds for sample in result.samples]
    figures = {
        "seconds": result.seconds,
        "runs": len(times),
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
    if "us_per_tensor" in _columns(case):
        figures["us_per_tensor"] = result.seconds / case.workload.tensors * 1e6
    if result.extra_device_bytes is not None:
        figures["extra_device_mib"] = result.extra_device_bytes / MIB
    return figures


def row(case: Case, name: str, results: dict[str, Result]) -> Row:
    return {
        "workload": case.workload.name,
        "device": case.device,
        "cache": case.cache,
        "loader": name,
        "format": case.loader(name).format,
        **({} if results[name].problem else _figures(case, name, results)),
        **asdict(results[name]),
    }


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


def heading(case: Case) -> str:
    """A table's title and header, for its lines to follow one at a time."""
    workload = case.workload
    titles = (title for title, _ in _columns(case).values())
    return (
        f"## {workload.name} to {case.device}, {case.cache}: "
        f"{workload.tensors:,} tensors, {workload.data_bytes / 1e9:.3g} GB\n\n"
    ) + table(["Loader", "Format", *titles, "Setting"], [])


def line(case: Case, row: Row) -> str:
    columns = _columns(case).items()
    return _line(
        [
            row["loader"],
            "" if row["loader"] == CEILING else row["format"],
            *(form.format(row[key]) if key in row else "" for key, (_, form) in columns),
            f"**{row['problem']}**" if row["problem"] else row["setting"],
        ]
    )


def notes(rows: list[Row]) -> str:
    return "".join(f"\n- {row['loader']} {note}" for row in rows for note in _notes(row))
