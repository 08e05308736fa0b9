"""What the guards of an offloaded module assume of torch's private names."""

import pytest
from support.assemble import saved
from torch import nn

import tensorlift
from tensorlift._compat import private

GUARD_NAMES = (private.forward_pre_hooks, private.load_from_state_dict)


def test_pre_hooks_run_in_the_order_of_their_table():
    module, ran = nn.Identity(), []
    for at in range(2):
        module.register_forward_pre_hook(lambda *_, at=at: ran.append(at))
    hooks = private.forward_pre_hooks.of(module)
    hooks.move_to_end(next(iter(hooks)))
    module(None)
    assert ran == [1, 0]


def test_load_state_dict_asks_each_instance_to_load_its_own_state():
    model, prefixes = nn.Sequential(nn.Identity()), []
    private.load_from_state_dict.set(model[0], lambda _state, prefix, *_: prefixes.append(prefix))
    model.load_state_dict({})
    assert prefixes == ["0."]


@pytest.mark.parametrize("name", GUARD_NAMES, ids=lambda name: name.attribute)
def test_without_one_no_weight_is_dropped(write, monkeypatch, name):
    layer = nn.Linear(2, 2)
    tensorlift.load_into(layer, write(saved(layer.state_dict())))
    monkeypatch.setattr(name, "attribute", "_gone")
    with pytest.raises(tensorlift.UnsupportedError, match=name.path):
        tensorlift.offload(layer, "source")
    assert not layer.weight.is_meta
