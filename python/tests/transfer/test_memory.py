"""Host RAM stays within the budget, and the device holds the model once."""

import contextlib

import pytest
import torch
from support import large
from support.assemble import WRITERS
from support.common import MIB, torch_load
from support.large import ALLOWED_HOST_BYTES, BUDGET, MODEL_BYTES, HostGauge, assert_arrived
from torch.jit._script import script

import tensorlift


@pytest.fixture
def large_file(shared_folder):
    def made(form):
        path = shared_folder / f"large-{form}.bin"
        if not path.exists():
            if form == "torchscript":
                script(large.Model()).save(path)
            else:
                path.write_bytes(WRITERS[form](large.state()))
        return path

    return made


@pytest.fixture
def bounded(panel):
    @contextlib.contextmanager
    def check(host_bytes=ALLOWED_HOST_BYTES, device_bytes=MODEL_BYTES):
        before = panel.live_bytes
        with HostGauge() as gauge:
            yield
        assert gauge.rise_bytes <= host_bytes, f"host RAM rose by {gauge.rise_bytes // MIB} MiB"
        assert panel.peak_bytes - before == device_bytes

    return check


@pytest.mark.kinds("storage")
def test_the_gauge_sees_the_largest_tensor_pass_through_torch(large_file, device):
    path = large_file("zip")
    with HostGauge() as gauge:
        torch_load(path, map_location=device)
    assert 2 * ALLOWED_HOST_BYTES < gauge.rise_bytes < MODEL_BYTES


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated", "safetensors"])
def test_a_load(large_file, bounded, device, form):
    path = large_file(form)
    with bounded():
        got = tensorlift.load(path, device, host_budget=BUDGET)
    assert_arrived(got, device)


def test_a_cast(large_file, bounded, device):
    path = large_file("zip")
    with bounded(device_bytes=MODEL_BYTES // 2):
        got = tensorlift.load(path, device, host_budget=BUDGET, dtype=torch.float16)
    assert_arrived(got, device, torch.float16)


def test_a_file_object(large_file, bounded, device):
    with large_file("zip").open("rb") as file, bounded():
        got = tensorlift.load(large.Stream(file), device, host_budget=BUDGET)
    assert_arrived(got, device)


@pytest.mark.kinds("storage", "opaque", "copying")
def test_the_unsafe_mode(large_file, bounded, device):
    path = large_file("zip")
    with bounded():
        got = tensorlift.load(path, device, host_budget=BUDGET, weights_only=False)
    assert_arrived(got, device)


def test_jit_load(large_file, bounded, device):
    path = large_file("torchscript")
    with bounded():
        module = tensorlift.jit.load(path, device, host_budget=BUDGET)
    assert_arrived(module.state_dict(), device)


@pytest.mark.kinds("storage", "opaque", "copying")
def test_safe_open(large_file, bounded, device):
    path = large_file("safetensors")
    with bounded(), tensorlift.safe_open(path, device=device, host_budget=BUDGET) as file:
        got = dict(file.tensors())
    assert_arrived(got, device)


@pytest.mark.kinds("storage", "directml")
def test_a_callable_holds_one_storage_at_a_time(large_file, bounded, device, kind):
    def move(storage, _):
        return storage.to(device=device) if kind.has_storage else device

    path = large_file("zip")
    with bounded(host_bytes=ALLOWED_HOST_BYTES + large.state()["embed"].nbytes):
        got = tensorlift.load(path, move, host_budget=BUDGET)
    assert_arrived(got, device)
