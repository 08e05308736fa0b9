"""Runs an application's main.py once, and gathers what it told `probe` and the RAM it took."""

import dataclasses
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy
from application import Application
from kinds import MISUSE_LOG, Kind

_SAMPLE_SECONDS = 0.002
_HANG_SECONDS = 1800


class CheckError(Exception):
    """An application failed, or did not do what is asked of it."""


@dataclasses.dataclass
class Run:
    outputs: list[dict[str, Any]]
    model_bytes: int  # Of the largest module that was checked to be on the device.
    extra_bytes: int | None  # The most that anonymous RAM rose during a load, if the kind shows it.
    peak_bytes: int | None  # The most that the device held, in a case that has a budget.


def run(app: Application, case: str, kind: Kind, way: str) -> Run:
    with tempfile.TemporaryDirectory(prefix="tensorlift-apps-") as folder:
        results = Path(folder)
        environment = app.environment(case, kind, way, results)
        samples = _sample(app.command(case, kind, way), environment, results)
        if (results / MISUSE_LOG).exists():
            raise CheckError(f"the CUDA driver was misused:\n{(results / MISUSE_LOG).read_text()}")
        peaks = _events(results, "peaks", "bounded") if case in app.budgets else []
        outputs = _events(results, "outputs", "output")
        for output in outputs:
            if "array" in output:
                output["value"] = numpy.load(results / output["array"])
        rise = max(_rise(samples, **load) for load in _events(results, "loads", "loading"))
        return Run(
            outputs,
            max(placed["size_bytes"] for placed in _events(results, "placed", "check_placed")),
            rise if kind.shows_host_ram else None,
            max((peak["size_bytes"] for peak in peaks), default=None),
        )


def _sample(
    command: list[str | Path], environment: dict[str, str], folder: Path
) -> list[tuple[float, int]]:
    """Runs `command` to its end. Returns its anonymous RAM over time."""
    samples = []
    deadline = time.monotonic() + _HANG_SECONDS
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, cwd=folder, stdout=file, stderr=file) as child,
    ):
        while child.poll() is None:
            samples.append((time.monotonic(), _anonymous_bytes(child.pid)))
            if time.monotonic() > deadline:
                child.kill()
            time.sleep(_SAMPLE_SECONDS)
    if child.returncode:
        said = log.read_text(errors="replace")
        raise CheckError(f"the run ended with {child.returncode}:\n{said}")
    return samples


def _anonymous_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon:"))


def _events(results: Path, event: str, function: str) -> list[dict[str, Any]]:
    path = results / f"{event}.jsonl"
    if not path.exists():
        raise CheckError(f"main.py never called probe.{function}")
    return [json.loads(line) for line in path.read_text().splitlines()]


def _rise(samples: list[tuple[float, int]], start: float, end: float) -> int:
    during = [size for moment, size in samples if start <= moment <= end]
    return max(during) - during[0]


def compare(got: Run, plain: Run) -> None:
    names, plain_names = ([output["name"] for output in run.outputs] for run in (got, plain))
    if names != plain_names:
        raise CheckError(f"the outputs are {names}, but the plain run's are {plain_names}")
    for output, expected in zip(got.outputs, plain.outputs, strict=True):
        if difference := _difference(output["value"], expected["value"], expected.get("tolerance")):
            raise CheckError(f"{output['name']} differs from the plain run's: {difference}")


def compare_bits(got: Run, resident: Run) -> None:
    """For runs that `compare` has found to have the same outputs, of the same shapes."""
    for output, expected in zip(got.outputs, resident.outputs, strict=True):
        if "array" in output and output["value"].tobytes() != expected["value"].tobytes():
            gap = numpy.abs(output["value"] - expected["value"]).max()
            raise CheckError(f"{output['name']} differs from the resident run's, by up to {gap:g}")


def _difference(got: Any, expected: Any, tolerance: float | None) -> str | None:
    if not isinstance(expected, numpy.ndarray):
        return None if got == expected else f"{got!r}, not {expected!r}"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind != "f":
        return None if numpy.array_equal(got, expected) else f"{got}, not {expected}"
    allowed = tolerance * numpy.abs(expected[numpy.isfinite(expected)]).max(initial=0)
    wrong = ~numpy.isclose(got, expected, rtol=0, atol=allowed)  # A NaN is close to nothing.
    if wrong.any():
        return f"by up to {numpy.abs(got - expected)[wrong].max():g}, where {allowed:g} is allowed"
    return None
