"""What arrives on a foreign device: formats, dtypes, views, ties and whole modules."""

import io
import warnings
import zlib

import pytest
import torch
from support import fake
from support.assemble import WRITERS, flipped, raw, saved, storage, tensor, zip_file
from support.common import KIB, diagnosis, large_state, noise, sample_state, torch_load
from support.compare import assert_same
from support.models import TiedNet, assert_computes_like, assert_lands, registered

import tensorlift

both_modes = pytest.mark.parametrize("weights_only", [True, False], ids=["safe", "unsafe"])
COMMON_DTYPES = [
    "float64",
    "float32",
    "float16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]
RARE_DTYPES = ["bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"]


def one_of_each(names):
    return {name: noise(3, 5, dtype=getattr(torch, name)) for name in names}


def views():
    base = noise(6, 8)
    return {
        "whole": base,
        "rows": base[2:4],
        "column": base[:, 3],
        "transposed": base.t(),
        "expanded": base[1].expand(3, 8),
        "scalar": base[5, 7],
        "nothing": base[3:3],
        "channels_last": noise(2, 3, 4, 5, seed=1).contiguous(memory_format=torch.channels_last),
        "only_a_slice": noise(100, seed=2)[10:90:7],
    }


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("budget", [None, 256 * KIB])
def test_every_format_arrives_whole(write, device, form, budget):
    state = {**sample_state(), **large_state()}
    got = tensorlift.load(write(WRITERS[form](state)), device, host_budget=budget)
    assert_same(got, state, device, exact=False)


def test_the_common_dtypes(device, kind):
    assert_lands(saved(one_of_each(COMMON_DTYPES)), device, kind)


@pytest.mark.kinds(*fake.WITH_EVERY_DTYPE)
def test_the_rare_dtypes(device, kind):
    assert_lands(saved(one_of_each(RARE_DTYPES)), device, kind)


@pytest.mark.kinds(*fake.WITH_EVERY_DTYPE)
def test_conjugate_and_negative_views_keep_their_values(device, kind):
    values = torch.randn(5, dtype=torch.complex64)
    assert_lands(saved([values.conj(), values.clone().conj().imag]), device, kind)


@both_modes
@pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
def test_views_keep_their_values(device, kind, legacy, weights_only):
    assert_lands(saved(views(), legacy), device, kind, weights_only=weights_only)


@pytest.mark.kinds(*fake.WITH_ALIASING_VIEWS)
def test_views_alias_and_their_storage_is_uploaded_once(device, panel):
    base = torch.arange(100.0)
    got = tensorlift.load(io.BytesIO(saved([base[:60], base[40:], base.view(10, 10).t()])), device)
    assert panel.uploaded_bytes == base.nbytes
    got[0].copy_(torch.zeros(60))
    base[:60] = 0
    assert_same([view.cpu() for view in got[1:]], [base[40:], base.view(10, 10).t()], exact=False)


def test_the_tied_weights_of_a_state_dict_are_held_once(device, panel):
    weight = torch.rand(32, 32)
    before = panel.live_bytes
    got = tensorlift.load(io.BytesIO(saved({"a": weight.detach(), "b": weight.detach()})), device)
    assert panel.live_bytes - before == weight.nbytes
    got["a"].copy_(torch.zeros(32, 32))
    assert not got["b"].cpu().any()


@pytest.mark.kinds(*fake.WITH_EVERY_DTYPE)
def test_one_storage_under_two_dtypes(write, device, kind):
    values = noise(8)
    got = tensorlift.load(write(two_typed_views(values)), device)
    assert_same(got, [values, values.view(torch.int16)], device, exact=kind.has_storage)


def two_typed_views(values):
    """torch.save refuses to write this, though older versions did."""
    halves = storage("0", 2 * len(values), kind="Short")
    graph = [tensor(storage("0", len(values)), (len(values),)), tensor(halves, (2 * len(values),))]
    return zip_file(graph, [values])


@both_modes
def test_parameters_keep_their_type_identity_and_attributes(device, kind, weights_only):
    weight = torch.nn.Parameter(noise(4, 4))
    frozen = torch.nn.Parameter(noise(3), requires_grad=False)
    frozen.note = "frozen"
    state = {"a": weight, "b": [weight, frozen], "leaf": torch.rand(2, requires_grad=True)}
    assert_lands(saved(state), device, kind, weights_only=weights_only)


def test_a_pickled_module_computes(other_device, kind):
    net = TiedNet()
    got = assert_lands(saved(net), other_device, kind, weights_only=False)
    assert got.last.weight is got.first.weight
    assert tensorlift.misplaced(got, other_device) == []
    assert_computes_like(got, net, other_device)


class Snooper:
    def __init__(self, values):
        self.values = values

    def __setstate__(self, state):
        self.seen = state["values"].device, state["values"].cpu().tolist()


def test_setstate_sees_filled_tensors_on_the_device(device):
    got = tensorlift.load(io.BytesIO(saved(Snooper(torch.arange(3)))), device, weights_only=False)
    assert got.seen == (device, [0, 1, 2])


@both_modes
def test_a_deserializer_that_stays_on_the_cpu_changes_nothing(device, kind, weights_only):
    with registered(deserializer=lambda storage, location: storage):
        data = saved(sample_state())
        assert torch_load(io.BytesIO(data), map_location=device)["step"].is_cpu
        assert_lands(data, device, kind, weights_only=weights_only)


@both_modes
@pytest.mark.parametrize("how", ["saved", "device", "dict", "callable", "cpu"])
def test_a_file_that_torch_saved_from_the_device(device, other_device, how, weights_only):
    """Without storage, torch embeds the values in the pickle, as NumPy arrays or CPU tensors."""
    state = {"weight": noise(3, 4), "ids": torch.arange(5)}
    data = saved({name: values.to(device) for name, values in state.items()})
    map_location, place = {
        "saved": (None, device),
        "device": (other_device, other_device),
        "dict": ({device: other_device}, other_device),
        "callable": (lambda *_: other_device, other_device),
        "cpu": ("cpu", "cpu"),
    }[how]
    got = tensorlift.load(io.BytesIO(data), map_location, weights_only=weights_only)
    assert_same(got, state, place, exact=False)


@pytest.mark.kinds(*fake.WITH_STORAGE)
def test_a_bare_storage(device, kind):
    assert_lands(saved(noise(9, dtype=torch.uint8).storage()), device, kind)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8),
        lambda: torch.rand(3).storage(),
    ],
    ids=["coo", "csr", "quantized", "storage"],
)
def test_what_the_device_cannot_hold_is_never_quietly_elsewhere(write, device, make):
    path = write(saved({"odd": make()}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            arrived = tensorlift.load(path, device)["odd"].device == device
            reports = [str(warning.message) for warning in caught]
        except tensorlift.Error as error:
            arrived, reports = False, [str(error)]
    assert arrived or any("odd" in report.replace(str(path), "") for report in reports), reports


def test_a_meta_tensor_is_named(device):
    data = saved({"real": noise(2), "hollow": torch.empty(2, device="meta")})
    with pytest.warns(UserWarning, match="hollow"):
        got = tensorlift.load(io.BytesIO(data), device)
    assert (got["real"].device, got["hollow"].is_meta) == (device, True)


@pytest.mark.parametrize("form", ["zip", "deflated"])
def test_checksums_are_verified(write, device, form):
    state = sample_state()
    data = flipped(saved(state), state["block.weight"])
    if form == "deflated":
        data = with_wrong_checksum(WRITERS[form](state), state["block.weight"])
    message = diagnosis(write(data), map_location=device)
    assert "block.weight" in message
    assert "checksum" in message


def with_wrong_checksum(archive, values):
    right = zlib.crc32(raw(values))
    return archive.replace(*(checksum.to_bytes(4, "little") for checksum in (right, right ^ 1)))


@pytest.mark.parametrize("mmap", [False, True])
def test_tensors_outlive_their_file(write, device, mmap):
    path = write(saved(sample_state()))
    got = tensorlift.load(path, device, mmap=mmap)
    path.write_bytes(b"")
    assert_same(got, sample_state(), device, exact=False)


def test_only_the_selected_keys_are_uploaded(device, panel):
    state = sample_state()
    got = tensorlift.load(io.BytesIO(saved(state)), device, keys="head")
    assert panel.uploaded_bytes == state["head"].nbytes
    assert_same(got, {"head": state["head"]}, device, exact=False)


def test_a_cast_keeps_views_and_leaves_integers(device):
    base = torch.randn(6, 8)
    state = {"rows": base[2:4], "transposed": base.t(), "ids": torch.arange(3)}
    got = tensorlift.load(io.BytesIO(saved(state)), device, dtype=torch.float16)
    want = {"rows": base[2:4].half(), "transposed": base.t().half(), "ids": state["ids"]}
    assert_same(got, want, device, exact=False)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")]
)
def test_the_modes_of_the_caller_do_not_matter(device, mode):
    state = large_state()
    file = io.BytesIO(saved(state))
    with mode():
        got = tensorlift.load(file, device, host_budget=256 * KIB)
    assert_same(got, state, device, exact=False)


@pytest.mark.parametrize("form", ["zip", "safetensors"])
def test_safe_open_serves_tensors_on_the_device(write, other_device, form):
    state = sample_state()
    with tensorlift.safe_open(write(WRITERS[form](state)), device=other_device) as file:
        weight = state["block.weight"]
        assert_same(file.get_tensor("block.weight"), weight, other_device, exact=False)
        part = file.get_slice("block.weight")[1:4, 2:]
        assert_same(part, weight[1:4, 2:], other_device, exact=False)
        assert_same(dict(file.tensors()), state, other_device, exact=False)
