"""load_into gives what load_state_dict gives, for modules that bring their own loading code."""

import contextlib
import copy
import io
import os
import types
import warnings
from collections import OrderedDict

import pytest
import torch
from support.assemble import as_safetensors, flipped, saved
from support.common import MIB, noise, read_bytes, run_forked
from support.compare import assert_same
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import tensorlift

WIDTH = 200  # A weight is too large to wait in RAM.
SIZES = [[WIDTH] * 4] * 2


def linear():
    return nn.Linear(WIDTH, WIDTH)


def pre_hook(module, edit):
    module._register_load_state_dict_pre_hook(lambda state, prefix, *_: edit(state, prefix))
    return module


class Derived(nn.Linear):
    """Computes from its weight after each load."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_load_state_dict_post_hook(self.refresh)

    @staticmethod
    def refresh(module, _keys):
        module.seen = module.weight.detach().t().clone()


class Versioned(nn.Linear):
    _version = 3

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def _load_from_state_dict(self, state, prefix, notes, *rest):
        self.seen = notes.get("version")
        super()._load_from_state_dict(state, prefix, notes, *rest)


class Extra(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.seen = {"steps": int(torch.randint(99, ())), "table": torch.rand(WIDTH, WIDTH)}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Fused(nn.Module):
    """Fills one weight from two, through views of it, and keeps a third as it is."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2 * WIDTH, WIDTH))

    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data[:WIDTH].copy_(state[prefix + "q"])
        self.weight.data[WIDTH:] = state[prefix + "k"]
        self.seen = nn.Parameter(state[prefix + "kept"], requires_grad=False)


class Assigning(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)

    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data = state[prefix + "weight"]


class Stripping(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict({k.removeprefix("old."): v for k, v in state.items()}, strict)


def transposing():
    return pre_hook(
        linear(), lambda state, at: state.update({at + "weight": state[at + "weight"].t()})
    )


def doubling_in_place():
    return pre_hook(linear(), lambda state, at: state[at + "weight"][1:].mul_(2) is None and None)


def through_numpy():
    def edit(state, at):
        state[at + "weight"] = torch.from_numpy(state[at + "weight"].numpy() + 1)

    return pre_hook(linear(), edit)


def tied_with_a_hook():
    pair = nn.Sequential(Derived(), linear())
    pair[1].weight = pair[0].weight
    return pair


def observer():
    return torch.ao.quantization.PerChannelMinMaxObserver()


def used_observer():
    used = observer()
    used(torch.rand(5, 3))
    return used


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))


def wrapped():
    layer = nn.Linear(3, 3)
    layer.weight = nn.Parameter(TwoTensor(torch.rand(3, 3), torch.rand(3, 3)))
    return layer


def state_of(build):
    return lambda: build().state_dict()


def random_state(*names, shape=(WIDTH, WIDTH)):
    return lambda: {name: torch.rand(shape) for name in names}


# How to build the module, and the state dict if it is not that of another such module.
CASES = {
    "post hook": (Derived, None),
    "version": (lambda: nn.Sequential(Versioned()), None),
    "extra state": (lambda: nn.Sequential(Extra()), None),
    "transposing": (transposing, None),
    "in place": (doubling_in_place, None),
    "numpy": (through_numpy, None),
    "fused": (Fused, random_state("q", "k", "kept")),
    "assigning": (Assigning, None),
    "override": (
        lambda: Stripping(nn.Linear(WIDTH, WIDTH, bias=False)),
        random_state("old.0.weight"),
    ),
    "ties that differ": (tied_with_a_hook, state_of(lambda: nn.Sequential(linear(), linear()))),
    "old weight_norm": (
        lambda: nn.utils.parametrizations.weight_norm(linear()),
        state_of(lambda: nn.utils.weight_norm(linear())),
    ),
    "spectral_norm": (lambda: nn.utils.spectral_norm(linear()), None),
    "observer": (observer, state_of(used_observer)),
    "lazy": (lambda: nn.LazyLinear(WIDTH), state_of(linear)),
    "quantized": (quantized, None),
    "wrapper": (wrapped, None),
    "norm without a counter": (
        lambda: nn.Sequential(Derived(), nn.BatchNorm1d(WIDTH)),
        lambda: {
            name: torch.rand_like(values)
            for name, values in nn.Sequential(linear(), nn.BatchNorm1d(WIDTH)).state_dict().items()
            if "tracked" not in name
        },
    ),
}
NEED_REAL_WEIGHTS = ("quantized", "spectral_norm")  # To be built, or to load.


def outcome(module):
    """All that a load can have set, as values that compare."""

    def plain(value):
        if isinstance(value, TwoTensor):
            return plain([value.a, value.b])
        if isinstance(value, torch.Tensor):
            return (value.dequantize() if value.is_quantized else value).detach().cpu().tolist()
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return plain([module.state_dict(), [getattr(each, "seen", None) for each in module.modules()]])


def expectation(case):
    build, make_state = CASES[case]
    torch.manual_seed(0)
    data, reference = saved((make_state or state_of(build))()), build()
    reference.load_state_dict(torch.load(io.BytesIO(data), weights_only=False))
    return build, data, outcome(reference)


@pytest.fixture(autouse=True)
def _allow_the_wrapper(allow):
    allow(TwoTensor)


@pytest.mark.parametrize("how", ["real", "deferred", "inference"])
@pytest.mark.parametrize("case", CASES)
def test_the_result_is_that_of_load_state_dict(write, case, how):
    build, data, want = expectation(case)
    path = write(data)
    with torch.inference_mode(how == "inference" and case != "wrapper"):
        if how == "deferred" and case not in NEED_REAL_WEIGHTS:
            with tensorlift.deferred():
                module = build()
        else:
            module = build()
        parameters = list(module.parameters())
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*meta")
            assert tensorlift.load_into(module, path) == ([], [])
        path.write_bytes(bytes(len(data)))
        assert outcome(module) == want
    assert all(any(old is new for new in module.parameters()) for old in parameters)


@pytest.mark.kinds("storage", "opaque", "viewless")
@pytest.mark.parametrize("case", ["version", "transposing", "old weight_norm", "extra state"])
def test_so_it_is_on_a_device(write, device, case):
    build, data, want = expectation(case)
    module = build()
    tensorlift.load_into(module, write(data), device=device)
    assert {each.device for each in module.parameters()} == {device}
    assert outcome(module) == want


@pytest.mark.kinds("storage", "opaque")
def test_a_module_made_in_inference_mode_on_a_device(write, device):
    state = linear().state_dict()
    with torch.inference_mode():
        module = linear().to(device)
        tensorlift.load_into(module, write(saved(state)))
        assert module.weight.cpu().equal(state["weight"])


@pytest.mark.parametrize(
    "build", [nn.Linear, lambda *sizes: pre_hook(nn.Linear(*sizes), lambda *_: None)]
)
def test_a_deferred_weight_becomes_the_wrapper_that_the_file_has(write, build):
    source = wrapped()
    with tensorlift.deferred():
        module = build(3, 3)
    weight = module.weight
    tensorlift.load_into(module, write(saved(source.state_dict())))
    assert (module.weight is weight, type(weight)) == (True, TwoTensor)
    assert outcome(module) == outcome(source)


def test_with_torchs_option_to_swap_parameters(write):
    build, data, want = expectation("version")
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        tensorlift.load_into(module := build(), write(data))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert outcome(module) == want


@pytest.mark.parametrize(
    "options", [{"key": "net"}, {"rename": {"net": ""}}, {"rename": lambda name: name[4:]}], ids=str
)
def test_versions_and_extra_state_follow_a_key_or_a_renaming(write, options):
    source, module = (nn.Sequential(Versioned(), Extra()) for _ in range(2))
    tensorlift.load_into(module, write(saved({"net": source.state_dict(), "epoch": 1})), **options)
    source[0].seen = 3
    assert outcome(module) == outcome(source)


def test_other_values_beside_the_weights_are_no_keys(write):
    state = {**linear().state_dict(), "epoch": 1, "arguments": types.SimpleNamespace()}
    assert tensorlift.load_into(Derived(), write(saved(state))) == ([], [])


def test_a_post_hook_may_excuse_keys(write):
    module = linear()
    module.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    assert tensorlift.load_into(module, write(saved({"bias": torch.ones(WIDTH)}))) == ([], [])


@pytest.mark.parametrize("build", [linear, Versioned])
def test_keys_come_in_torchs_order(write, build):
    def nested():
        module = nn.Sequential(build(), nn.Sequential(build()))
        module.add_module("absent", None)
        return module

    names = ("1.0.x", "z", "0.weight.y", "absent.weight", "1.w", "0.bias", "2.bias")
    state = {name: torch.ones(WIDTH) for name in names}
    got = tensorlift.load_into(nested(), write(saved(state)), strict=False)
    assert got == nested().load_state_dict(state, strict=False)


def test_of_tied_names_the_modules_last_wins(write):
    pair = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    pair[1].weight = pair[0].weight
    state = {"1.weight": torch.ones(1, 1), "0.weight": torch.zeros(1, 1)}
    tensorlift.load_into(pair, write(as_safetensors(state)))
    assert pair[0].weight.item() == 1


def test_a_counter_is_missing_from_a_file_that_should_have_it(write):
    state = nn.BatchNorm1d(1).state_dict()
    del state["num_batches_tracked"]
    got = tensorlift.load_into(nn.BatchNorm1d(1), write(saved(state)), strict=False)
    assert (
        got
        == nn.BatchNorm1d(1).load_state_dict(state, strict=False)
        == (["num_batches_tracked"], [])
    )


def test_a_state_dict_that_was_once_assigned_keeps_ties(write):
    state = tied_with_a_hook().state_dict()
    tied_with_a_hook().load_state_dict(state, assign=True)
    tensorlift.load_into(pair := tied_with_a_hook(), write(saved(state)))
    assert pair[0].weight is pair[1].weight


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("key", [None, "model"])
def test_a_pickled_modules_keys_are_its_state_dicts(write, key, protocol):
    def build():
        module = nn.Sequential(nn.LSTM(2, 2), nn.BatchNorm1d(2))
        module.stride, module[0].anchors = torch.rand(1), [torch.rand(2)]
        module.register_buffer("grid", torch.rand(2), persistent=False)
        return module

    source, module = build(), build()
    grid = module.grid.clone()
    data = saved({key: source} if key else source, pickle_protocol=protocol)
    assert tensorlift.load_into(module, write(data), key=key) == ([], [])
    assert outcome(module) == outcome(source)
    assert module.grid.equal(grid)


@pytest.mark.parametrize("build", [linear, Derived])
@pytest.mark.parametrize(
    ("arrange", "advice", "options"),
    [
        (lambda state: {"net": state, "rng": torch.ones(1)}, 'key="net"', {"key": "net"}),
        (
            lambda state: {f"module.{k}": v for k, v in state.items()},
            'key="module"',
            {"key": "module"},
        ),
        (
            lambda state: {k[5:]: v for k, v in state.items()},
            '{"": "body"}',
            {"rename": {"": "body"}},
        ),
        (
            lambda state: {f"old{k[4:]}": v for k, v in state.items()},
            '{"old": "body"}',
            {"rename": {"old": "body"}},
        ),
    ],
    ids=["nested", "prefixed", "bare", "renamed"],
)
def test_a_mismatch_suggests_what_would_fit(write, build, arrange, advice, options):
    module = nn.Sequential(OrderedDict(body=nn.Sequential(build(), build())))
    path = write(saved(arrange(module.state_dict())))
    with pytest.raises(tensorlift.ArgumentError) as caught:
        tensorlift.load_into(module, path)
    assert advice in str(caught.value)
    assert tensorlift.load_into(module, path, **options) == ([], [])


def test_a_wrong_shape_is_named(write):
    with pytest.raises(tensorlift.ArgumentError, match=r"mismatch for weight.*\[2, 2\]"):
        tensorlift.load_into(Versioned(), write(saved(nn.Linear(2, 2).state_dict())))


@pytest.mark.parametrize("build", [Derived, transposing, Versioned])
def test_a_failure_keeps_its_type_and_leaves_no_weight_half_made(write, build):
    state = {"weight": noise(WIDTH, WIDTH), "bias": noise(WIDTH, seed=1)}
    with tensorlift.deferred():
        module = build()
    with pytest.raises(tensorlift.CorruptError, match=r"weight.*checksum"):
        tensorlift.load_into(module, write(flipped(saved(state), state["weight"])))
    assert all(each.is_meta for each in module.parameters())


def test_a_missing_weight_that_a_hook_looked_at_is_still_reported(write):
    with tensorlift.deferred():
        module = Derived()
    with pytest.warns(UserWarning, match="meta.*weight"):
        tensorlift.load_into(module, write(saved({"bias": torch.ones(WIDTH)})), strict=False)


def test_a_model_that_accelerate_would_keep_running_from_its_old_weights(write):
    module = nn.Sequential(linear())
    path = write(saved(module.state_dict()))
    module[0]._hf_hook = types.SimpleNamespace(offload=True)
    with pytest.raises(tensorlift.UnsupportedError, match="accelerate"):
        tensorlift.load_into(module, path)


@pytest.mark.parametrize("offloaded", ["whole", "part"])
def test_an_offloaded_module_is_refused_from_above_and_below(write, offloaded):
    module = nn.Sequential(linear())
    path = write(saved(module.state_dict()))
    tensorlift.offload(module if offloaded == "whole" else module[0], "disk")
    with pytest.raises(tensorlift.ArgumentError, match="offloaded"):
        tensorlift.load_into(module[0] if offloaded == "whole" else module, path, strict=False)


def test_hooks_that_do_not_look_cost_no_second_read(write):
    def build():
        return pre_hook(nn.Sequential(*(Versioned() for _ in range(50))), lambda *_: None)

    path, module = write(saved(build().state_dict())), build()
    tensorlift.load_into(copy.deepcopy(module), path)
    before = read_bytes()
    tensorlift.load_into(module, path)
    assert 1 <= (read_bytes() - before) / (50 * WIDTH * WIDTH * 4) < 1.1


def test_hooks_that_look_at_every_weight_take_little_ram(write):
    def look(state, _prefix):
        assert all(tensor.view(-1)[::1024].sum() == 1024 for tensor in state.values())

    module = pre_hook(nn.ParameterList(torch.zeros(MIB) for _ in range(32)), look)
    path = write(saved({str(i): torch.ones(MIB) for i in range(32)}))
    assert run_forked(lambda: tensorlift.load_into(module, path, host_budget=4 * MIB)) < 32 * MIB


def test_a_failed_load_of_dtensors_changes_nothing(write, tmp_path):
    def job():
        from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        module, before = nn.Linear(8, 8, bias=False), torch.rand(8, 8)
        mesh = init_device_mesh("cpu", (1,))
        module.weight = nn.Parameter(distribute_tensor(before.clone(), mesh, [Shard(0)]))
        state = {"weight": noise(8, 8)}
        with pytest.raises(tensorlift.CorruptError):
            tensorlift.load_into(
                module, write(flipped(saved(state), state["weight"])), dtype="float16"
            )
        assert_same(module.weight.to_local().detach(), before, exact=False)

    run_forked(job)


def tied_by_memory():
    layers = nn.Sequential(linear(), linear(), linear(), linear())
    layers[1].weight.data = layers[0].weight.data
    layers[2].weight = nn.Parameter(layers[0].weight.t())
    layers[3].bias = nn.Parameter(layers[0].weight[5])
    return layers


@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize("source", [tied_by_memory, lambda: nn.Sequential(*map(nn.Linear, *SIZES))])
def test_weights_that_share_memory_go_on_sharing_it(write, source, is_deferred):
    state, want = source().state_dict(), tied_by_memory()
    want.load_state_dict(state)
    with tensorlift.deferred() if is_deferred else contextlib.nullcontext():
        module = tied_by_memory()
    tensorlift.load_into(module, write(saved(state)))
    assert_same(dict(module.state_dict()), dict(want.state_dict()))


def test_a_deferred_wrapper_is_not_filled_from_a_plain_file(write):
    module = nn.Linear(3, 3)
    data = saved(module.state_dict())
    module.weight = nn.Parameter(TwoTensor(*(torch.empty(3, 3, device="meta") for _ in "ab")))
    with pytest.raises(tensorlift.ArgumentError, match="cannot fill the module's TwoTensor"):
        tensorlift.load_into(module, write(data))
