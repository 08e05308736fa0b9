"""Benchmarks tensorlift beside torch.load, other loaders and the hardware's ceilings.

Prints Markdown on stdout and progress on stderr. Exits with 1 if tensorlift fails or returns a
wrong result; a missed target or a failed peer is only reported.
"""

import argparse
import json
import math
import platform
import sys
from dataclasses import asdict
from itertools import product
from pathlib import Path

import machine
import report
import targets
import torch
import workloads
from loaders import LOADERS
from measure import measure, version
from trial import Case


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
        help="default: all, but llama (13 GB of files) only with a GPU",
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
        default=list(LOADERS),
        metavar="LOADER",
        help="default: all of %(choices)s",
    )
    caches = ["warm", "cold"]
    add("--cache", nargs="+", choices=caches, default=caches, help="default: both")
    add("--repeats", type=int, default=3, help="timed runs of each loader (default: 3)")
    add(
        "--dir",
        type=Path,
        default=Path(__file__).parent.parent / "build" / "bench-data",
        help="keeps the checkpoints, and so picks the disk (default: build/bench-data)",
    )
    add(
        "--recycle-memory",
        action="store_true",
        help="touch and free RAM just before each CPU load: for a virtual machine with a balloon",
    )
    add("--scale", type=float, default=1, help="multiplies each workload's size (default: 1)")
    add("--timeout", type=float, default=300, help="seconds for one process (default: 300)")
    add("--json", type=Path, metavar="OUT", help="also write every figure and sample here")
    args = parser.parse_args()
    for name in ("repeats", "scale", "timeout"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    args.devices = args.devices or (["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"])
    with_gpu = any(device != "cpu" for device in args.devices)
    args.workloads = args.workloads or [n for n in workloads.WORKLOADS if n != "llama" or with_gpu]
    return args


def main() -> int:
    args = _arguments()
    args.dir.mkdir(parents=True, exist_ok=True)
    hardware = machine.describe(args.dir, args.devices)
    packages = (LOADERS[name].package for name in args.loaders)
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {p: version(p) or "not installed" for p in packages if p not in versions}
    rows: list[report.Row] = []
    record = {
        "hardware": hardware,
        "versions": versions,
        "scale": args.scale,
        "repeats": args.repeats,
        "recycle_memory": args.recycle_memory,
        "workloads": [],
        "results": rows,
    }

    def save() -> None:
        if args.json:
            args.json.write_text(json.dumps(record | {"targets": targets.judge(rows)}, indent=1))

    save()  # A bad path fails now, and saving after each case keeps what an interrupted run found.
    facts = hardware | versions | {"Repeats": str(args.repeats), "Scale": f"{args.scale:g}"}
    facts["Memory recycled before each load"] = "yes" if args.recycle_memory else "no"
    print("# tensorlift benchmark", report.table(["Set-up", ""], facts.items()), sep="\n\n")
    print(f"\n{report.LEGEND}\n", flush=True)
    for name in args.workloads:
        print(f"{name}: preparing the files in {args.dir}", file=sys.stderr)
        workload = workloads.prepare(name, args.scale, args.dir)
        record["workloads"].append(asdict(workload))
        for device, cache in product(args.devices, args.cache):
            case = Case(workload, device, cache, args.recycle_memory)
            case_rows = report.rows(case, measure(case, args.loaders, args.repeats, args.timeout))
            print(report.section(case, case_rows), end="\n\n", flush=True)
            rows += case_rows
            save()
    print(targets.section(targets.judge(rows), args.scale))

    ours = [name for name, loader in LOADERS.items() if loader.package == "tensorlift"]
    failures = [row for row in rows if row["problem"] and row["loader"] in ours]
    for row in failures:
        message = "error: {loader}, {workload} to {device}, {cache}: {problem}"
        print(message.format_map(row), file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
