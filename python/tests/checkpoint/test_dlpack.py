"""safe_open(framework="dlpack"): arrays that other libraries take without a copy."""

import gc
import importlib.util
import os
import subprocess
import sys

import numpy
import pytest
import torch
from support.assemble import saved
from support.common import noise
from support.compare import element_bytes

import tensorlift

DTYPES = ["float64", "float32", "float16", "bfloat16", "complex64", "complex128", "bool", "uint8"]
DTYPES += ["int8", "int16", "int32", "int64"]
if torch.__version__ >= "2.9":  # The first to take these through DLPack.
    DTYPES += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
    DTYPES += ["float8_e8m0fnu", "float4_e2m1fn_x2", "uint16", "uint32", "uint64"]


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype(write, name):
    want = noise(3, 5, dtype=getattr(torch, name))
    array = tensorlift.safe_open(write(saved({"w": want})), "dlpack").get_tensor("w")
    assert (array.shape, array.dtype, array.device) == ((3, 5), name, "cpu")
    got = torch.from_dlpack(array)
    assert got.dtype == want.dtype
    assert torch.equal(element_bytes(got), element_bytes(want))


def test_consumers_share_the_memory_and_keep_it_alive(write):
    want = torch.rand(300, 400).t()[7:]
    with tensorlift.safe_open(write(saved({"w": want})), "dlpack", dtype="float64") as file:
        ((_, array),) = file.tensors()
    old, new = torch.from_dlpack(array.__dlpack__()), numpy.from_dlpack(array)
    assert old.data_ptr() == new.ctypes.data
    assert '"dltensor_versioned"' in repr(array.__dlpack__(max_version=(1, 0)))
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(2, 0))
    del array, old
    gc.collect()
    assert numpy.array_equal(new, want.double())


def test_what_dlpack_cannot_hold(write):
    state = {"sparse": torch.eye(2).to_sparse(), "bits": torch.zeros(2).view(torch.bits16)}
    path = write(saved(state))
    for name in state:
        with pytest.raises(tensorlift.UnsupportedError, match=f'"{name}".*DLPack'):
            tensorlift.safe_open(path, "dlpack").get_tensor(name)
    with pytest.raises(tensorlift.ArgumentError, match="vulkan"):
        tensorlift.safe_open(path, "dlpack", "vulkan")
    with pytest.raises(tensorlift.DeviceUnavailableError):
        tensorlift.safe_open(path, "dlpack", "cuda:99")


def test_jax_takes_a_pt_file_without_torch(write):
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import jax.numpy, tensorlift\n"
        "file = tensorlift.safe_open(sys.argv[1], 'dlpack')\n"
        "array = jax.numpy.from_dlpack(file.get_tensor('w'))\n"
        "print(array.dtype, array.tolist())"
    )
    path = write(saved({"w": torch.tensor([[1.5, 2], [3, 4]]).bfloat16().t()}))
    variables = {**os.environ, "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True, env=variables)
    assert printed == "bfloat16 [[1.5, 3.0], [2.0, 4.0]]\n"
