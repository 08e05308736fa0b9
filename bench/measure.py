"""Decides which trials of one case to run, and in what order."""

import importlib.metadata
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import machine
import trial
from trial import CEILING, Case, Sample, Trial, TrialError

# A setting is abandoned once it has taken this many times as long as the loader's best.
_HOPELESS = 1.5
# After one run of each, a ratio within this factor of its bound could still fall on either side.
_CLOSE = 2


@dataclass(frozen=True)
class Comparison:
    """A target wants `loader` to be `bound` times as fast as `other`."""

    loader: str
    other: str
    bound: float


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

    def _choose_setting(self) -> None:
        """The runs that choose are not counted later, since the best of several is a lucky one."""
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

    def start(self) -> None:
        """Chooses a setting and runs it once, unless that has been done."""
        if self.wants_more and not self.result.samples:
            self._choose_setting()
            if self.wants_more:
                self.repeat()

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
    rounds = max(runner.effort.repeats for runner in runners)
    for turn in range(1, rounds):
        first = turn * len(runners) // rounds  # No loader always runs at the same point of a round.
        for runner in runners[first:] + runners[:first]:
            is_due = len(runner.result.samples) * rounds <= turn * runner.effort.repeats
            if is_due and runner.wants_more:
                runner.repeat()


def _could_go_either_way(comparison: Comparison, runners: dict[str, _Runner]) -> bool:
    ours, other = runners[comparison.loader].result, runners[comparison.other].result
    if not (ours.samples and other.samples):
        return False
    margin = other.seconds / ours.seconds / comparison.bound
    return comparison.other == CEILING or 1 / _CLOSE < margin < _CLOSE


def measure(
    case: Case,
    loaders: list[str],
    comparisons: Iterable[Comparison],
    efforts: tuple[Effort, Effort],
    timeout: float,
) -> Iterator[dict[str, Result]]:
    """Yields results as they become final, and what there is of the rest if it is interrupted.

    The loaders in `comparisons` run once. Those in a close one get the second of the `efforts`, and
    take turns with the ceiling and torch.load, which every row refers to. The rest follow.
    """
    ordinary, thorough = efforts
    waiting = {name: _Runner(case, name, ordinary, timeout) for name in (CEILING, *loaders)}
    comparisons = [c for c in comparisons if {c.loader, c.other} <= waiting.keys()]

    def among(names: set[str]) -> list[_Runner]:
        return [runner for name, runner in waiting.items() if name in names]

    def finish(runners: list[_Runner]) -> dict[str, Result]:
        for runner in runners:
            runner.start()
        _interleave(runners)
        for runner in runners:
            runner.watch_device()
        return {runner.name: waiting.pop(runner.name).result for runner in runners}

    # Pages left by writing a file can be laid out differently from those left by reading it.
    for path in case.workload.files.values():
        machine.evict(path)
    try:
        for runner in among({name for c in comparisons for name in (c.loader, c.other)}):
            runner.start()
        close = [c for c in comparisons if _could_go_either_way(c, waiting)]
        contested = {name for c in close for name in (c.loader, c.other)}
        for runner in among(contested):
            runner.effort = thorough
        yield finish(among({CEILING, "torch", *contested}))
        for runner in list(waiting.values()):
            yield finish([runner])
    except KeyboardInterrupt:
        yield {name: runner.result for name, runner in waiting.items() if runner.result.samples}
        raise
