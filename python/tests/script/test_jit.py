"""jit.load: weights, constants and the devices in traced code all follow map_location."""

import io
from typing import NamedTuple

import pytest
import torch
from support import fake
from support.assemble import deflated, flipped, unzipped
from support.compare import assert_same
from support.models import ABSENT_GPU, INPUT, TiedNet, assert_computes_like, traced_on
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

import tensorlift


class Factory(TiedNet):
    """Tracing writes the device of the input into the code, and `shift` into the constants."""

    def forward(self, x):
        return super().forward(x) + torch.ones(4, device=x.device)


class Containers(TiedNet):
    def __init__(self):
        super().__init__()
        self.parts = (torch.rand(4), [torch.rand(4)], {"key": torch.rand(4)})

    def forward(self, x):
        return self.last(x) * self.parts[0] + self.parts[1][0] - self.parts[2]["key"]


class Pair(NamedTuple):
    gain: torch.Tensor
    bias: torch.Tensor


class Named(TiedNet):
    pair: Pair

    def __init__(self):
        super().__init__()
        self.pair = Pair(torch.rand(4), torch.rand(4))

    def forward(self, x):
        return self.last(x) * self.pair.gain + self.pair.bias


class Offset:
    def __init__(self, values: torch.Tensor):
        self.values = values


class Boxed(TiedNet):
    """Holds a tensor in an instance of a TorchScript class."""

    def __init__(self):
        super().__init__()
        self.offset = Offset(torch.rand(4))

    def forward(self, x):
        return self.last(x) + self.offset.values


class Restored(torch.nn.Module):
    """Computes an attribute from the saved data while it is loaded."""

    def __init__(self):
        super().__init__()
        self.doubled = torch.rand(4)

    @torch.jit.export
    def __getstate__(self):
        return self.doubled / 2, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.doubled = state[0] * 2
        self.training = state[1]

    def forward(self, x):
        return x * self.doubled


class Labelled(TiedNet):
    def forward(self, x):
        return self.first(x), "cuda:99"


FORMS = {
    "scripted": (TiedNet, script),
    "containers": (Containers, script),
    "namedtuple": (Named, script),
    "instance": (Boxed, script),
    "setstate": (Restored, script),
    "traced": (Factory, lambda net: trace(net, INPUT, check_trace=False)),
    "frozen": (TiedNet, lambda net: freeze(script(net))),
}


def exported(form, **options):
    make, export = FORMS[form]
    net = make().eval()
    return net, export(net).save_to_buffer(**options)


def traced_on_a_gpu():
    net, archive = exported("traced")
    archive = traced_on(ABSENT_GPU, archive)
    records = unzipped(archive)
    assert "constants/0" in records
    assert any(f'torch.device("{ABSENT_GPU}")'.encode() in data for data in records.values())
    return net, archive


@pytest.mark.parametrize(
    "map_location",
    ["cpu", "cpu:0", torch.device("cpu"), {"cuda": "cpu"}, {ABSENT_GPU: "cpu"}, lambda s, _: s],
    ids=["string", "indexed", "device", "type", "dict", "callable"],
)
def test_a_module_traced_on_a_gpu_runs_on_the_cpu(map_location):
    net, archive = traced_on_a_gpu()
    assert_computes_like(tensorlift.jit.load(io.BytesIO(archive), map_location), net, "cpu")


def test_a_string_that_looks_like_a_device_is_left_alone():
    archive = traced_on(ABSENT_GPU, script(Labelled()).save_to_buffer())
    assert tensorlift.jit.load(io.BytesIO(archive), "cpu")(INPUT)[1] == "cuda:99"


def test_a_dict_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="map_location.*cpu"):
        tensorlift.jit.load(io.BytesIO(exported("scripted")[1]), {"cuda": "meta"})


def test_meta_gives_a_module_without_data():
    module = tensorlift.jit.load(io.BytesIO(exported("scripted")[1]), "meta")
    assert tensorlift.misplaced(module, "meta") == []
    assert module(INPUT.to("meta")).shape == INPUT.shape


def test_misplaced_looks_into_a_script_module():
    names = tensorlift.misplaced(script(TiedNet()), "meta")
    assert {"first.weight", "last.scale", "shift"} <= set(names)


@pytest.mark.parametrize("form", FORMS)
def test_a_module_runs_on_the_device(other_device, form):
    net, archive = exported(form)
    module = tensorlift.jit.load(io.BytesIO(archive), other_device)
    assert isinstance(module, torch.jit.ScriptModule)
    assert tensorlift.misplaced(module, other_device) == []
    for _ in range(3):  # TorchScript optimises the code after the first calls.
        assert_computes_like(module, net, other_device)


def test_a_module_traced_on_a_gpu_runs_on_the_device(write, device):
    net, archive = traced_on_a_gpu()
    module = tensorlift.jit.load(write(deflated(archive)), {"cuda": device})
    assert_computes_like(module, net, device)


def test_a_callable_may_return_the_device(other_device):
    net, archive = traced_on_a_gpu()
    module = tensorlift.jit.load(io.BytesIO(archive), lambda *_: other_device)
    assert_computes_like(module, net, other_device)


def test_none_restores_the_saved_device(other_device):
    net, archive = exported("traced")
    module = tensorlift.jit.load(io.BytesIO(traced_on(str(other_device), archive)))
    assert_computes_like(module, net, other_device)


def test_weights_keep_their_names_ties_and_gradients(device, panel):
    net, archive = exported("scripted")
    module = tensorlift.jit.load(io.BytesIO(archive), device)
    tensors = (net.first.weight, net.first.scale, net.last.scale, net.shift)
    assert panel.uploaded_bytes == sum(tensor.nbytes for tensor in tensors)
    assert_same(dict(module.state_dict()), dict(net.state_dict()), device, exact=False)
    assert module.last.weight is module.first.weight
    assert module.first.weight.requires_grad
    assert module.first.weight.is_leaf


@pytest.mark.kinds(*fake.WITH_ALIASING_VIEWS)
def test_buffers_that_share_a_storage_still_alias(device):
    net, base = TiedNet(), torch.rand(6)
    net.first.scale, net.last.scale = base[:4], base[2:]
    module = tensorlift.jit.load(io.BytesIO(script(net).save_to_buffer()), device)
    module.first.scale.copy_(torch.zeros(4))
    assert module.last.scale.cpu().tolist() == [0, 0, *base[4:].tolist()]


def test_extra_files_are_filled(device):
    archive = exported("scripted", _extra_files={"labels.txt": "cat dog"})[1]
    files = {"labels.txt": ""}
    tensorlift.jit.load(io.BytesIO(archive), device, files)
    assert files == {"labels.txt": b"cat dog"}


def test_a_damaged_constant_is_named(device):
    net, archive = exported("traced")
    with pytest.raises(tensorlift.CorruptError, match=r"CONSTANTS\.c0"):
        tensorlift.jit.load(io.BytesIO(flipped(archive, net.shift)), device)
