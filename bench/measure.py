"""Decides which trials of one case to run, and in what order."""

import importlib.metadata
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import machine
import trial
from trial import CEILING, Case, Sample, Trial, TrialError

# A setting is abandoned once it has taken this many times as long as the loader's best.
_HOPELESS = 1.5
# A peer within this factor of our time for the same job may decide a target.
_CLOSE = 1.25


@dataclass(frozen=True)
class Effort:
    """How often to run a loader: `repeats` times, or until its runs add up to `seconds`."""

    repeats: int
    seconds: float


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


class _Runner:
    """Runs the trials of one loader, and keeps their result."""

    def __init__(self, case: Case, name: str, effort: Effort, timeout: float) -> None:
        self.case, self.name, self.effort, self.timeout = case, name, effort, timeout
        self.loader = case.loader(name)
        self.result = Result()
        self._imports: set[str] = set()
        self._checked: set[str] = set()
        if version(self.loader.package) is None:
            self.result.problem = "not installed"
        elif self.loader.needs_gpu and case.device == "cpu":
            self.result.problem = "loads only to a GPU"

    def _run(self, setting: str, **options: Any) -> Sample:
        checks = setting not in self._checked
        request = Trial(self.case, self.name, setting, frozenset(self._imports), checks, **options)
        sample = trial.run(request, self.timeout)
        self._checked.add(setting)
        if set(sample.late_imports) - self._imports:  # Imports are not the load's time.
            self._imports.update(sample.late_imports)
            return self._run(setting, **options)
        return sample

    def choose_setting(self) -> None:
        """The runs that choose are not counted later, since the best of several is a lucky one."""
        if self.result.problem:
            return
        if len(self.loader.settings) == 1:
            (self.result.setting,) = self.loader.settings
            return
        times: dict[str, float] = {}
        errors: dict[str, str] = {}
        # A ceiling left with a poor setting would flatter every row, so each gets a second chance.
        for setting in [*self.loader.settings] * (2 if self.name == CEILING else 1):
            limit = _HOPELESS * min(times.values(), default=0)
            try:
                seconds = self._run(setting, limit_seconds=limit and max(limit, 1)).seconds
                times[setting] = min(seconds, times.get(setting, seconds))
            except TrialError as error:
                errors[setting] = str(error)
        self.result.tried = errors | times
        if times:
            self.result.setting = min(times, key=times.__getitem__)
        else:
            self.result.problem = "failed with every setting"

    @property
    def _has_time(self) -> bool:
        return sum(sample.seconds for sample in self.result.samples) < self.effort.seconds

    @property
    def wants_more(self) -> bool:
        is_done = self.result.problem or len(self.result.samples) >= self.effort.repeats
        return not is_done and self._has_time

    def is_close_to(self, ours: "_Runner") -> bool:
        if not (
            self.loader.is_rival_of(ours.loader) and self.result.samples and ours.result.samples
        ):
            return False
        return 1 / _CLOSE < self.result.seconds / ours.result.seconds < _CLOSE

    def repeat(self) -> None:
        try:
            self.result.samples.append(self._run(self.result.setting))
        except TrialError as error:
            self.result.problem = str(error)

    def watch_device(self) -> None:
        if self.result.problem or self.name == CEILING or not self.case.watches_device:
            return
        if self.loader.is_ours or self._has_time:
            try:
                sample = self._run(self.result.setting, watches_device=True)
                self.result.extra_device_bytes = sample.extra_device_bytes
            except TrialError as error:
                self.result.problem = str(error)


def _interleave(runners: list[_Runner]) -> None:
    """A machine's speed drifts, so loaders that are compared take turns over the same stretch."""
    for runner in runners:
        runner.choose_setting()
    rounds = max(runner.effort.repeats for runner in runners)
    for turn in range(rounds):
        first = turn * len(runners) // rounds  # No loader always runs at the same point of a round.
        for runner in runners[first:] + runners[:first]:
            is_due = len(runner.result.samples) * rounds <= turn * runner.effort.repeats
            if is_due and runner.wants_more:
                runner.repeat()


def _finished(runners: list[_Runner]) -> dict[str, Result]:
    results = {runner.name: runner.result for runner in runners}
    return {name: result for name, result in results.items() if result.samples or result.problem}


def measure(
    case: Case, loaders: list[str], judged: set[str], efforts: tuple[Effort, Effort], timeout: float
) -> Iterator[dict[str, Result]]:
    """Yields results as they become final, and what there is of the rest if it is interrupted.

    First come the ceiling, the `judged` loaders and torch.load, which every later row is compared
    with; then the others, in turn. `efforts` are for an ordinary loader and for a judged one.
    """
    ordinary, thorough = efforts
    judged = judged | {CEILING}
    runners = [
        _Runner(case, name, thorough if name in judged else ordinary, timeout)
        for name in (CEILING, *loaders)
    ]
    first = [runner for runner in runners if runner.name in (*judged, "torch")]
    # Pages left by writing a file can be laid out differently from those left by reading it.
    for path in case.workload.files.values():
        machine.evict(path)
    try:
        _interleave(first)
        for runner in first:
            runner.watch_device()
    finally:
        yield _finished(first)

    for runner in runners:
        if runner in first:
            continue
        _interleave([runner])
        if any(runner.is_close_to(ours) for ours in first):
            runner.effort = thorough
            while runner.wants_more:
                runner.repeat()
        runner.watch_device()
        yield _finished([runner])
