"""Runs the tests of each kind of device in one child process, and reports them here, one by one.

The pretend CUDA GPUs of cuda_substitute are such a kind too.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

KIND_VARIABLE = "TENSORLIFT_TEST_DEVICE"
FOLDER_VARIABLE = "TENSORLIFT_TEST_FOLDER"
_RESULTS = "results.jsonl"
_HANG_SECONDS = 600


def record_if_child(config):
    if folder := os.environ.get(FOLDER_VARIABLE):
        config.pluginmanager.register(Recorder(Path(folder)))


def forward(config, items, kind_of, environment):
    """Replaces each item that has a `kind_of(item)` with one that runs in that kind's process.

    `environment(kind, folder)` gives the variables of such a process when it is about to start.
    """
    temporary = tempfile.TemporaryDirectory(prefix="tensorlift-devices-")
    config.add_cleanup(temporary.cleanup)
    folder, batches = Path(temporary.name), {}
    for index, item in enumerate(items):
        if kind := kind_of(item):
            if kind not in batches:
                batches[kind] = Batch(functools.partial(environment, kind, folder), folder)
            items[index] = Forwarded.from_parent(item.parent, name=item.name, batch=batches[kind])


class Recorder:
    """In the child: writes each result at once, so that a crash loses none."""

    def __init__(self, folder):
        self.path = folder / _RESULTS

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        text = report.longrepr[2] if report.skipped else report.longreprtext + report.capstderr
        with self.path.open("a") as file:
            print(json.dumps([report.nodeid, report.outcome, text]), file=file)


class Batch:
    """In the parent: the selected tests of one kind. They all run when the first is asked for."""

    def __init__(self, environment, folder):
        self.environment, self.folder = environment, folder
        self.items, self.results = [], {}

    def result(self, item):
        if item.nodeid not in self.results:
            self._run([other for other in self.items if other.nodeid not in self.results])
        return self.results[item.nodeid]

    def _run(self, items):
        root, log = items[0].config.rootpath, self.folder / _RESULTS
        log.write_text("")
        # Capturing at the level of `sys` lets the last words of a crash through.
        options = ["-q", "--tb=short", "--capture=sys", "-pno:cacheprovider", f"--rootdir={root}"]
        names = [f"{item.path}::{item.nodeid.partition('::')[2]}" for item in items]
        child = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *names],
            env={**self.environment(), FOLDER_VARIABLE: str(self.folder)},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_HANG_SECONDS,
        )
        for line in log.read_text().splitlines():
            nodeid, outcome, text = json.loads(line)
            if nodeid in self.results and self.results[nodeid][0] == "failed":
                text = f"{self.results[nodeid][1]}\n{text}"  # Its teardown has failed as well.
            self.results[nodeid] = outcome, text

        # A crash is the fault of the test that was running. Those after it get a new process.
        lost = [item for item in items if item.nodeid not in self.results]
        if child.returncode < 0:
            lost = lost[:1] or items[-1:]
        text = f"the process ended with {child.returncode}\n{child.stdout[-2000:]}{child.stderr}"
        self.results.update({item.nodeid: ("failed", text) for item in lost})


class Forwarded(pytest.Item):
    """Stands for a test that runs in its batch's process."""

    def __init__(self, *, batch, **arguments):
        super().__init__(**arguments)
        self.batch = batch
        batch.items.append(self)

    def runtest(self):
        outcome, text = self.batch.result(self)
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name
