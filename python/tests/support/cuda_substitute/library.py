"""Builds the substitute on first use, and finds it in a process that has preloaded it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

GPU_BYTES = 4 << 30
MISUSE_LOG_VARIABLE = "SUBSTITUTE_CUDA_MISUSE_LOG"

_PYTHON_TESTS = Path(__file__).resolve().parents[2]
_SOURCES = _PYTHON_TESTS.parents[1] / "tests" / "driver"
_NAME = "libcuda.so.1"
# Without -Bsymbolic, the library's calls of its own functions could reach another preloaded one.
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-Bsymbolic,-soname,{_NAME}")
# These would hide the GPUs, or choose an allocator that needs functions which the substitute lacks.
_UNSET = ("CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_SIGNATURES = {
    "cudaGetLastError": (ctypes.c_int,),
    "substitute_count": (ctypes.c_uint64, ctypes.c_char_p),
    "substitute_forget_misuses": (None,),
    "substitute_has_context": (ctypes.c_bool, ctypes.c_int),
    "substitute_is_initialized": (ctypes.c_bool,),
    "substitute_kernel_assert": (ctypes.c_int, _ADDRESS),
    "substitute_kernel_read": (ctypes.c_int, _ADDRESS, _ADDRESS, _SIZE, _ADDRESS),
    "substitute_kernel_sleep": (ctypes.c_int, _ADDRESS),
    "substitute_kernel_write": (ctypes.c_int, _ADDRESS, _ADDRESS, _ADDRESS, _SIZE, _ADDRESS),
    "substitute_misuses": (ctypes.c_char_p,),
    "substitute_print_calls": (None,),
    "substitute_refuse_batches": (None, ctypes.c_bool),
    "substitute_refuse_pinning": (None, ctypes.c_bool),
}


def is_active():
    """Whether this process runs under the substitute."""
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "substitute_count")


@functools.cache
def loaded():
    if not is_active():
        raise RuntimeError("this process does not run under the substitute CUDA driver")
    library = ctypes.CDLL(_NAME)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def _built():
    code = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    digest = hashlib.sha256(code + repr(_FLAGS).encode()).hexdigest()[:16]
    # Not torch's folder for extensions: importing the module that knows it can initialise CUDA.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "tensorlift_substitute" / digest / _NAME
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # NVML would tell torch of the machine's real GPUs. The loader stops at this empty file.
        path.with_name("libnvidia-ml.so.1").touch()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _compile(Path(folder, _NAME)).replace(path)
    return path


def _compile(output):
    unit = "".join(f'#include "{path}"\n' for path in sorted(_SOURCES.glob("*.cpp")))
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, *_FLAGS, f"-I{_SOURCES.parent}", "-xc++", "-", "-o", output]
    subprocess.run(command, input=unit, text=True, check=True)
    return output


def environment():
    """This process's environment, changed so that a new process runs under the substitute.

    There, importing the module `operators` makes torch's operators work on the pretend GPUs.
    """
    path = _built()
    variables = {name: value for name, value in os.environ.items() if name not in _UNSET}
    # A sanitizer's runtime must stay first, and another driver must go.
    preloaded = variables.get("LD_PRELOAD", "").replace(":", " ").split()
    preloaded = [name for name in preloaded if Path(name).name != _NAME]
    variables["LD_PRELOAD"] = ":".join([*preloaded, str(path)])
    for name, folder in (("LD_LIBRARY_PATH", path.parent), ("PYTHONPATH", _PYTHON_TESTS)):
        variables[name] = ":".join(filter(None, [str(folder), variables.get(name)]))
    return {"SUBSTITUTE_CUDA_MEMORY_BYTES": str(GPU_BYTES), **variables}
