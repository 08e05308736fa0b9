"""The pytest plug-in that decides where the CUDA tests run.

test_gpu*.py run in this process if torch sees a GPU, and otherwise all in one child under the
substitute. Each of their tests runs once for each `route`.

test_cuda_*.py always run under the substitute, each file in a child of its own, in which nothing
but the tests initialises CUDA.
"""

import gc
import importlib
import os
import sys

import pytest
import torch

from support import per_kind

from . import environment, is_active, take_misuses
from .library import MISUSE_LOG_VARIABLE

_ON_ANY_GPU = "test_gpu*.py"
_ON_THE_SUBSTITUTE = "test_cuda_*.py"
_ROUTE_VARIABLE = "TENSORLIFT_CUDA_ROUTE"


def pytest_configure():
    if is_active():
        importlib.import_module(".operators", __package__)
        torch.set_num_threads(1)  # Idle OpenMP threads spin, and would starve the engine's readers.
        gc.freeze()  # Tests collect garbage often, which is slow with all of torch to scan.


def pytest_collectstart(collector):
    if isinstance(collector, pytest.Module) and collector.path.match(_ON_ANY_GPU):
        collector.add_marker(pytest.mark.usefixtures("route"))


def _batch_name(item):
    """That of the child for the item, or None if it runs here."""
    if item.path.match(_ON_THE_SUBSTITUTE):
        return item.path.stem
    return "test_gpu" if item.path.match(_ON_ANY_GPU) and not torch.cuda.is_available() else None


def skip_if_impossible():
    if torch.version.cuda is None or sys.platform != "linux":
        reason = f"the substitute needs torch for CUDA on Linux, not {torch.__version__} here"
        if "substitute" in os.environ.get("TENSORLIFT_TEST_REQUIRE", "").split(","):
            pytest.fail(f"it is required, but {reason}", pytrace=False)
        pytest.skip(reason)


def _child_environment(folder):
    skip_if_impossible()
    return {**environment(), MISUSE_LOG_VARIABLE: str(folder / "misuses.txt")}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not is_active():
        per_kind.forward(config, items, _batch_name, lambda _, folder: _child_environment(folder))


@pytest.fixture(params=["driver", "streams"])
def route(request, monkeypatch):
    """The way to the GPU: the engine's own calls of the driver, or torch's streams."""
    monkeypatch.delenv(_ROUTE_VARIABLE, raising=False)
    if request.param == "streams":
        monkeypatch.setenv(_ROUTE_VARIABLE, "streams")
    return request.param


@pytest.fixture(autouse=True)
def _no_misuse():
    yield
    if is_active() and (found := take_misuses()):
        pytest.fail("\n".join(["the CUDA driver was misused:", *found]), pytrace=False)
