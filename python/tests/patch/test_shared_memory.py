"""The patch gives a tensor other memory only if nothing else would notice."""

import pytest
import torch
from support.common import noise
from torch import nn

import tensorlift
from tensorlift._compat import private
from tensorlift._patch import file_backed, scratch_tensors

pytestmark = pytest.mark.kinds("directml")

VALUES = noise(300, 300).nan_to_num()


@pytest.fixture(autouse=True, params=["counted", "uncounted"])
def _patched(request, monkeypatch, device):
    """The torch of torch-directml cannot count the users of a storage."""
    if request.param == "uncounted":
        monkeypatch.setattr(private.storage_use_count, "attribute", "_gone")
    with tensorlift.patch(device):
        yield


def register(module, count):
    for index in range(count):
        module.register_parameter(f"small{index}", nn.Parameter(torch.ones(1)))


def test_a_parameter_moves_to_a_file_once_nothing_shares_its_memory():
    module, local = nn.Module(), VALUES.clone()
    module.weight = nn.Parameter(local)
    local[0, 0] = 5
    assert not file_backed.is_backed(module.weight)
    assert module.weight[0, 0] == 5
    del local
    register(module, 1)
    assert file_backed.is_backed(module.weight)
    assert module.weight[0, 0] == 5
    assert module.weight[1:].equal(VALUES[1:])


def test_a_storage_that_the_program_holds_stays_the_parameters():
    module, weight = nn.Module(), nn.Parameter(VALUES.clone())
    storage = weight.untyped_storage()
    module.weight = weight
    assert weight.data_ptr() == storage.data_ptr()


def test_a_parameter_that_stays_shared_is_not_copied_at_every_turn(monkeypatch):
    copies, like = [], scratch_tensors.zeros_like
    monkeypatch.setattr(
        scratch_tensors, "zeros_like", lambda *args: copies.append(1) or like(*args)
    )
    module, local = nn.Module(), VALUES.clone()
    module.weight = nn.Parameter(local)
    register(module, 200)
    assert module.weight.data_ptr() == local.data_ptr()
    assert len(copies) < 10
