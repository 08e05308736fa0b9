"""load_into and deferred, on the CPU."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.assemble import WRITERS, call, flipped, saved, zip_file
from support.common import MIB, noise, run_forked
from support.compare import assert_same
from support.net import (
    BUDGET,
    INPUT,
    STATE,
    TARGETS,
    Net,
    assert_equals,
    assert_identical,
    assert_runs_like,
    empty_net,
    interrupt,
    tensors_of,
)
from torch import nn

import tensorlift


def without(*names):
    return {name: values for name, values in STATE.items() if name not in names}


@pytest.fixture
def path(write):
    return write(saved(STATE))


@TARGETS
@pytest.mark.parametrize("form", WRITERS)
def test_every_format_keeps_identity_and_ties(write, form, build):
    net = build()
    parameters = dict(net.named_parameters(remove_duplicate=False))
    file = write(WRITERS[form]({name: values.clone() for name, values in STATE.items()}))
    assert tensorlift.load_into(net, file, host_budget=BUDGET) == ([], [])
    assert_equals(net, Net())
    assert_identical(tensors_of(net), parameters)
    assert_runs_like(net, Net())


def test_ties_survive_where_assign_loses_them(path):
    theirs, ours = empty_net(), empty_net()
    theirs.load_state_dict(STATE, assign=True)
    tensorlift.load_into(ours, path)
    assert (len(list(theirs.parameters())), len(list(ours.parameters()))) == (4, 3)


@pytest.mark.parametrize("absent", ["weight", "head.weight"])
def test_a_tied_name_is_not_missing_when_its_twin_is_there(absent):
    net = empty_net()
    assert tensorlift.load_into(net, io.BytesIO(saved(without(absent)))) == ([], [])
    assert_equals(net, Net())


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_what_the_file_shares_does_not_tie_the_module(write, device):
    layers = nn.ParameterList(torch.empty(3, device=device) for _ in range(2))
    tensorlift.load_into(layers, write(saved(dict.fromkeys("01", torch.ones(3)))))
    layers[0].data.zero_()
    assert [layer.tolist() for layer in layers] == [[0, 0, 0], [1, 1, 1]]


def test_a_module_built_on_meta_gets_its_buffers_too(write):
    reference = nn.BatchNorm1d(4)
    reference(INPUT)
    with torch.device("meta"):
        norm = nn.BatchNorm1d(4)
    tensorlift.load_into(norm, write(saved(reference.state_dict())))
    assert_same(norm.state_dict(), reference.state_dict())


def test_a_file_from_before_batch_norm_counted_its_batches(write):
    state = dict(nn.BatchNorm1d(4).state_dict())
    del state["num_batches_tracked"]
    norm = nn.BatchNorm1d(4, device="meta")
    assert tensorlift.load_into(norm, write(saved(state))) == ([], [])
    assert norm.num_batches_tracked == 0


def test_real_parameters_are_filled_where_they_lie(path):
    net = Net(9)
    alias = net.table.detach()[5:]
    tensorlift.load_into(net, path)
    assert_same(alias, STATE["table"][5:], exact=False)


def test_strides_may_differ_between_file_and_module(write):
    base = noise(100)
    state = {"weight": base[:54].view(3, 3, 3, 2).permute(3, 2, 1, 0), "bias": base[60:70:5]}
    conv = nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last)
    tensorlift.load_into(conv, write(saved(state)))
    assert_same(dict(conv.state_dict()), state, exact=False)
    assert conv.weight.is_contiguous(memory_format=torch.channels_last)


def test_parameters_that_are_slices_of_one_storage(write):
    flat = torch.zeros(8)
    layers = nn.ParameterList([flat[1:3], flat[4:7]])
    tensorlift.load_into(layers, write(saved({"0": torch.ones(2), "1": torch.full((3,), 2.0)})))
    assert flat.tolist() == [0, 1, 1, 0, 2, 2, 2, 0]


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("own", "asked"), [(torch.bfloat16, None), (torch.float32, torch.float16)], ids=["own", "asked"]
)
def test_a_cast(write, device, own, asked):
    reference = nn.BatchNorm1d(4)
    reference(INPUT / 3)
    norm = nn.BatchNorm1d(4, device=device, dtype=own)
    weight = norm.weight
    tensorlift.load_into(norm, write(saved(reference.state_dict())), dtype=asked)
    assert_same(norm.state_dict(), reference.to(asked or own).state_dict())
    assert norm.weight is weight


def test_a_sub_key(write):
    file = write(saved({"epoch": 3, "ema": Net(1).state_dict(), "model_state_dict": STATE}))
    net = empty_net()
    assert tensorlift.load_into(net, file, key="model_state_dict") == ([], [])
    assert_equals(net, Net())
    with pytest.raises(tensorlift.ArgumentError, match="absent"):
        tensorlift.load_into(net, file, key="absent")


@pytest.mark.parametrize(
    "rename",
    [
        {"module": "", "module.top": "head"},
        {"module.top.bias": "head.bias", "module.top.weight": "head.weight", "module": ""},
        lambda name: name.removeprefix("module.").replace("top", "head"),
    ],
    ids=["prefixes", "names", "function"],
)
def test_a_renaming(write, rename):
    state = {f"module.{name}".replace("head", "top"): values for name, values in STATE.items()}
    net = empty_net()
    assert tensorlift.load_into(net, write(saved(state)), rename=rename) == ([], [])
    assert_equals(net, Net())


def test_a_prefix_matches_whole_components(path):
    assert tensorlift.load_into(empty_net(), path, rename={"hea": "x", "tab": "y"}) == ([], [])


def test_a_renaming_can_skip(write):
    file = write(saved(STATE | {"spare": torch.ones(1)}))
    result = tensorlift.load_into(Net(), file, rename=lambda x: None if x == "spare" else x)
    assert result == ([], [])


def test_mismatches_are_reported_as_torch_does(write):
    state = without("head.bias", "count") | {"mask": torch.ones(4), "head.spare": torch.ones(1)}
    net, reference = Net(9), Net(9)
    got = tensorlift.load_into(net, write(saved(state)), strict=False)
    want = reference.load_state_dict(state, strict=False)
    assert type(got) is type(want)
    assert list(map(sorted, got)) == list(map(sorted, want))
    assert_equals(net, reference)


@pytest.mark.parametrize(
    ("state", "options", "named"),
    [
        (without("head.bias"), {}, "head.bias"),
        (STATE | {"spare": torch.ones(1)}, {}, "spare"),
        (STATE | {"head.bias": torch.ones(5)}, {}, "head.bias"),
        (STATE | {"head.bias": torch.ones(1, 4)}, {"strict": False}, "head.bias"),
        (STATE | {"spare": torch.ones(4)}, {"rename": {"spare": "head.bias"}}, "head.bias"),
    ],
    ids=["missing", "unexpected", "size", "shape, not strict", "two names for one"],
)
def test_a_mismatch_is_found_before_anything_is_written(write, state, options, named):
    net = Net(9)
    with pytest.raises(tensorlift.ArgumentError, match=named):
        tensorlift.load_into(net, write(saved(state)), **options)
    assert_equals(net, Net(9))


def test_what_is_left_on_meta_is_named_in_a_warning(write):
    with pytest.warns(UserWarning, match="meta.*head.bias"):
        tensorlift.load_into(empty_net(), write(saved(without("head.bias"))), strict=False)


def test_checksums_are_verified_unless_declined(write):
    file = write(flipped(saved(STATE), STATE["table"]))
    with pytest.raises(tensorlift.CorruptError, match="table"):
        tensorlift.load_into(empty_net(), file)
    assert tensorlift.load_into(empty_net(), file, verify=False) == ([], [])


def test_the_pickle_is_not_run(write, tmp_path):
    file = write(zip_file({"weight": call("os.mkdir", str(tmp_path / "ran"))}))
    with pytest.raises(tensorlift.Error):
        tensorlift.load_into(Net(), file)
    assert not (tmp_path / "ran").exists()


@TARGETS
def test_a_retry_works_after_ctrl_c(path, build):
    net, reports = build(), []
    with pytest.raises(KeyboardInterrupt):
        tensorlift.load_into(net, path, host_budget=BUDGET, progress=interrupt)
    tensorlift.load_into(net, path, progress=lambda *report: reports.append(report))
    assert_equals(net, Net())
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1] >= STATE["table"].nbytes


def test_deferred_leaves_only_parameters_on_meta():
    net = empty_net()
    absent = [name for name, tensor in tensors_of(net).items() if tensor.is_meta]
    assert absent == ["weight", "table", "head.weight", "head.bias"]
    assert net.head.weight is net.weight
    assert (net.weight.requires_grad, net.table.requires_grad) == (True, False)


def test_deferred_builds_what_meta_cannot(write):
    class Whisper(nn.Module):
        def __init__(self):
            super().__init__()
            self.query = nn.Linear(4, 4)
            heads = torch.zeros(4, 6, dtype=torch.bool)
            heads[2:] = True
            self.register_buffer("alignment_heads", heads.to_sparse(), persistent=False)

    with torch.device("meta"), pytest.raises(NotImplementedError):
        Whisper()
    with tensorlift.deferred():
        model = Whisper()
    reference = Whisper()
    assert model.query.weight.is_meta
    tensorlift.load_into(model, write(saved(reference.state_dict())))
    assert_same(model.state_dict(), reference.state_dict())
    assert_same(model.alignment_heads, reference.alignment_heads)


def test_deferred_spares_a_parameter_that_a_new_module_borrows():
    trained = Net()
    with tensorlift.deferred():
        nn.Linear(4, 4).weight = trained.weight
    assert_equals(trained, Net())


def test_deferred_takes_no_ram_for_parameters():
    def build():
        with tensorlift.deferred():
            nn.Sequential(nn.Embedding(8192, 4096), nn.Linear(4096, 8192))

    build()  # The first operation on meta imports a good part of torch.
    assert run_forked(build) < 16 * MIB


def test_deferred_ends_with_its_block():
    with tensorlift.deferred():
        empty_net()
        assert nn.Linear(2, 2).weight.is_meta
    with pytest.raises(TypeError), tensorlift.deferred():
        nn.Linear("two", 2)
    assert not nn.Linear(2, 2).weight.is_meta


def test_deferred_affects_its_own_thread_alone():
    both = threading.Barrier(2, timeout=60)

    def build():
        both.wait()
        return nn.Linear(2, 2)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(build)
        with tensorlift.deferred():
            both.wait()
            assert not other.result().weight.is_meta
