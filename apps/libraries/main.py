"""Uses libraries as their own guides do. Each must find the device by itself, or be told "cuda"."""

import importlib
import sys
from pathlib import Path

import probe

if probe.panel():
    from support import fake

    fake.allow_backward()
importlib.import_module(f"with_{sys.argv[2]}").run(Path(sys.argv[1], "model"))
