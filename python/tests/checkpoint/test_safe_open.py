"""safe_open has the interface of the safetensors library, for every format."""

import gc
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import safetensors.torch
import torch
from support.assemble import WRITERS, flipped, saved
from support.common import HANG_SECONDS, KIB, large_state, noise, open_descriptors, sample_state
from support.compare import assert_same

import tensorlift

EVERY_FORMAT = pytest.mark.parametrize("form", WRITERS)
INDEXES = [
    slice(None),
    2,
    -1,
    slice(1, 4),
    slice(-2, None),
    slice(3, 99),
    slice(4, 2),
    slice(1, None, 2),
    (slice(None), 1),
    (1, slice(2, 4), -1),
    (Ellipsis, slice(0, 2)),
    (None, 1),
    (),
]


@pytest.fixture
def path(write):
    return write(safetensors.torch.save(sample_state(), {"format": "pt", "note": "名前"}))


@pytest.mark.parametrize("framework", ["pt", "torch", "np", "numpy"])
def test_the_answers_are_those_of_the_library(path, framework):
    with (
        tensorlift.safe_open(path, framework) as ours,
        safetensors.safe_open(path, framework) as theirs,
    ):
        assert ours.keys() == theirs.keys()
        assert ours.offset_keys() == theirs.offset_keys()
        assert ours.metadata() == theirs.metadata()
        assert_same(ours.get_tensors(), theirs.get_tensors(), exact=False)
        for name in sample_state():
            assert_same(ours.get_tensor(name), theirs.get_tensor(name), exact=False)
            assert ours.get_slice(name).get_shape() == theirs.get_slice(name).get_shape()
            assert ours.get_slice(name).get_dtype() == theirs.get_slice(name).get_dtype()


@EVERY_FORMAT
def test_every_format(write, form):
    state = dict(reversed(sample_state().items()))
    with tensorlift.safe_open(write(WRITERS[form](state)), framework="pt", device="cpu") as file:
        assert file.keys() == sorted(state)
        assert file.metadata() is None
        assert_same({name: file.get_tensor(name) for name in state}, state)


@EVERY_FORMAT
@pytest.mark.parametrize("framework", ["pt", "np"])
def test_slices(write, form, framework):
    values = noise(6, 5, 4)
    want = values if framework == "pt" else values.numpy()
    with tensorlift.safe_open(write(WRITERS[form]({"w": values})), framework) as file:
        for index in INDEXES:
            assert_same(file.get_slice("w")[index], want[index], exact=False)
        with pytest.raises(IndexError):
            file.get_slice("w")[6]


def test_views_and_their_slices(write):
    base = torch.arange(60.0).view(6, 5, 2)
    state = {"turned": base.permute(1, 2, 0)[:, :1].expand(5, 3, 6), "part": base[1:, 1:]}
    with tensorlift.safe_open(write(saved(state))) as file:
        for name, values in state.items():
            assert_same(file.get_tensor(name), values, exact=False)
            for index in INDEXES:
                assert_same(file.get_slice(name)[index], values[index], exact=False)


def test_lazy_conjugation_and_negation_are_kept(write):
    state = {"conj": torch.tensor([1 + 2j]).conj(), "neg": torch.ones(2)._neg_view()}
    with tensorlift.safe_open(write(saved(state))) as file:
        assert_same(dict(file.tensors()), state, exact=False)


def test_nested_containers_give_dotted_names(write):
    state = {"model": {"w": torch.ones(1)}, "history": [0, torch.zeros(2)], 7: torch.ones(3)}
    with tensorlift.safe_open(write(saved(state))) as file:
        assert file.keys() == ["7", "history.1", "model.w"]
        assert_same(file.get_tensor("history.1"), torch.zeros(2))


def test_the_weights_of_a_pickled_module_are_read_without_running_it(write):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    with tensorlift.safe_open(write(saved(model))) as file:
        assert_same(dict(file.tensors()), dict(model.state_dict()))


@EVERY_FORMAT
@pytest.mark.parametrize("budget", [None, 256 * KIB])
def test_tensors_streams_in_the_order_of_the_file(write, form, budget):
    state = dict(reversed(large_state().items()))
    with tensorlift.safe_open(write(WRITERS[form](state)), host_budget=budget) as file:
        got = list(file.tensors())
    assert_same(got, list(state.items()))


def test_each_tensor_owns_its_memory(write):
    weight = torch.ones(4)
    with tensorlift.safe_open(write(saved({"a": weight, "b": weight}))) as file:
        file.get_tensor("a").zero_()
        for _, values in file.tensors():
            assert_same(values, weight)
            values.zero_()


def test_a_stream_can_be_abandoned(write):
    state = large_state()
    gc.collect()  # Earlier tests may have left open files to the collector.
    path, descriptors = write(saved(state)), open_descriptors()
    with tensorlift.safe_open(path, host_budget=256 * KIB) as file:
        stream = file.tensors()
        first = next(stream)
    del stream
    gc.collect()
    assert open_descriptors() == descriptors
    assert_same(first, ("a", state["a"]))


@pytest.mark.parametrize("in_memory", [False, True], ids=["path", "object"])
@pytest.mark.parametrize("form", ["zip", "deflated", "safetensors"])
def test_threads_share_one_handle(write, form, in_memory):
    state = large_state()
    data, names = WRITERS[form](state), list(state) * 4
    source = io.BytesIO(data) if in_memory else write(data)
    with tensorlift.safe_open(source) as file, ThreadPoolExecutor(8) as pool:
        for name, got in zip(names, pool.map(file.get_tensor, names), strict=True):
            assert_same(got, state[name])


def test_dtype_casts(write):
    values = torch.arange(12.0).view(4, 3)
    with tensorlift.safe_open(write(saved({"w": values})), dtype=torch.bfloat16) as file:
        assert_same(file.get_tensor("w"), values.bfloat16())
        assert_same(file.get_slice("w")[1:3], values[1:3].bfloat16(), exact=False)


def test_a_checksum_fails_only_the_tensor_that_is_damaged(write):
    state = sample_state()
    path = write(flipped(saved(state), state["head"]))
    with tensorlift.safe_open(path) as file:
        with pytest.raises(tensorlift.CorruptError, match="head"):
            file.get_tensor("head")
        with pytest.raises(tensorlift.CorruptError, match="head"):
            list(file.tensors())
        assert_same(file.get_tensor("mask"), state["mask"])
    with tensorlift.safe_open(path, verify=False) as file:
        assert file.get_tensor("head").shape == state["head"].shape


def test_misuse_is_an_error(path):
    with pytest.raises(tensorlift.ArgumentError, match="jax"):
        tensorlift.safe_open(path, "jax")
    with pytest.raises(tensorlift.ArgumentError):
        tensorlift.safe_open(path, "np", device="cuda")
    with pytest.raises(tensorlift.DeviceUnavailableError):
        tensorlift.safe_open(path, device="cuda:99")
    with tensorlift.safe_open(path) as file, pytest.raises(tensorlift.ArgumentError, match="haed"):
        file.get_tensor("haed")
    with pytest.raises(tensorlift.ArgumentError, match="closed"):
        file.get_tensor("head")


def test_a_dtype_that_numpy_lacks_needs_a_cast(write):
    path = write(saved({"w": torch.ones(2, dtype=torch.bfloat16)}))
    with tensorlift.safe_open(path, "np") as file, pytest.raises(tensorlift.Error, match="bfloat"):
        file.get_tensor("w")
    with tensorlift.safe_open(path, "np", dtype="float32") as file:
        assert_same(file.get_tensor("w"), torch.ones(2).numpy())


WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = None  # Makes every import of it fail.
import tensorlift
results = [dict(tensorlift.safe_open(path, "np").tensors()) for path in sys.argv[1:]]
pickle.dump(results, sys.stdout.buffer)
"""


def test_numpy_needs_no_torch(write):
    paths = [write(writer(sample_state()), form) for form, writer in WRITERS.items()]
    command = [sys.executable, "-c", WITHOUT_TORCH, *paths]
    results = pickle.loads(subprocess.check_output(command, timeout=HANG_SECONDS))
    want = [{name: values.numpy() for name, values in sample_state().items()} for _ in paths]
    assert_same(results, want)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_one_tensor_is_as_it_would_be_among_others(write, dtype):
    """`get_tensor` has a short way for plain tensors, and must leave others to the long one."""
    base = torch.arange(48.0)
    state = {
        "plain": base.clone().view(2, 1, 24),
        "scalar": torch.tensor(3),
        "part": base[8:20].view(3, 4),
        "transposed": base.view(6, 8).t(),
        "expanded": base[:3].expand(2, 3),
        "trainable": base.clone().requires_grad_(),
        "parameter": torch.nn.Parameter(base.clone()),
        "conjugate": torch.ones(2, dtype=torch.complex64).conj(),
        "empty": torch.zeros(0, 3),
    }
    with tensorlift.safe_open(write(saved(state)), dtype=dtype) as file:
        for name, want in file.tensors():
            with torch.device("meta"):
                assert_same(file.get_tensor(name), want)
            assert_same(file.get_slice(name)[...], want, exact=False)
        first, second = file.get_tensor("plain"), file.get_tensor("plain")
    first.resize_(1000).zero_()
    assert second.float().flatten().tolist() == base.tolist()


def test_one_tensor_is_verified_and_its_file_is_watched(write):
    state = sample_state()
    path = write(flipped(saved(state), state["block.weight"]))
    with tensorlift.safe_open(path) as file:
        with pytest.raises(tensorlift.CorruptError, match=r'"block\.weight".*checksum'):
            file.get_tensor("block.weight")
        assert_same(file.get_tensor("head"), state["head"])
        with path.open("ab") as writer:
            writer.write(b"more")
        with pytest.raises(tensorlift.CorruptError, match="changed"):
            file.get_tensor("head")


@pytest.mark.parametrize(
    ("header", "metadata"),
    [(b"{}", None), (b'{"__metadata__":null}', None), (b'{"__metadata__":{}}', {})],
)
def test_empty_metadata_is_not_absent(write, header, metadata):
    path = write(len(header).to_bytes(8, "little") + header)
    assert tensorlift.safe_open(path).metadata() == metadata


def test_the_shape_of_a_float4_slice_is_the_headers(write):
    header = b'{"w":{"dtype":"F4","shape":[2,6],"data_offsets":[0,6]}}'
    path = write(len(header).to_bytes(8, "little") + header + bytes(6))
    assert tensorlift.safe_open(path).get_slice("w").get_shape() == [2, 6]


@pytest.mark.parametrize("method", ["get_tensor", "get_slice"])
def test_a_name_that_is_not_text(write, method):
    file = tensorlift.safe_open(write(saved({"1": torch.ones(1)})))
    with pytest.raises(TypeError, match="name is text, not int"):
        getattr(file, method)(1)
