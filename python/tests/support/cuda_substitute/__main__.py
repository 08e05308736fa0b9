"""Runs a command under the substitute. pytest then forwards no CUDA test, which suits a debugger.

PYTHONPATH=python/tests python -m support.cuda_substitute pytest --pdb python/tests/devices
"""

import os
import sys

from . import environment

os.execvpe(sys.argv[1], sys.argv[1:], environment())
