"""TorchScript archives on the CPU."""

import io

import pytest
import torch
from support.assemble import deflated, flipped, retagged, saved, unzipped, zipped
from support.common import KIB, cli_json, diagnosis, noise
from support.compare import assert_same

# The newest torch keeps these functions only in its private modules.
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load as torch_jit_load
from torch.jit._trace import trace

import tensorlift

INPUT = torch.linspace(-1, 1, 8).view(2, 4)
OFFSET = torch.tensor([0.5, 1.5, 2.5, 3.5])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(2.0))
        self.gain = torch.nn.Parameter(torch.rand(4))
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.head = torch.nn.Linear(4, 4, bias=False)
        self.head.weight = self.body[0].weight
        self.sizes = [1, 2]
        self.table = {"shift": torch.rand(4)}

    def forward(self, x):
        return self.head(self.body(x)) * self.scale * self.gain + self.table["shift"]


class Shifted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + OFFSET


MODULES = {
    "scripted": lambda: script(Net().eval()),
    "traced": lambda: trace(Shifted(4, 4), INPUT),
    "frozen": lambda: freeze(script(Net().eval())),
}


@pytest.fixture(scope="module")
def scripted():
    return MODULES["scripted"]().save_to_buffer()


def assert_same_module(got, data):
    want = torch_jit_load(io.BytesIO(data))
    assert type(got) is type(want)
    assert got.code == want.code
    assert_same(got.state_dict(keep_vars=True), want.state_dict(keep_vars=True))
    assert_same(got(INPUT).detach(), want(INPUT).detach())


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("map_location", [None, "cpu"])
def test_jit_load_gives_the_same_module(write, kind, map_location):
    data = MODULES[kind]().save_to_buffer()
    assert_same_module(tensorlift.jit.load(write(data), map_location), data)


def test_jit_load_reads_a_file_object_from_its_position(scripted):
    file = io.BytesIO(b"header" + scripted)
    file.seek(6)
    assert_same_module(tensorlift.jit.load(file), scripted)


def test_jit_load_reads_a_rezipped_archive(write, scripted):
    got = tensorlift.jit.load(write(deflated(scripted)), host_budget=256 * KIB)
    assert_same_module(got, scripted)


def test_jit_load_moves_an_archive_from_a_gpu(write, scripted):
    path = write(retagged(scripted, "cuda:99"))
    assert_same_module(tensorlift.jit.load(path, "cpu"), scripted)
    with pytest.raises(tensorlift.DeviceUnavailableError, match="cuda:99"):
        tensorlift.jit.load(path)


def test_jit_load_fills_extra_files(write):
    path = write(MODULES["traced"]().save_to_buffer(_extra_files={"labels.txt": "cat dog"}))
    ours, theirs = {"labels.txt": "", "absent": ""}, {"labels.txt": "", "absent": ""}
    tensorlift.jit.load(path, _extra_files=ours)
    torch_jit_load(path, _extra_files=theirs)
    assert ours == theirs
    assert ours["labels.txt"] == b"cat dog"


def test_jit_load_verifies_checksums(write):
    layer = torch.nn.Linear(4, 4)
    layer.weight.data = noise(4, 4)
    path = write(flipped(script(layer).save_to_buffer(), layer.weight))
    with pytest.raises(tensorlift.CorruptError, match=r"weight.*checksum"):
        tensorlift.jit.load(path)
    assert tensorlift.jit.load(path, verify=False).weight.shape == (4, 4)


def test_jit_load_reports_progress(write, scripted):
    calls = []
    tensorlift.jit.load(write(scripted), progress=lambda *counts: calls.append(counts))
    done, total = calls[-1]
    assert done == total > 0


def test_tensors_have_the_names_of_the_state_dict(write, scripted):
    path = write(scripted)
    want = dict(torch_jit_load(path).state_dict())
    with tensorlift.safe_open(path) as file:
        for name, values in want.items():
            assert_same(file.get_tensor(name), values)
    report = cli_json("inspect", path)
    assert report["format"] == "torchscript"
    storages = {item["name"]: item["storage"] for item in report["tensors"]}
    assert set(want) <= set(storages)
    assert storages["head.weight"] == storages["body.0.weight"]


def test_constants_are_listed_apart_from_parameters(write):
    module = MODULES["traced"]()
    with tensorlift.safe_open(write(module.save_to_buffer())) as file:
        tensors = dict(file.tensors())
    for name, values in module.state_dict().items():
        assert_same(tensors.pop(name), values)
    assert_same(list(tensors.values()), [OFFSET])


def test_load_names_the_call_that_reads_an_archive(write, scripted):
    with pytest.raises(tensorlift.UnsupportedError, match=r"TorchScript.*jit\.load"):
        tensorlift.load(write(scripted))


def test_the_unsafe_mode_hands_an_archive_to_jit_load(write, scripted):
    with pytest.warns(UserWarning, match="TorchScript"):
        got = tensorlift.load(write(scripted), weights_only=False)
    assert_same_module(got, scripted)


@pytest.mark.parametrize("legacy", [False, True])
def test_jit_load_names_the_call_that_reads_a_checkpoint(write, legacy):
    with pytest.raises(tensorlift.UnsupportedError, match=r"tensorlift\.load"):
        tensorlift.jit.load(write(saved({"w": OFFSET}, legacy)))


def test_a_missing_record_is_reported(write, scripted):
    records = unzipped(scripted)
    del records["data/1"]
    with pytest.raises(tensorlift.CorruptError, match="is missing"):
        tensorlift.jit.load(write(zipped(records)))


def test_the_first_torchscript_format_is_recognised(write):
    path = write(zipped({"version": b"1\n", "model.json": b"{}", "tensors/0": bytes(4)}))
    assert "torchscript" in diagnosis(path, tensorlift.UnsupportedError)
