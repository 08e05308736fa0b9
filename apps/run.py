"""Runs real applications under `python -m tensorlift`, and compares each with a plain CPU run.

They run on the test device, and on CUDA too where there is a GPU. The table gives the most that
anonymous RAM rose while each loaded its model, the move to the device included.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator

import application
import measure
import torch

sys.path.append(str(application.TESTS))
from support import fake

MIB = 1 << 20
LARGE_MODEL_BYTES = 2048 * MIB
LARGE_LIMIT_BYTES = 256 * MIB
COLUMNS = ("Application", "Device", "Model, MiB", "Plain, MiB", "tensorlift, MiB")


def run_on(app: application.Application, case: str, kind: str) -> measure.Run:
    if kind in ("cuda", "directml"):
        device, module = "cuda" if kind == "cuda" else "dml", ["tensorlift"]
    else:
        device, module = fake.KINDS[kind].backend, ["on_test_device", kind]
    return measure.run(app, case, device, ["-m", *module, "--device", device])


def check_large(run: measure.Run) -> None:
    if run.model_bytes < LARGE_MODEL_BYTES:
        raise measure.CheckError(f"a model of {run.model_bytes // MIB} MiB is not large")
    if run.extra_bytes >= LARGE_LIMIT_BYTES:
        taken, limit = run.extra_bytes // MIB, LARGE_LIMIT_BYTES // MIB
        raise measure.CheckError(f"the load took {taken} MiB of RAM; it must take under {limit}")


def check(app: application.Application, case: str, kinds: list[str]) -> Iterator[list[str]]:
    """Yields the table's cells for each kind of device that passes."""
    app.prepare(case)
    plain = measure.run(app, case, "cpu", [])
    for kind in kinds:
        run = run_on(app, case, kind)
        measure.compare(run, plain)
        if case in app.large_cases:
            check_large(run)
        sizes = (run.model_bytes, plain.extra_bytes, run.extra_bytes)
        yield [kind, *(f"{size / MIB:.0f}" for size in sizes)]


def parse_arguments() -> argparse.Namespace:
    names = application.names()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("apps", nargs="*", metavar="APP", help=f"of {', '.join(names)}; or all")
    parser.add_argument("--device", choices=[*fake.KINDS, "cuda"], help="run on this kind alone")
    parser.add_argument("--case", help="run only the cases of this name")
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


def main() -> None:
    arguments = parse_arguments()
    gpu = ["cuda"] if torch.cuda.is_available() else []
    rows, failed = [], []
    for app, case in arguments.jobs:
        title, start = f"{app.name} {case}".strip(), time.monotonic()
        kinds = [arguments.device] if arguments.device else [*app.kinds, *gpu]
        try:
            app.install()
            for cells in check(app, case, kinds):
                rows.append([title, *cells])
        except (measure.CheckError, subprocess.CalledProcessError) as error:
            failed.append(title)
            print(f"{title}: FAILED: {error}", file=sys.stderr)
        else:
            print(f"{title}: passed in {time.monotonic() - start:.0f} s", file=sys.stderr)
    for row in (COLUMNS, ["---"] * len(COLUMNS), *rows):
        print("|", " | ".join(row), "|")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
