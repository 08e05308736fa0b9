"""Benchmarks tensorlift beside torch.load, other loaders and the hardware's ceilings.

Prints Markdown on stdout, a row at a time. Exits with 1 if tensorlift fails or returns a wrong
result; a missed target or a failed peer is only reported. Interrupted, it reports what it has.
"""

import argparse
import json
import math
import platform
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path

import interrupt
import machine
import report
import targets
import torch
import workloads
from loaders import LOADERS
from measure import Effort, Result, measure, version
from trial import Case

_REPEATS = 3
_CLOSE_REPEATS = 7
_CLOSE_ALLOWANCES = 4


def device_argument(text: str) -> str:
    """The name as torch prints it for a tensor."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = "cuda:0" if text == "cuda" else text
    if name not in ("cpu", *gpus):
        raise argparse.ArgumentTypeError(f"no {text} here; found {', '.join(['cpu', *gpus])}")
    return name


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=workloads.WORKLOADS,
        help="default: large and small, and llama (13 GB of files) with a GPU",
    )
    add(
        "--devices",
        nargs="+",
        type=device_argument,
        help="cpu, cuda or cuda:N (default: cpu and a GPU)",
    )
    add(
        "--loaders",
        nargs="+",
        choices=LOADERS,
        metavar="LOADER",
        help="from %(choices)s (default: all; cold to the CPU, those in a target)",
    )
    add(
        "--cache",
        nargs="+",
        choices=["warm", "cold"],
        help="default: warm, and cold too for large on the CPU and llama on a GPU",
    )
    add(
        "--repeats",
        type=int,
        help=f"timed runs of a loader (default: {_REPEATS}, or {_CLOSE_REPEATS} near a target)",
    )
    add(
        "--allowance",
        type=float,
        default=2,
        metavar="SECONDS",
        help="stop repeating a loader whose runs add up to this, or to "
        f"{_CLOSE_ALLOWANCES} times this near a target (default: %(default)s)",
    )
    add(
        "--dir",
        type=Path,
        default=workloads.FOLDER,
        help="keeps the checkpoints, and so picks the disk (default: build/bench-data)",
    )
    add(
        "--recycle-memory",
        action=argparse.BooleanOptionalAction,
        default=machine.has_balloon(),
        help="touch and free RAM just before each CPU load (default: if the machine has a balloon)",
    )
    add("--scale", type=float, default=1, help="multiplies each workload's size (default: 1)")
    add("--timeout", type=float, default=300, help="seconds for one process (default: 300)")
    add("--json", type=Path, metavar="OUT", help="also write every figure and sample here")
    args = parser.parse_args()
    for name in ("repeats", "allowance", "scale", "timeout"):
        if getattr(args, name) is not None and not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    args.devices = args.devices or (["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"])
    return args


def _tables(args: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    """The workload, device and cache of each table."""
    for name, device in product(args.workloads or ["large", "small", "llama"], args.devices):
        if name == "llama" and device == "cpu" and not args.workloads:
            continue
        is_judged_cold = name == ("large" if device == "cpu" else "llama")
        for cache in args.cache or (["warm", "cold"] if is_judged_cold else ["warm"]):
            yield name, device, cache


def _rows(case: Case, args: argparse.Namespace) -> Iterator[report.Row]:
    """Measures one table, and prints each row as it yields it."""
    comparisons = list(targets.comparisons(case.workload.name, case.device, case.cache))
    loaders = args.loaders or list(LOADERS)
    if (case.device, case.cache) == ("cpu", "cold") and not args.loaders:
        compared = {name for c in comparisons for name in (c.loader, c.other)}
        loaders = [name for name in loaders if name in compared]
    if case.device == "cpu":
        loaders = [n for n in loaders if not (LOADERS[n].is_ours and LOADERS[n].needs_gpu)]
    efforts = (
        Effort(args.repeats or _REPEATS, args.allowance),
        Effort(args.repeats or _CLOSE_REPEATS, args.allowance * _CLOSE_ALLOWANCES),
    )
    results: dict[str, Result] = {}
    rows = []
    print(f"\n{report.heading(case)}", flush=True)
    for finished in measure(case, loaders, comparisons, efforts, args.timeout):
        results |= finished
        for name in finished:
            rows.append(report.row(case, name, results))
            print(report.line(case, rows[-1]), flush=True)
            yield rows[-1]
    if notes := report.notes(rows):
        print(notes, flush=True)


def main() -> int:
    started = time.monotonic()
    interrupt.on_sigterm()
    args = _arguments()
    args.dir.mkdir(parents=True, exist_ok=True)
    hardware = machine.describe(args.dir, args.devices)
    packages = (LOADERS[name].package for name in args.loaders or LOADERS)
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {p: version(p) or "not installed" for p in packages if p not in versions}
    rows: list[report.Row] = []
    prepared: dict[str, workloads.Workload] = {}
    record = {
        "hardware": hardware,
        "versions": versions,
        "scale": args.scale,
        "repeats": args.repeats,
        "allowance": args.allowance,
        "recycle_memory": args.recycle_memory,
        "results": rows,
    }

    def save() -> None:
        if args.json:
            record["workloads"] = list(map(asdict, prepared.values()))
            args.json.write_text(json.dumps(record | {"targets": targets.judge(rows)}, indent=1))

    save()  # A bad path fails now, and saving after each row keeps what a killed run found.
    facts = hardware | versions | {"Scale": f"{args.scale:g}"}
    facts["Memory recycled before each CPU load"] = "yes" if args.recycle_memory else "no"
    print("# tensorlift benchmark", report.table(["Set-up", ""], facts.items()), sep="\n\n")
    print(f"\n{report.LEGEND}", flush=True)
    errors = []
    try:
        for name, device, cache in _tables(args):
            prepared[name] = workloads.prepare(name, args.scale, args.dir)
            for row in _rows(Case(prepared[name], device, cache, args.recycle_memory), args):
                rows.append(row)
                save()
    except KeyboardInterrupt:
        errors.append("interrupted")
    print(f"\n{targets.section(targets.judge(rows), args.scale)}")
    print(f"\nThe run took {time.monotonic() - started:.0f} s.")

    ours = [name for name, loader in LOADERS.items() if loader.is_ours]
    failures = [row for row in rows if row["problem"] and row["loader"] in ours]
    errors += map("{loader}, {workload} to {device}, {cache}: {problem}".format_map, failures)
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
