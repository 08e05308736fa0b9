"""A layer that load_into left on `meta` takes no real data."""

import copy
import inspect
import io

import pytest
import torch
from support.assemble import saved
from torch import nn

import tensorlift


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.attention = nn.MultiheadAttention(2, 1)
        self.inner = nn.Sequential(nn.Identity())
        self.inner[0].scales = nn.ParameterList([nn.Parameter(torch.ones(2))])

    def forward(self, x):
        x = self.normed(self.first(x))
        return self.head(self.inner(self.attention(x, x, x)[0]))


WHOLE, X = Net(), torch.ones(1, 2)


def without(name):
    state = {key: value for key, value in WHOLE.state_dict().items() if key != name}
    with tensorlift.deferred():
        model = Net()
    with pytest.warns(UserWarning, match="meta"):
        tensorlift.load_into(model, io.BytesIO(saved(state)), strict=False)
    return model


@pytest.mark.parametrize(
    "name",
    [
        "head.weight",
        "attention.out_proj.weight",
        "inner.0.scales.0",
        "normed.parametrizations.weight.original1",
    ],
)
def test_a_call_names_the_weight_also_in_a_copy(name):
    model = without(name)
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(tensorlift.ArgumentError, match=name):
            each(X)


def test_other_layers_and_meta_inputs_pass():
    model = without("head.weight")
    assert model.first(X).equal(WHOLE.first(X))
    assert model.head(X.to("meta")).is_meta
    assert list(inspect.signature(model.head.forward).parameters) == ["input"]


@pytest.mark.parametrize("way", ["load_into", "assignment", "hook"])
def test_it_works_once_it_is_filled(way):
    model = without("head.weight")
    if way == "load_into":
        tensorlift.load_into(model, io.BytesIO(saved(WHOLE.state_dict())))
    elif way == "assignment":
        model.head.weight = WHOLE.head.weight
    else:
        model.head.register_forward_pre_hook(lambda m, _: setattr(m, "weight", WHOLE.head.weight))
    assert model(X).equal(WHOLE(X))
    assert "forward" not in vars(model.head)
