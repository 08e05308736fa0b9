"""save from a device: plain torch reads the file, whether or not the device has storage."""

import os

import pytest
import torch
from support.assemble import saved
from support.common import cli_json, large_state, noise, sample_state
from support.compare import assert_same
from support.fake import WITH_ALIASING_VIEWS
from support.net import BUDGET, STATE, Net, assert_equals
from support.offloading import loaded
from support.saving import NAMES, OLD, assert_untouched, read_back

import tensorlift


def moved(state, device):
    return {name: values.to(device) for name, values in state.items()}


def on_cpu(path):
    return torch.load(path, "cpu", weights_only=True) if path.suffix == ".pt" else read_back(path)


@NAMES
def test_the_result_is_exact_and_costs_the_device_nothing(tmp_path, device, panel, name):
    state = dict(sorted((large_state() | sample_state()).items()))
    there = moved(state, device)
    panel.capacity_bytes = panel.live_bytes
    tensorlift.save(there, tmp_path / name, host_budget=BUDGET)
    assert_same(on_cpu(tmp_path / name), state, exact=False)


def test_the_file_has_device_tags_and_checksums(tmp_path, kind, device, other_device):
    path, values = tmp_path / "model.pt", noise(100)
    state = {"a": values.to(device), "b": values.to(other_device), "c": values}
    tensorlift.save(state, path)
    if not kind.has_storage and torch.__version__ < "2.6":
        state = moved(state, "cpu")  # That torch could not read a file that names such a device.
    tags = [item["device"] for item in cli_json("inspect", path)["tensors"]]
    assert tags == [str(tensor.device) for tensor in state.values()]
    assert cli_json("verify", path)["verified_bytes"] >= 3 * values.nbytes
    assert_same(tensorlift.load(path), state, device=None, exact=False)


def test_a_whole_module_keeps_its_parameters_and_ties(write, device):
    path = write(saved(STATE))
    tensorlift.save(loaded(path, device), path)
    assert_equals(torch.load(path, "cpu", weights_only=False), Net())


@NAMES
@pytest.mark.kinds(*WITH_ALIASING_VIEWS)
def test_views(tmp_path, device, name):
    def views(base):
        return {"column": base[:, 7], "rows": base[3:9], "transposed": base.t()}

    base = noise(301, 307)
    tensorlift.save(views(base.to(device)), tmp_path / name, host_budget=BUDGET)
    assert_same(on_cpu(tmp_path / name), views(base), exact=False)


@NAMES
def test_each_copy_may_fail(write, device, panel, name):
    path, there = write(OLD, name), moved(STATE, device)
    for _ in range(2):  # The first may probe the device, which would be counted.
        panel.reset()
        tensorlift.save(there, path.with_stem("counted"), host_budget=BUDGET)
    os.remove(path.with_stem("counted"))
    assert panel.copies
    for failing in range(1, panel.copies + 1):
        panel.copies, panel.failing_copy = 0, failing
        with pytest.raises(tensorlift.DeviceError, match="unplugged"):
            tensorlift.save(there, path, host_budget=BUDGET)
        assert_untouched(path)
