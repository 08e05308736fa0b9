"""What the CUDA routes ask of the driver, as the substitute counts it."""

import contextlib
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from support import cuda_substitute
from support.assemble import WRITERS, saved
from support.common import HANG_SECONDS, KIB, MIB, large_state, noise, run_forked, torch_load
from support.compare import assert_same
from support.cuda_substitute import count
from support.net import STATE, Net, assert_equals
from support.offloading import loaded
from support.system import needs

import tensorlift

BOTH_FORMATS = pytest.mark.parametrize("form", ["zip", "safetensors"])


@pytest.fixture(autouse=True)
def _cold_pool():
    tensorlift.empty_cache()


@contextlib.contextmanager
def counting(*names):
    """Yields a dict that afterwards holds how far each count rose."""
    rises = {name: -count(name) for name in names}
    yield rises
    for name in names:
        rises[name] += count(name)


def small_state():
    return {f"w{index:04}": noise(100, seed=index) for index in range(2000)}


@pytest.mark.usefixtures("route")
def test_gpt2_loads_bit_for_bit_and_then_needs_nothing_new(tmp_path):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    published = transformers.utils.cached_file("openai-community/gpt2", "model.safetensors")
    want = safetensors.torch.load_file(published)
    zipped = tmp_path / "model.pt"
    torch.save(want, zipped)
    assert_same(tensorlift.load(zipped, "cuda:1"), want, "cuda:1", exact=False)
    with counting("pins", "streams_created") as rises:
        got = tensorlift.load(published, "cuda:1")
        with tensorlift.safe_open(zipped, device="cuda:1") as file:
            some = {name: file.get_tensor(name) for name in ("wte.weight", "ln_f.bias")}
        tensorlift.save(got, zipped)
    assert rises == {"pins": 0, "streams_created": 0}
    assert_same(got, want, "cuda:1", exact=False)
    assert_same(some, {name: want[name] for name in some}, "cuda:1", exact=False)
    assert_same(torch_load(zipped, map_location="cpu"), want, exact=False)


@pytest.mark.usefixtures("route")
def test_after_one_small_load_no_call_pins_or_creates_a_stream(write, tmp_path):
    path, small = write(saved(large_state())), write(saved(STATE), "small.pt")
    tensorlift.load(write(saved(torch.ones(1)), "first.pt"), "cuda:1")
    with counting("pins", "streams_created", "pageable_copies") as rises:
        tensorlift.save(tensorlift.load(path, "cuda:1", dtype="float16"), tmp_path / "out.pt")
        tensorlift.load(path, "cpu")
        with tensorlift.safe_open(path, device="cuda:1") as file:
            file.get_tensor("a"), file.get_tensor("b"), file.get_slice("b")[5:], file.get_tensors()
    assert set(rises.values()) == {0}
    with counting("pins", "streams_created") as rises:
        net = loaded(small, "cuda:1")
        for place in ("cpu", "disk", "source"):
            tensorlift.offload(net, place)
            tensorlift.restore(net, background=True)
            tensorlift.restore(net)
    assert set(rises.values()) == {0}
    assert_equals(net, Net(), "cuda:1")


@pytest.mark.usefixtures("route")
def test_a_smaller_budget_and_empty_cache_unpin(write, route):
    if route == "streams" and not hasattr(torch._C, "_host_emptyCache"):
        pytest.skip("this torch never lets go of pinned memory")
    state = large_state()
    tensorlift.load(write(saved(torch.ones(1))), "cuda")
    tensorlift.empty_cache()
    before = count("pinned_bytes")
    got = tensorlift.load(write(saved(state)), "cuda")
    assert 0 < count("pinned_bytes") - before <= 64 * MIB
    tensorlift.load(write(saved(state)), "cuda", host_budget=MIB)
    assert 0 < count("pinned_bytes") - before <= MIB
    tensorlift.empty_cache()
    assert count("pinned_bytes") == before
    assert_same(got, state, "cuda:0")


@pytest.mark.usefixtures("route")
def test_where_pinning_is_refused_loads_and_saves_work(write):
    state = large_state()
    path = write(saved(state))
    with cuda_substitute.refusing_pins(), counting("pins") as rises:
        got = tensorlift.load(path, "cuda")
        tensorlift.save(got, path)
    assert rises == {"pins": 0}
    assert got["a"].clone().is_cuda, "no error is left for the next kernel"
    assert_same(torch_load(path, map_location="cpu"), state)


@pytest.mark.usefixtures("route")
def test_a_refused_pin_leaves_no_error_for_the_next_kernel(write):
    net = loaded(write(saved(STATE)), "cuda")
    with cuda_substitute.refusing_pins(), pytest.raises(tensorlift.DeviceError, match="pin=False"):
        tensorlift.offload(net, pin=True)
    assert torch.ones(2, device="cuda").sum().item() == 2
    assert_equals(net, Net(), "cuda:0")


@BOTH_FORMATS
def test_small_tensors_go_in_batches(write, form, tmp_path):
    state = small_state()
    path = write(WRITERS[form](state))
    with counting("copy_calls") as rises:
        got = tensorlift.load(path, "cuda:1")
        # As in an optimizer's state, where tensors on the CPU lie between those on the GPU.
        tensorlift.save([(each, torch.ones(1)) for each in got.values()], tmp_path / "out.pt")
    assert rises["copy_calls"] < 20
    assert_same(got, state, "cuda:1")


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
@needs("guards")
def test_an_offload_to_source_compares_in_batches(write, dtype):
    model = torch.nn.ParameterList(torch.rand(100) for _ in range(2000))
    tensorlift.load_into(model, write(saved(model.state_dict())), device="cuda", dtype=dtype)
    model[1234].data[99] = 7
    with counting("copy_calls", "pageable_copies") as rises:
        tensorlift.offload(model, "source")
    assert rises["copy_calls"] < 20
    assert rises["pageable_copies"] == 0
    assert [index for index, each in enumerate(model) if not each.is_meta] == [1234]


def test_the_streams_route_leaves_the_driver_to_torch(write, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_CUDA_ROUTE", "streams")
    state = large_state()
    with counting("cuMemcpyHtoDAsync_v2", "cuMemcpyBatchAsync_v2", "cuMemHostRegister_v2") as rises:
        got = tensorlift.load(write(saved(state)), "cuda")
    assert set(rises.values()) == {0}
    assert_same(got, state, "cuda:0")
    monkeypatch.setenv("TENSORLIFT_CUDA_ROUTE", "stream")
    with pytest.raises(tensorlift.ArgumentError, match="TENSORLIFT_CUDA_ROUTE"):
        tensorlift.load(write(saved(state)), "cuda")


class _FileCopies(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the copies between a GPU and memory that is a file's."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            sides = [side for side in (result, *args[:2]) if isinstance(side, torch.Tensor)]
            if any(side.is_cuda for side in sides):
                self.found += [side.shape for side in sides if side.is_cpu and _is_file(side)]
        return result


def _is_file(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, _, _, inode, *_ = line.split()
            start, end = (int(text, 16) for text in span.split("-"))
            if start <= tensor.data_ptr() < end:
                return inode != "0"
    return False


def test_the_streams_route_never_copies_from_a_file_mapping(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_CUDA_ROUTE", "streams")
    values = torch.rand(300, 400)
    path = write(saved({"weight": values.t().contiguous().t(), "small": values[:9].clone()}))
    layer = torch.nn.Linear(400, 300, bias=False, device="cuda")
    with tensorlift.patch("cuda"):
        mapped = torch.load(path, mmap=True)
        with _FileCopies() as copies:
            tensorlift.load_into(layer, path, strict=False)
            tensorlift.save({"t": layer.weight.t()}, tmp_path / "out.safetensors")
            moved = [each.to("cuda") for each in mapped.values()]
            moved.append(torch.empty_like(moved[1]).copy_(mapped["small"]))
    assert copies.found == []
    assert_same(moved, [values, values[:9], values[:9]], "cuda:0", exact=False)
    assert torch.equal(layer.weight.cpu(), values)
    with _FileCopies() as copies:
        mapped["small"].to("cuda")
    assert copies.found, "the gauge notices torch's own copy"


@pytest.mark.usefixtures("route")
def test_a_forked_child_loads_to_the_cpu_and_calls_no_driver(write):
    state = large_state()
    path = write(saved(state))
    tensorlift.load(path, "cuda")

    def job():
        assert_same(tensorlift.load(path, host_budget=256 * KIB), state)
        tensorlift.empty_cache()
        assert count("calls_after_fork") == 0

    run_forked(job)
    with counting("pins") as rises:
        assert_same(tensorlift.load(path, "cuda"), state, "cuda:0")
    assert rises == {"pins": 0}


def test_no_driver_is_called_at_exit(write):
    program = """if True:
        import sys, torch, tensorlift, support.cuda_substitute.operators
        from support import cuda_substitute
        model = torch.nn.Linear(999, 999)
        file = tensorlift.safe_open(sys.argv[1], device="cuda")
        state = file.get_tensors()
        tensorlift.offload(model.cuda(), pin=True)
        cuda_substitute.report_later_calls()
        """
    command = [sys.executable, "-c", program, write(saved(large_state()))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert (result.returncode, result.stderr) == (0, "")
