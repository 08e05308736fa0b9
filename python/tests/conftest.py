"""Shared set-up. Its presence also puts this folder on sys.path for the tests in subfolders."""

import pytest


@pytest.fixture(autouse=True)
def _no_forced_mode(monkeypatch):
    """Keeps the developer's environment from choosing the mode of a load."""
    monkeypatch.delenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", raising=False)
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", raising=False)
