"""Benchmarks the native engine: into a device that discards its data, and into each back end.

Run scripts/test first, which builds the programs. Prints Markdown. If a program fails or
the run is interrupted, it reports the rest, and exits with 1.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ceilings
import interrupt
import machine
import report
import targets
import workloads

BUILD = Path(__file__).parent.parent / "build"
CEILING = "ceiling"


def _rate_of(*command: str | Path) -> float:
    return float(json.loads(subprocess.check_output(command))["bytes_per_second"])


def _plain_reads(path: str, setting: dict[str, int]) -> float:
    read = ceilings.into_slots(path, "discard", **setting)
    start = time.perf_counter()
    read()
    return Path(path).stat().st_size / (time.perf_counter() - start)


def _cases(
    args: argparse.Namespace, files: dict[str, str], is_fp32: bool
) -> dict[str, tuple[str, Callable[[], float]]]:
    """By title: the file that a case reads, and what measures it."""
    flat, discard = files["safetensors"], args.build / "bench" / "discard"
    cases = {
        f"{CEILING} {number}": (flat, partial(_plain_reads, flat, setting))
        for number, setting in enumerate(ceilings.INTO_SLOTS[args.cache])
    }
    for form, path in files.items():
        cases[f"discard, {form}"] = path, partial(_rate_of, discard, path)
        if is_fp32:
            cases[f"discard, {form} to bfloat16"] = (
                path,
                partial(_rate_of, discard, path, "bfloat16"),
            )
    for device in args.devices:
        load = (args.build / "tensorlift", "load", flat, "--device", device, "--json")
        cases[device] = flat, partial(_rate_of, *load)
    return cases


def _sample(
    cases: dict[str, tuple[str, Callable[[], float]]], cache: str, repeats: int
) -> tuple[dict[str, list[float]], list[str]]:
    """The rates of each case that ran, and what went wrong."""
    samples: dict[str, list[float]] = {title: [] for title in cases}
    errors = []
    try:
        for title, (path, measure) in [*cases.items()] * repeats:
            if title not in samples:
                continue
            machine.set_cache(path, cache)
            try:
                samples[title].append(measure())
            except subprocess.CalledProcessError as error:
                errors.append(f"{title} failed with exit status {error.returncode}")
                del samples[title]
    except KeyboardInterrupt:
        errors.append("interrupted")
    return {title: rates for title, rates in samples.items() if rates}, errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--devices", nargs="*", default=[], help="native devices to add, such as cuda vulkan")
    add("--workload", choices=workloads.WORKLOADS, default="large")
    add("--cache", choices=["warm", "cold"], default="warm")
    add("--repeats", type=int, default=5)
    add("--scale", type=float, default=1)
    add("--dir", type=Path, default=workloads.FOLDER, help="keeps the checkpoints")
    add("--build", type=Path, default=BUILD / "main", help="holds the programs")
    args = parser.parse_args()
    interrupt.on_sigterm()
    workload = workloads.prepare(args.workload, args.scale, args.dir)
    cases = _cases(args, workload.files, args.workload != "llama")
    for path in workload.files.values():
        machine.evict(path)  # Pages left by writing a file are laid out differently.
    samples, errors = _sample(cases, args.cache, args.repeats)
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    if not samples:
        return 1
    rates = {title: statistics.median(each) for title, each in samples.items()}
    rates[CEILING] = max(rates.pop(title) for title in samples if title.startswith(CEILING))
    lines = [
        [title, f"{rate / 1e9:.2f}", f"{rate / rates[CEILING]:.0%}"]
        for title, rate in rates.items()
    ]
    print(f"## {workload.name}, {args.cache}: {workload.data_bytes / 1e9:.3g} GB\n")
    print(report.table(["Into", "GB/s read", "Of ceiling"], lines), end="\n\n")

    def ratio(first: str, second: str) -> float | None:
        return rates[first] / rates[second] if {first, second} <= rates.keys() else None

    verdicts = [("Vulkan: share of CUDA's rate", ratio("vulkan", "cuda"), 0.7)]
    for form in workload.files:
        plain = f"discard, {form}"
        verdicts.append(
            (
                f"{form} to bfloat16: share of the plain rate",
                ratio(f"{plain} to bfloat16", plain),
                0.8,
            )
        )
        if args.cache == "cold":
            verdicts.append((f"{form}, cold: share of the ceiling", ratio(plain, CEILING), 0.95))
    judged = [targets.verdict_of(name, value, "at least", bound) for name, value, bound in verdicts]
    print(targets.section(judged, args.scale))
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
