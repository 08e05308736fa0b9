"""The test device has the behaviours that the other tests rely on."""

import copy
import io

import pytest
import torch
from torch import nn

from support import fake
from support.assemble import saved
from support.common import MIB, torch_load


def test_storage_is_there_or_not(device, kind):
    assert torch._C._has_storage(torch.ones(2).to(device)) == kind.has_storage


def test_a_write_to_a_view_reaches_its_base_only_if_views_alias(device, kind):
    base = torch.zeros(3).to(device)
    if kind.views == "none":
        with pytest.raises(NotImplementedError):
            base.narrow(0, 1, 1)
    else:
        base.narrow(0, 1, 1).copy_(torch.ones(1))
        assert base.cpu().tolist() == [0, kind.views == "alias", 0]


@pytest.mark.kinds("storage", "opaque")
def test_bytes_are_counted(device, panel):
    before = panel.live_bytes
    tensor = torch.empty(MIB, dtype=torch.uint8).to(device)
    assert (panel.live_bytes - before, panel.uploaded_bytes, panel.copies) == (MIB, MIB, 1)
    del tensor
    assert (panel.live_bytes, panel.peak_bytes) == (before, before + MIB)


@pytest.mark.kinds(*fake.WITHOUT_STORAGE)
def test_operators_refuse_a_tensor_on_the_cpu(device):
    with pytest.raises(RuntimeError, match=r"same device|unbox expects"):
        torch.mm(torch.ones(2, 2).to(device), torch.ones(2, 2))


@pytest.mark.kinds("directml")
def test_torch_cannot_load_onto_directml(device):
    with pytest.raises((TypeError, RuntimeError)):
        torch_load(io.BytesIO(saved(torch.ones(2))), map_location=device)
    assert torch.ones(2).untyped_storage().privateuseone().device.type == "cpu"


@pytest.mark.kinds("opaque")
def test_only_scalars_and_indices_may_stay_on_the_cpu(device):
    on_cpu = torch.arange(3)
    on_device = on_cpu.to(device)
    assert (on_device[torch.tensor([2, 1])] * torch.tensor(2)).cpu().tolist() == [4, 2]
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([on_device, on_cpu])
    with pytest.raises(RuntimeError, match="same device"):
        on_cpu[on_device]


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    "lstm": lambda: nn.LSTM(8, 4, bidirectional=True),
}


@pytest.mark.kinds("storage", "directml")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_compute_what_the_cpu_does(device, name):
    plain, batch = LAYERS[name](), torch.randn(2, 3, 8)
    moved = copy.deepcopy(plain).to(device)
    torch.testing.assert_close(
        (moved(batch.to(device)), moved.state_dict()),
        (plain(batch), plain.state_dict()),
        check_device=False,
    )
