"""DirectML, through its look-alike. A dtype that slips through aborts the process."""

import io
import os
import subprocess
import sys

import pytest
import torch
from support import fake
from support.assemble import call, saved, storage, tensor, zip_file
from support.common import HANG_SECONDS, KIB, diagnosis, noise, sample_state
from support.compare import assert_same
from support.models import TiedNet, assert_computes_like, places, saved_from
from torch.jit._script import script

import tensorlift

pytestmark = pytest.mark.kinds("directml")
CASTABLE = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex64, torch.complex128]

IMPORTS_ON_DEMAND = """
import sys, tensorlift
tensorlift.load(sys.argv[1], "cpu")
assert "torch_directml" not in sys.modules
print(tensorlift.load(sys.argv[1], "dml")["a"].device)
"""


def test_the_package_is_imported_only_for_dml(write, kind):
    folders = fake.LOOKALIKE_FOLDER, fake.LOOKALIKE_FOLDER.parents[1]
    result = subprocess.run(
        [sys.executable, "-c", IMPORTS_ON_DEMAND, write(saved_from(a="cpu")[0])],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert result.stdout == "privateuseone:1\n", result.stderr


def test_a_missing_package_is_named(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_directml", None)
    path = write(saved(sample_state()))
    message = diagnosis(path, tensorlift.DeviceUnavailableError, map_location="dml")
    assert "torch-directml" in message


@pytest.mark.parametrize(("spelling", "index"), [("dml", None), ("dml:0", 0), ("dml:1", 1)])
def test_dml_is_what_the_package_calls_it(kind, spelling, index):
    device = sys.modules["torch_directml"].device(index)
    assert tensorlift.device(spelling) == device
    for map_location in (spelling, {"cpu": spelling}, lambda *_: spelling):
        got = tensorlift.load(io.BytesIO(saved(sample_state())), map_location)
        assert_same(got, sample_state(), device, exact=False)


def test_dml_as_a_key_matches_what_was_saved_from_it(device):
    got = tensorlift.load(io.BytesIO(saved_from(a=device)[0]), {"dml": "cpu"})
    assert places(got) == {"a": "cpu"}


def test_an_absent_adapter_is_refused(kind):
    with pytest.raises(tensorlift.DeviceUnavailableError, match="dml:2"):
        tensorlift.device("dml:2")


@pytest.mark.parametrize("dtype", CASTABLE + COMPLEX, ids=str)
@pytest.mark.parametrize("spelling", ["dml:0", "privateuseone:0"])
def test_a_fatal_dtype_is_refused_before_any_upload(write, panel, dtype, spelling):
    path = write(saved({"fine": noise(4), "fatal": noise(4, dtype=dtype)}))
    message = diagnosis(path, tensorlift.UnsupportedError, map_location=spelling)
    assert "fatal" in message
    assert str(dtype).removeprefix("torch.") in message
    assert "dtype=" in message or dtype.is_complex
    assert panel.copies == 0


def safe_open_one(file, device):
    with tensorlift.safe_open(file, device=device) as opened:
        return opened.get_tensor("fatal")


def safe_open_slice(file, device):
    with tensorlift.safe_open(file, device=device) as opened:
        return opened.get_slice("fatal")[1:]


@pytest.mark.parametrize(
    "load",
    [
        lambda file, device: tensorlift.load(file, device, weights_only=False),
        lambda file, device: tensorlift.load(file, lambda *_: device),
        lambda file, device: tensorlift.load(file, device_map={"fatal": device}),
        safe_open_one,
        safe_open_slice,
    ],
    ids=["unsafe", "callable", "device_map", "get_tensor", "get_slice"],
)
def test_every_way_in_refuses_a_fatal_dtype(device, load):
    with pytest.raises(tensorlift.UnsupportedError, match="bfloat16"):
        load(io.BytesIO(saved({"fatal": noise(4, dtype=torch.bfloat16)})), device)


def test_jit_load_refuses_a_fatal_dtype(device):
    archive = script(TiedNet().bfloat16()).save_to_buffer()
    with pytest.raises(tensorlift.UnsupportedError, match="bfloat16"):
        tensorlift.jit.load(io.BytesIO(archive), device)


@pytest.mark.parametrize("source", ["cpu_tensor", "numpy"])
def test_a_fatal_dtype_saved_from_a_device_without_storage(device, source):
    """torch saves such a tensor as float32 data and the dtype to convert it to."""
    values = torch.arange(4.0)
    data = values.numpy() if source == "numpy" else tensor(storage("0", 4), (4,))
    function = f"torch._utils._rebuild_device_tensor_from_{source}"
    archive = zip_file({"fatal": call(function, data, torch.bfloat16, "xla:0", False)}, [values])
    with pytest.raises(tensorlift.UnsupportedError, match="bfloat16"):
        tensorlift.load(io.BytesIO(archive), device)
    got = tensorlift.load(io.BytesIO(archive), device, dtype=torch.float16)
    assert_same(got, {"fatal": values.half()}, device, exact=False)


def test_float64_depends_on_the_adapter(write, device, other_device, monkeypatch):
    package = sys.modules["torch_directml"]
    monkeypatch.setattr(package, "has_float64_support", lambda index: index == other_device.index)
    path = write(saved(sample_state()))
    message = diagnosis(path, tensorlift.UnsupportedError, map_location=device)
    assert "float64" in message
    assert "dtype=" in message
    assert_same(tensorlift.load(path, other_device), sample_state(), other_device, exact=False)


def test_a_cast_to_a_fatal_dtype_is_refused(device):
    with pytest.raises(tensorlift.UnsupportedError, match="bfloat16"):
        tensorlift.load(io.BytesIO(saved(noise(4))), device, dtype=torch.bfloat16)


@pytest.mark.parametrize("dtype", CASTABLE, ids=str)
@pytest.mark.parametrize("target", [torch.float16, torch.float32], ids=str)
def test_dtype_is_the_remedy(device, dtype, target):
    values = torch.randn(300, 1001).to(dtype)
    got = tensorlift.load(io.BytesIO(saved(values)), device, dtype=target, host_budget=256 * KIB)
    assert_same(got, values.to(target), device, exact=False)


def test_a_fatal_dtype_that_goes_elsewhere_is_no_obstacle(device):
    data = saved({"fine": noise(4), "fatal": noise(4, dtype=torch.complex64)})
    got = tensorlift.load(io.BytesIO(data), device, device_map={"fatal": "cpu"})
    assert places(got) == {"fine": str(device), "fatal": "cpu"}
    assert list(tensorlift.load(io.BytesIO(data), device, keys="fine")) == ["fine"]


@pytest.mark.parametrize("weights_only", [True, False], ids=["safe", "unsafe"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_tensor_stays_on_the_cpu_with_a_warning(device, layout, weights_only):
    state = {"dense": noise(4), "heads": torch.eye(3).to_sparse(layout=layout)}
    with pytest.warns(UserWarning, match="heads"):
        got = tensorlift.load(io.BytesIO(saved(state)), device, weights_only=weights_only)
    assert_same(got["heads"], state["heads"], "cpu")
    assert_same(got["dense"], state["dense"], device, exact=False)


def test_a_sparse_tensor_stays_on_the_cpu_under_a_callable(device):
    sparse = torch.eye(3).to_sparse()
    with pytest.warns(UserWarning, match="sparse"):
        got = tensorlift.load(io.BytesIO(saved(sparse)), lambda *_: device)
    assert_same(got, sparse, "cpu")


def test_a_sparse_buffer_of_a_script_module_stays_on_the_cpu(device):
    net = TiedNet()
    net.register_buffer("heads", torch.eye(3).to_sparse())
    with pytest.warns(UserWarning, match="sparse"):
        module = tensorlift.jit.load(io.BytesIO(script(net).save_to_buffer()), device)
    assert tensorlift.misplaced(module, device) == ["heads"]
    assert_computes_like(module, net, device)


def test_a_storage_split_over_adapters_is_not_copied_between_them(device, other_device):
    base = noise(8)
    state = {"a": base[:5], "b": base[3:]}
    got = tensorlift.load(io.BytesIO(saved(state)), device_map={"a": device, "b": other_device})
    assert places(got) == {"a": str(device), "b": str(other_device)}
    assert_same({name: view.cpu() for name, view in got.items()}, state, exact=False)


def test_misplaced_finds_the_cause_of_unbox_errors(other_device):
    net = TiedNet()
    moved = TiedNet().to(other_device)
    with pytest.raises(RuntimeError, match=r"unbox expects|same device"):
        assert_computes_like(moved, net, other_device)
    assert tensorlift.misplaced(moved, "dml") == ["shift"]
