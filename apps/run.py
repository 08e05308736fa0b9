"""Runs real applications under `python -m tensorlift`, and compares each with a plain CPU run.

They run on test devices, and on CUDA too where there is a GPU. The table gives the most that
anonymous RAM rose while each loaded its model, the move to the device included. A second table has
the cases that stream their weights, with the most that the device held.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

import application
import measure
import torch
from application import MIB, PLAIN, RUNNER, STREAM_WEIGHTS
from kinds import CPU, KINDS, Kind

LARGE_MODEL_BYTES = 2048 * MIB
COLUMNS = ("Application", "Device", "Model, MiB", "Plain, MiB", "tensorlift, MiB")
STREAMED_COLUMNS = (
    *("Application", "Device", "Way", "Model, MiB", "Budget, MiB", "Peak, MiB"),
    *("Resident peak, MiB", "RAM, MiB", "Seconds"),
)


def mib(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else f"{size_bytes / MIB:.0f}"


@contextlib.contextmanager
def naming(kind: Kind, way: str) -> Iterator[None]:
    try:
        yield
    except measure.CheckError as error:
        raise measure.CheckError(f"{kind.name}, {way}: {error}") from None


def check_large(run: measure.Run, limit: int) -> None:
    if run.model_bytes < LARGE_MODEL_BYTES:
        raise measure.CheckError(f"a model of {run.model_bytes // MIB} MiB is not large")
    if run.extra_bytes is not None and run.extra_bytes >= limit * MIB:
        taken = run.extra_bytes // MIB
        raise measure.CheckError(f"the load took {taken} MiB of RAM; it must take under {limit}")


def check_budget(run: measure.Run, budget: application.Budget) -> None:
    if 2 * budget.weights_bytes > run.model_bytes:
        raise measure.CheckError(
            f"the budget is over half of {mib(run.model_bytes)} MiB of weights"
        )
    if run.peak_bytes > budget.capacity_bytes:
        raise measure.CheckError(
            f"the device held {run.peak_bytes / MIB:.1f} MiB, for a budget of "
            f"{budget.weights_mib} and {budget.activations_mib} for activations"
        )


def checked_run(
    app: application.Application, case: str, kind: Kind, way: str, plain: measure.Run
) -> measure.Run:
    with naming(kind, way):
        run = measure.run(app, case, kind, way)
        measure.compare(run, plain)
        if case in app.large_cases and way != PLAIN:
            check_large(run, app.large_limit_mib)
        if budget := app.budget(case, way):
            check_budget(run, budget)
    return run


def check_streaming(
    app: application.Application, case: str, kind: Kind, only_way: str | None, plain: measure.Run
) -> Iterator[list[str]]:
    budget = app.budgets[case]
    resident = checked_run(app, case, kind, PLAIN, plain) if budget.is_exact else None
    for way in [only_way] if only_way in budget.ways else budget.ways:
        start = time.monotonic()
        run = checked_run(app, case, kind, way, plain)
        if resident:
            with naming(kind, way):
                measure.compare_bits(run, resident)
        sizes = (run.model_bytes, budget.weights_bytes, run.peak_bytes)
        others = (resident and resident.peak_bytes, run.extra_bytes)
        yield [kind.name, way, *map(mib, (*sizes, *others)), f"{time.monotonic() - start:.0f}"]


def check(
    app: application.Application, case: str, kinds: list[Kind], only_way: str | None
) -> Iterator[list[str]]:
    """Yields the table's cells for each run that passes."""
    app.prepare(case)
    with naming(CPU, PLAIN):
        plain = measure.run(app, case, CPU, PLAIN)
    for kind in kinds:
        if case in app.budgets:
            yield from check_streaming(app, case, kind, only_way, plain)
        else:
            run = checked_run(app, case, kind, app.way, plain)
            yield [kind.name, *map(mib, (run.model_bytes, plain.extra_bytes, run.extra_bytes))]


def parse_arguments() -> argparse.Namespace:
    names = application.names()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("apps", nargs="*", metavar="APP", help=f"of {', '.join(names)}; or all")
    parser.add_argument("--device", choices=KINDS, help="run on this kind alone")
    parser.add_argument("--case", help="run only the cases of this name")
    parser.add_argument(
        "--way", choices=[RUNNER, STREAM_WEIGHTS], help="stream in this way alone, where both can"
    )
    parser.add_argument("--large", action="store_true", help="add the models of 2 GiB or more")
    arguments = parser.parse_args()
    if unknown := set(arguments.apps) - set(names):
        parser.error(f"no application {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    arguments.jobs = [
        (app, case)
        for app in map(application.read, arguments.apps or names)
        for case in (*app.cases, *(app.large_cases if arguments.large else ()))
        if arguments.case in (None, case)
    ]
    if not arguments.jobs:
        parser.error(f"no case {arguments.case}; app.toml lists them, and some need --large")
    return arguments


def print_table(columns: tuple[str, ...], rows: list[list[str]]) -> None:
    if rows:
        print()
        for row in (columns, ["---"] * len(columns), *rows):
            print("|", " | ".join(row), "|")


def main() -> None:
    arguments = parse_arguments()
    gpu = ["cuda"] if torch.cuda.is_available() else []
    rows, streamed_rows, failed = [], [], []
    for app, case in arguments.jobs:
        title, start = f"{app.name} {case}".strip(), time.monotonic()
        kinds = [arguments.device] if arguments.device else [*app.kinds, *gpu]
        try:
            app.install()
            for cells in check(app, case, [KINDS[kind] for kind in kinds], arguments.way):
                (streamed_rows if case in app.budgets else rows).append([title, *cells])
        except (measure.CheckError, subprocess.CalledProcessError) as error:
            failed.append(title)
            print(f"{title}: FAILED: {error}", file=sys.stderr)
        else:
            print(f"{title}: passed in {time.monotonic() - start:.0f} s", file=sys.stderr)
    print_table(COLUMNS, rows)
    print_table(STREAMED_COLUMNS, streamed_rows)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
