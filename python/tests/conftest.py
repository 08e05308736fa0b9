"""Shared fixtures. This file also puts its folder on sys.path for the tests in subfolders."""

import signal

import pytest
import torch
from support import per_kind

pytest.register_assert_rewrite(
    "support.common", "support.net", "support.saving", "support.models", "support.large"
)


def pytest_configure(config):
    per_kind.record_if_child(config)
    config.pluginmanager.import_plugin("support.device_fixtures")
    config.pluginmanager.import_plugin("support.cuda_substitute.harness")
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # torch's notices about its own features, which the tests must cover all the same.
    for notice in (
        "is deprecated",
        "are deprecated",
        "beta state",
        "prototype stage",
        "is experimental",
    ):
        config.addinivalue_line("filterwarnings", f"ignore:.*{notice}")


@pytest.fixture(autouse=True)
def _no_forced_mode(monkeypatch):
    """Keeps the developer's environment from choosing the mode of a load."""
    monkeypatch.delenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", raising=False)
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", raising=False)


@pytest.fixture(autouse=True)
def _gradients_stay_on():
    yield
    was_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert was_on, "gradients were left off"


@pytest.fixture
def write(tmp_path):
    """Writes bytes to a file of the test's own and returns its path."""

    def write_file(data, name="model.pt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    return write_file


@pytest.fixture
def allow():
    """Passes its arguments to add_safe_globals, for the length of the test."""
    before = list(torch.serialization.get_safe_globals())
    yield lambda *entries: torch.serialization.add_safe_globals(list(entries))
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(before)
