#!/bin/sh
# check.sh PREFIX BUILD_DIR: builds the example against the tensorlift installed at PREFIX and the
# torch of the `python` on PATH, and compares its output with Python's.
set -eu
usage="usage: check.sh PREFIX BUILD_DIR"
prefix=$(realpath "${1:?$usage}")
build=${2:?$usage}
here=$(dirname "$0")

torch_root=$(python -c 'import torch; print(torch.__path__[0])')
cmake -S "$here" -B "$build" -DCMAKE_PREFIX_PATH="$prefix" -DTORCH_CPU_ROOT="$torch_root"
cmake --build "$build"
python -W ignore::FutureWarning "$here/check.py" "$build"
