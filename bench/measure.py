"""Runs the trials of one case: picks each loader's best setting, then interleaves the repeats."""

import importlib.metadata
import statistics
import sys
from dataclasses import dataclass, field

import machine
import trial
from trial import CEILING, Case, Sample, TrialError


@dataclass
class Result:
    """One loader in one case. With a `problem`, it has no figures."""

    setting: str = ""
    problem: str = ""
    tried: dict[str, float | str] = field(default_factory=dict)  # Seconds, or what went wrong.
    samples: list[Sample] = field(default_factory=list)
    extra_device_bytes: int | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(sample.seconds for sample in self.samples)

    @property
    def extra_rss_bytes(self) -> float:
        return statistics.median(sample.extra_rss_bytes for sample in self.samples)


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _choose_setting(case: Case, name: str, timeout: float) -> Result:
    """The runs that choose are not counted later, since the best of several is a lucky one."""
    loader = case.loader(name)
    if version(loader.package) is None:
        return Result(problem="not installed")
    if loader.needs_gpu and case.device == "cpu":
        return Result(problem="loads only to a GPU")
    if len(loader.settings) == 1:
        return Result(setting=next(iter(loader.settings)))
    times, errors = {}, {}
    for setting in loader.settings:
        try:
            times[setting] = trial.run(case, name, setting, timeout).seconds
        except TrialError as error:
            errors[setting] = str(error)
    if not times:
        return Result(problem="failed with every setting", tried=errors)
    return Result(setting=min(times, key=times.__getitem__), tried=times | errors)


def measure(case: Case, loaders: list[str], repeats: int, timeout: float) -> dict[str, Result]:
    def announce(step: str) -> None:
        print(f"{case.workload.name}, {case.device}, {case.cache}: {step}", file=sys.stderr)

    def attempt(name: str, watch_device: bool = False) -> None:
        result = results[name]
        if result.problem:
            return
        try:
            sample = trial.run(case, name, result.setting, timeout, watch_device)
        except TrialError as error:
            result.problem = str(error)
            return
        if watch_device:
            result.extra_device_bytes = sample.extra_device_bytes
        else:
            result.samples.append(sample)

    # Pages left by writing a file can be laid out differently from those left by reading it.
    for path in case.workload.files.values():
        machine.evict(path)
    announce("choosing settings")
    names = [*loaders, CEILING]
    results = {name: _choose_setting(case, name, timeout) for name in names}
    for repeat in range(repeats):
        announce(f"repeat {repeat + 1} of {repeats}")
        # Rotated, so that no loader always runs at the same point of a round.
        first = repeat * len(names) // repeats
        for name in names[first:] + names[:first]:
            attempt(name)
    if case.device != "cpu":
        announce("watching device memory")
        for name in loaders:
            attempt(name, watch_device=True)
    return results
