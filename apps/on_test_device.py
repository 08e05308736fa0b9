"""`python -m on_test_device KIND ARGUMENT...` is `python -m tensorlift` with that kind plugged in.

The DirectML look-alike does not need it: tensorlift imports that itself, as it does the real one.
"""

import runpy
import sys

from support import fake

fake.plug_in(fake.KINDS[sys.argv.pop(1)])
runpy.run_module("tensorlift", run_name="__main__", alter_sys=True)
