"""deferred: the constructors that it takes, and the tensors that it leaves alone."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from support.assemble import saved
from support.common import HANG_SECONDS
from torch import nn
from torch.nn.utils import parametrizations, prune

import tensorlift

STEPS = {}


def step(function):
    """A part of a constructor, which has made `self.layer` and the buffer `self.average`."""
    STEPS[function.__name__] = function
    return function


class Built(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("average", torch.zeros(4, 4))
        self.register_buffer("ramp", torch.arange(4.0), persistent=False)
        finish(self)


@step
def sets_data(self):
    self.layer.weight.data = torch.ones(6, 4, dtype=torch.float64)


@step
def sets_a_buffers_data(self):
    self.average.data = self.layer.weight.data.clone()


@step
def computes_with_real_tensors(self):
    weight = self.layer.weight.data
    weight *= torch.rand(4)
    weight[1] = self.ramp
    weight[torch.eye(4, dtype=torch.bool)] = 0
    self.wide = nn.Parameter(torch.cat([torch.ones(1, 4), weight]) @ torch.eye(4))
    self.gain = nn.Parameter(torch.stack([weight.sum(), torch.tensor(1.0)]))


@step
def copies_a_weight_to_a_buffer(self):
    self.average.data.copy_(self.layer.weight.data)


@step
def adds_a_weight_to_part_of_a_buffer(self):
    self.average[0] += self.layer.bias.detach()


@step
def writes_a_buffer_with_out(self):
    torch.mul(self.layer.weight.detach(), self.ramp, out=self.average)


@step
def runs_a_layer_to_find_a_size(self):
    self.features = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Flatten())
    self.head = nn.Linear(self.features(torch.zeros(2, 1, 8)).shape[1], 2)


@step
def normalises_weights(self):
    self.layers = nn.ModuleList(
        wrap(nn.Linear(4, 4))
        for wrap in (
            *(nn.utils.weight_norm, nn.utils.spectral_norm),
            *(parametrizations.weight_norm, parametrizations.spectral_norm),
        )
    )


@step
def has_rnns(self):
    self.rnns = nn.ModuleList([nn.LSTM(4, 4, 2, bidirectional=True), nn.GRU(4, 4)])


@step
def copies_and_ties_layers(self):
    self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    self.twin = copy.deepcopy(self.layer)
    self.twin.bias = self.layer.bias


@step
def moves_itself(self):
    self.more = nn.Linear(4, 4, device="cpu").to("cpu", torch.float64)


@step
def makes_parameters_in_other_ways(self):
    class Direct(nn.Parameter):
        def __new__(cls, data):
            return torch.Tensor._make_subclass(cls, data, True)

    self.old_style = nn.Parameter(torch.Tensor(2, 2).zero_())
    self.from_numpy = nn.Parameter(torch.from_numpy(torch.ones(2, device="cpu").numpy()))
    self.direct = Direct(torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*still on the meta")  # What weight_norm computes at each call.
@pytest.mark.parametrize("name", STEPS)
def test_a_constructor_works_and_its_module_loads(write, name):
    torch.manual_seed(0)
    want = Built(STEPS[name]).state_dict()
    with tensorlift.deferred():
        model = Built(STEPS[name])
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.ramp.tolist() == [0, 1, 2, 3]
    assert model.average.is_meta == ("buffer" in name)
    tensorlift.load_into(model, write(saved(want)))
    torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)


def test_a_real_tensor_that_takes_only_a_shape_from_a_parameter_stays_real():
    with tensorlift.deferred():
        ones = torch.ones(1).expand_as(nn.Linear(2, 2).bias)
    assert ones.tolist() == [1, 1]


def _borrow(trained, weight):
    layer = nn.Linear(4, 4)
    layer.weight, layer.bias = weight, trained.bias
    return layer


def _give_data(trained):
    layer = _borrow(trained, nn.Parameter(torch.empty(4, 4)))
    layer.weight.data = trained.weight.data
    return layer


def _renew_data(trained):
    trained.weight.data = torch.tensor(trained.weight.tolist())
    return _borrow(trained, trained.weight)


REUSES = {
    "borrowed": lambda trained: _borrow(trained, trained.weight),
    "wrapped": lambda trained: _borrow(trained, nn.Parameter(trained.weight)),
    "cloned": lambda trained: _borrow(trained, nn.Parameter(trained.weight.data.clone())),
    "copied": lambda trained: _borrow(trained, copy.deepcopy(trained).weight),
    "given as data": _give_data,
    "with new data": _renew_data,
    "old weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "pruned": lambda trained: prune.identity(trained, "weight"),
}


@pytest.mark.parametrize("reuse", REUSES)
def test_a_weight_that_existed_keeps_its_values(reuse):
    torch.manual_seed(0)
    trained, x = nn.Linear(4, 4), torch.ones(4)
    want = trained(x)
    gc.freeze()  # Hides it from the collector's lists.
    try:
        with tensorlift.deferred():
            made = REUSES[reuse](trained)
    finally:
        gc.unfreeze()
    torch.testing.assert_close([trained(x), made(x)], [want, want])


def test_a_tensor_that_existed_keeps_its_values():
    table = torch.ones(200, 200)
    with tensorlift.deferred():
        layer = nn.Embedding.from_pretrained(table)
        with pytest.raises(NotImplementedError):
            table[0].copy_(layer.weight[0])
    assert (layer.weight.is_meta, table.sum().item()) == (True, 40_000)


def test_a_weight_that_was_loaded_inside_the_block_is_kept(write):
    path = write(saved(nn.Linear(4, 4).state_dict()))
    with tensorlift.deferred():
        loaded = nn.Linear(4, 4)
        tensorlift.load_into(loaded, path)
        _borrow(loaded, loaded.weight)
    assert loaded.weight.equal(torch.load(path, weights_only=True)["weight"])


def test_a_weight_that_another_thread_made_meanwhile_is_kept():
    with ThreadPoolExecutor(1) as pool, tensorlift.deferred():
        other = pool.submit(nn.Linear, 4, 4).result()
        _borrow(other, other.weight)
    assert not other.weight.is_meta


def test_blocks_of_two_threads_overlap_and_leave_torch_as_it_was():
    before, entered, left = set(vars(type(nn.Parameter))), threading.Event(), threading.Event()

    def build():
        with tensorlift.deferred():
            entered.set()
            assert left.wait(HANG_SECONDS)
            return nn.Linear(2, 2)

    with ThreadPoolExecutor(1) as pool:
        with tensorlift.deferred():
            other = pool.submit(build)
            assert entered.wait(HANG_SECONDS)
        left.set()
        assert other.result().weight.is_meta
    assert set(vars(type(nn.Parameter))) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.FloatTensor([1, 2]),
        lambda: torch.from_numpy(numpy.array([1.0, 2.0])),
        lambda: torch.arange(2.0, device="cpu") + 1,
    ],
    ids=["old class", "numpy", "named device"],
)
def test_a_constructor_may_read_what_meta_would_leave_real(make):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(make())
            self.total = self.weight.sum().item()

    with torch.device("meta"):
        assert Scaled().total == 3
    with tensorlift.deferred():
        module = Scaled()
    assert (module.total, module.weight.is_meta) == (3, True)
