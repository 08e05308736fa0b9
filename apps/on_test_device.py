"""`python -m on_test_device KIND ARGUMENT...` is `python ARGUMENT...` with that kind plugged in.

The arguments are a script, or -m and a module, and then its own.
"""

import importlib
import runpy
import sys
from pathlib import Path

from support import fake

kind, *sys.argv = sys.argv[1:]
if kind == "substitute":
    importlib.import_module("support.cuda_substitute.operators")
else:
    fake.plug_in(fake.KINDS[kind])

if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
