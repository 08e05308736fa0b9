"""Skips the tests that need what this system, or this build, lacks."""

import os
import sys

import pytest

from tensorlift import _native

# Whether each is here, and what a test needs it for.
_FEATURES = {
    "posix": (os.name == "posix", "POSIX's processes, signals, limits or files"),
    "linux": (sys.platform == "linux", "Linux's /proc, or a helper that is built only there"),
    "links": (os.name == "posix", "symbolic links, which Wine lacks and Windows must allow"),
    "additions": (_native.PLATFORM == "linux", "what the build for Linux adds to the POSIX layer"),
    "guards": (_native.PLATFORM in ("linux", "windows"), "a way to keep a file from its writers"),
    "leases": (_native.PLATFORM == "linux", "file leases, which only the build for Linux has"),
}


def has(feature):
    return _FEATURES[feature][0]


def needs(feature):
    """A mark for a test."""
    return pytest.mark.skipif(not has(feature), reason=f"it needs {_FEATURES[feature][1]}")


def require(feature):
    """For a helper: skips the test that calls it."""
    if not has(feature):
        pytest.skip(f"it needs {_FEATURES[feature][1]}")
