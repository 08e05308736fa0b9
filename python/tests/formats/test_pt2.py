"""The weights in what torch.export.save writes."""

import io

import pytest
import torch
from support.assemble import flipped
from support.common import cli_json, diagnosis
from support.compare import assert_same

import tensorlift


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.turned = torch.nn.Parameter(torch.rand(3, 4).t())
        self.register_buffer("scale", torch.rand(3).bfloat16())
        self.register_buffer("count", torch.tensor(7))

    def forward(self, x):
        return self.tied(self.first(x)) @ self.turned * self.scale + self.count


@pytest.fixture(scope="module")
def archive():
    file = io.BytesIO()
    torch.export.save(torch.export.export(Net(), (torch.ones(4),)), file)
    return file.getvalue()


def test_they_equal_torch_s(archive, write):
    want = torch.export.load(io.BytesIO(archive)).state_dict
    path = write(archive, "model.pt2")
    for source in (path, path.parent, io.BytesIO(archive)):
        got = tensorlift.load(source)
        assert list(got) == list(want)
        for name, values in want.items():
            assert_same(got[name].detach(), values.detach(), exact=False)
        assert got["first.weight"].data_ptr() == got["tied.weight"].data_ptr()
    assert cli_json("inspect", path)["format"] == "pt2"


def test_damage(archive, write):
    bias = tensorlift.load(io.BytesIO(archive))["first.bias"].detach()
    assert "checksum" in diagnosis(write(flipped(archive, bias), "model.pt2"))


def test_a_program_that_was_exported_on_meta(tmp_path):
    with torch.device("meta"):
        program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    torch.export.save(program, tmp_path / "m.pt2")
    if b"serialized_state_dict" in (tmp_path / "m.pt2").read_bytes():
        # The older layout holds what torch.save writes, which can describe such a tensor.
        assert tensorlift.load(tmp_path / "m.pt2")["weight"].is_meta
        return
    with pytest.raises(tensorlift.UnsupportedError, match=r'"weight".*without its data'):
        tensorlift.load(tmp_path / "m.pt2")
