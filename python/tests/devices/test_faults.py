"""A device that fills up or fails: the error names the file and the tensor, and nothing leaks."""

import contextlib
import re
import sys

import pytest
import torch
from support.assemble import WRITERS, flipped, saved
from support.common import KIB, MIB, diagnosis, noise, open_descriptors
from support.compare import assert_same
from support.models import TiedNet
from torch.jit._script import script

import tensorlift
from tensorlift._devices.probe import probe

BUDGET = 256 * KIB
STATE = {"alpha": noise(10), "beta": noise(200_000, seed=1), "gamma": noise(7, 3, seed=2)}


@contextlib.contextmanager
def nothing_leaks(panel):
    """Collects no garbage: a caller who retries after an error needs the memory back at once."""

    def held():
        return panel.live_bytes, open_descriptors()

    before = held()
    yield
    assert held() == before


@pytest.mark.parametrize("weights_only", [True, False], ids=["safe", "unsafe"])
def test_out_of_memory_names_the_tensor_and_a_retry_works(write, device, panel, weights_only):
    path = write(saved(STATE))
    options = {"map_location": device, "weights_only": weights_only}
    size = sum(tensor.nbytes for tensor in STATE.values())
    panel.capacity_bytes = panel.live_bytes + STATE["beta"].nbytes // 2
    with nothing_leaks(panel):
        assert "beta" in diagnosis(path, tensorlift.OutOfMemoryError, **options)
    panel.capacity_bytes = panel.live_bytes + size
    assert_same(tensorlift.load(path, **options), STATE, device, exact=False)


def test_a_handler_of_out_of_memory_has_the_memory_back(write, device, panel):
    path, before = write(saved(STATE)), panel.live_bytes
    panel.capacity_bytes = before + STATE["alpha"].nbytes + STATE["beta"].nbytes
    with pytest.raises(tensorlift.OutOfMemoryError) as caught:
        tensorlift.load(path, device)
    assert panel.live_bytes == before, f"held by the traceback of: {caught.value}"


@pytest.mark.parametrize("form", ["zip", "deflated", "safetensors"])
def test_each_copy_may_fail(write, device, panel, form):
    path = write(WRITERS[form](STATE))
    options = {"map_location": device, "host_budget": BUDGET}
    tensorlift.load(path, **options)
    named = set()
    for failing in range(1, panel.copies + 1):
        panel.copies, panel.failing_copy = 0, failing
        with nothing_leaks(panel):
            message = diagnosis(path, tensorlift.DeviceError, **options)
        assert "unplugged" in message
        names = {name for name in STATE if name in message}
        assert names, message
        named |= names
    assert named == set(STATE)
    panel.reset()
    assert_same(tensorlift.load(path, **options), STATE, device, exact=False)


def test_a_bad_checksum_leaks_nothing(write, device, panel):
    path = write(flipped(saved(STATE), STATE["gamma"]))
    with nothing_leaks(panel):
        assert "gamma" in diagnosis(path, map_location=device)


def test_cancelling_leaks_nothing(write, device, panel):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    path = write(saved(STATE))
    with nothing_leaks(panel), contextlib.suppress(KeyboardInterrupt):
        tensorlift.load(path, device, host_budget=BUDGET, progress=interrupt)
        pytest.fail("the load went on")


@pytest.mark.parametrize("weights_only", [True, False], ids=["safe", "unsafe"])
def test_dropping_the_result_frees_the_device(write, device, panel, weights_only):
    path = write(saved(STATE))
    with nothing_leaks(panel):
        before = panel.live_bytes
        kept = tensorlift.load(path, device, weights_only=weights_only)["alpha"]
        assert panel.live_bytes - before == STATE["alpha"].nbytes
        del kept


def test_jit_load_reports_a_full_device(write, device, panel):
    path = write(script(TiedNet()).save_to_buffer())
    panel.capacity_bytes = panel.live_bytes + 32
    match = re.escape(path.name) + ".*weight"
    with nothing_leaks(panel), pytest.raises(tensorlift.OutOfMemoryError, match=match):
        tensorlift.jit.load(path, device)


def test_safe_open_survives_a_failed_copy(write, device, panel):
    with tensorlift.safe_open(write(saved(STATE)), device=device) as file:
        panel.failing_copy = panel.copies + 1
        with pytest.raises(tensorlift.DeviceError, match="beta"):
            file.get_tensor("beta")
        assert_same(file.get_tensor("beta"), STATE["beta"], device, exact=False)


KEEPS_FOREIGN_TEXT = pytest.mark.skipif(
    sys.version_info < (3, 11, 5), reason="this Python drops an error's text unless it is UTF-8"
)


@KEEPS_FOREIGN_TEXT
@pytest.mark.parametrize("failure", ["full", "unplugged"])
def test_an_error_in_another_language_is_still_named(write, device, panel, failure):
    tensorlift.load(path := write(saved(STATE)), device)
    panel.is_foreign = True
    if failure == "full":
        panel.capacity_bytes = panel.live_bytes + STATE["beta"].nbytes // 2
    else:
        panel.failing_copy = panel.copies + 2
    kind = tensorlift.OutOfMemoryError if failure == "full" else tensorlift.DeviceError
    with nothing_leaks(panel):
        assert "tensor" in diagnosis(path, kind, map_location=device)


@KEEPS_FOREIGN_TEXT
@pytest.mark.kinds("viewless")
def test_nor_does_it_end_the_probe(device, panel):
    panel.is_foreign = True
    with pytest.raises(UnicodeDecodeError):
        torch.empty(4, device=device).as_strided((2,), (1,))
    assert not probe.__wrapped__(device).has_views


@pytest.mark.kinds("directml")
@pytest.mark.parametrize("how", ["load", "load_into", "restore"])
def test_directmls_queue_drains_as_a_load_fills_the_device(write, device, panel, how):
    model = torch.nn.ParameterList(torch.ones(8 * MIB) for _ in range(3))
    path = write(saved(model.state_dict()))
    panel.capacity_bytes = panel.live_bytes + 96 * MIB
    if how == "load":
        tensorlift.load(path, device)
    else:
        tensorlift.load_into(model, path, device=device)
    if how == "restore":
        tensorlift.offload(model)
        panel.reset()
        tensorlift.restore(model)
    assert panel.uploaded_bytes >= 96 * MIB
    assert panel.peak_queued_bytes < 32 * MIB
