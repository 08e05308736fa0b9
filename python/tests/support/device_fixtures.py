"""The pytest plug-in for tests on the pretend PrivateUse1 devices.

A test that uses `device`, `kind` or `panel` runs once for each kind in fake.KINDS, or for those
that `@pytest.mark.kinds(...)` names. Each kind gets a process of its own. To run one kind in this
process instead, as for a debugger, set TENSORLIFT_TEST_DEVICE to its name.

Newer torches run `backward` on a PrivateUse1 device only under a new name: the kind "renamed".
"""

import gc
import importlib
import io
import os
import sys
from pathlib import Path

import pytest
import torch

import tensorlift
from support import fake, per_kind
from support.assemble import saved
from support.system import require

_OWN_KIND = os.environ.get(per_kind.KIND_VARIABLE)
_SHARED_FOLDER = os.environ.get(per_kind.FOLDER_VARIABLE)


def pytest_configure(config):
    config.addinivalue_line("markers", "kinds(*names): the kinds of test device to run on")
    config.addinivalue_line("markers", "on_test_device(kind): is given to each test that uses one")


def pytest_generate_tests(metafunc):
    listed = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "kind" in metafunc.fixturenames and "kind" not in listed:
        marker = metafunc.definition.get_closest_marker("kinds")
        names = marker.args if marker else list(fake.KINDS)
        kinds = [pytest.param(name, marks=pytest.mark.on_test_device(name)) for name in names]
        metafunc.parametrize("kind", kinds, indirect=True, scope="session")


def _kind_of(item):
    marker = item.get_closest_marker("on_test_device")
    return marker and marker.args[0]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if _OWN_KIND:
        items[:] = [item for item in items if _kind_of(item) in (None, _OWN_KIND)]
        return
    per_kind.forward(config, items, _kind_of, _child_environment)


def _child_environment(kind, _folder):
    require("linux")
    return {**os.environ, per_kind.KIND_VARIABLE: kind}


@pytest.fixture(scope="session")
def kind(request):
    """The fake.Kind that is plugged into this process."""
    kind = fake.KINDS[request.param]
    if kind.is_directml:
        sys.path.insert(0, str(fake.LOOKALIKE_FOLDER))
        importlib.import_module("torch_directml")
    else:
        fake.plug_in(kind)
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would starve the engine's readers.
    # `panel` collects garbage for every test, which is slow while it has all of torch to scan.
    gc.freeze()
    return kind


@pytest.fixture
def device(kind):
    return torch.device(kind.backend, 0)


@pytest.fixture
def other_device(kind):
    return torch.device(kind.backend, 1)


@pytest.fixture
def panel(device, other_device):
    """The device's counters and faults, reset. Its byte counts include what earlier tests hold."""
    for each in (device, other_device):  # The first load probes a device, which would be counted.
        tensorlift.load(io.BytesIO(saved(torch.ones(1))), each)
    gc.collect()
    panel = fake.panel()
    panel.reset()
    yield panel
    panel.reset()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A folder that the processes of all kinds see, in turn: for files that are slow to make."""
    return Path(_SHARED_FOLDER or tmp_path_factory.mktemp("shared"))
