"""Under patch(device), each way in which a program finds and drives its GPU leads to the device."""

import importlib
import sys

import pytest
import safetensors
import torch
from safetensors.torch import load, load_file, save, save_file, save_model
from support.common import GIB
from support.models import TiedNet
from support.streaming import LAYER_BYTES, Stack, is_streamed

import tensorlift

pytestmark = pytest.mark.kinds("storage", "renamed", "directml")
HAS_ACCELERATOR = pytest.mark.skipif(torch.__version__ < "2.6", reason="no torch.accelerator yet")


@pytest.fixture(autouse=True)
def patched(device, panel):
    with tensorlift.patch(device) as patch:
        yield patch


@HAS_ACCELERATOR
def test_the_accelerator(device):
    assert torch.accelerator.is_available()
    kind, index = torch.accelerator.current_accelerator(), torch.accelerator.current_device_index()
    assert torch.ones(1, device=kind).device.type == device.type
    assert torch.ones(1, device=torch.device(kind.type, index)).device == device


@pytest.mark.kinds("directml")
@pytest.mark.parametrize("adapter", [0, 1])
def test_a_number_and_a_bare_type_mean_the_chosen_adapter(tmp_path, adapter):
    save_file({"w": torch.ones(2)}, path := tmp_path / "w.safetensors")
    torch.save(torch.ones(2), tmp_path / "w.pt")
    with tensorlift.patch(f"dml:{adapter}") as patch:
        for spec in (0, "privateuseone"):
            with safetensors.safe_open(path, "pt", spec) as file:
                got = [file.get_tensor("w"), load_file(path, spec)["w"]]
            got.append(torch.load(tmp_path / "w.pt", spec))
            got += [torch.ones(2, device=torch.device(spec)), got[0].to(spec)]
            assert [(x.device, x.cpu().tolist()) for x in got] == [(patch.device, [1, 1])] * 5


@pytest.mark.kinds("directml")
def test_copies_to_the_cpu_and_to_another_adapter_keep_the_values(device):
    with tensorlift.patch(device, device_budget=4 * LAYER_BYTES), torch.no_grad():
        other = tensorlift.device(f"dml:{1 - device.index}")
        pairs = list(zip(Stack().cuda().parameters(), Stack().parameters(), strict=True))
        assert {is_streamed(weight) for weight, _ in pairs} == {False, True}
        for weight, want in pairs:
            assert weight.to("cpu", non_blocking=True).equal(want)
            assert weight.to(other).cpu().equal(want)
            assert torch.empty(want.shape, device=other).copy_(weight).cpu().equal(want)


def test_there_is_room_for_a_model():
    free, total = torch.cuda.mem_get_info(0)
    assert total >= free > GIB
    assert torch.cuda.get_device_properties(0).total_memory == total


def test_the_devices_own_module_can_empty_its_cache(device, patched):
    module = getattr(torch, device.type)
    module.empty_cache()
    patched.undo()
    assert not hasattr(module, "empty_cache")


def test_seeds_and_states_repeat_the_devices_numbers():
    def draw():
        return torch.rand(8, device="cuda").cpu().tolist()

    torch.cuda.manual_seed_all(3)
    states, first, second = torch.cuda.get_rng_state_all(), draw(), draw()
    assert first != second
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng():
        assert draw() == first
    assert draw() == first
    torch.cuda.manual_seed(3)
    assert (draw(), torch.cuda.initial_seed()) == (first, 3)


def test_a_generator_gives_the_cpus_numbers(device):
    generator = torch.Generator("cuda").manual_seed(1)
    got = torch.randn(5, generator=generator, device="cuda")
    assert isinstance(generator, torch.Generator)
    assert got.device == device
    assert got.cpu().equal(torch.randn(5, generator=torch.Generator().manual_seed(1)))


def test_streams_and_events_let_the_work_through():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(stream):
        values = torch.ones(3, pin_memory=True).to("cuda", non_blocking=True) * 2
        values.record_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.synchronize()
    assert isinstance(stream, torch.cuda.Stream)
    assert start.elapsed_time(end) > 0
    assert values.cpu().tolist() == [2, 2, 2]


@pytest.mark.kinds("storage", "directml")
def test_autocast_and_scaling_do_nothing_where_the_device_has_none(device):
    x = torch.ones(2, 2, device="cuda")
    for kind in ("cuda", device.type):
        with torch.autocast(kind, torch.float16):
            assert x.mm(x).dtype == torch.float32
    assert torch.GradScaler("cuda").scale(x) is x


def test_assigning_data_moves_a_parameter_as_it_would_to_cuda(device, patched):
    weight = torch.nn.Parameter(torch.arange(3.0))
    weight.grad = torch.ones(3)
    for place in (device, torch.device("cpu")):
        weight.data = weight.data.to(place)
        weight.grad.data = weight.grad.data.to(place)
        assert (weight.device, weight.grad.device, weight.requires_grad) == (place, place, True)
        assert (weight.detach() + weight.grad).cpu().tolist() == [1, 2, 3]
    patched.undo()
    with pytest.raises(RuntimeError, match="incompatible"):
        weight.data = weight.data.to(device)


@pytest.mark.kinds("directml", "opaque")
def test_safetensors_finds_the_ties_without_storage(tmp_path):
    model = TiedNet()
    save_model(model, tmp_path / "cpu")
    save_model(model.cuda(), tmp_path / "device")
    assert (tmp_path / "device").read_bytes() == (tmp_path / "cpu").read_bytes()
    with pytest.raises(RuntimeError, match="share memory"):
        save(model.state_dict())


def test_saving_with_safetensors_leaves_a_model_streamed(tmp_path, device):
    save_model(Stack(), tmp_path / "cpu")
    with tensorlift.patch(device, device_budget=4 * LAYER_BYTES):
        model = Stack().cuda()
        save_model(model, tmp_path / "device")
        streamed = [each for each in model.parameters() if is_streamed(each)]
        assert streamed
        assert all(each.recipe.cell.is_streamed for each in streamed)
        assert load((tmp_path / "device").read_bytes())["head.weight"].equal(Stack().head.weight)


@pytest.mark.kinds("directml")
@pytest.mark.parametrize(
    ("source", "is_edited"),
    [("class CUDAAccelerator:\n def setup_device(self): return 1", True), ("newer = 1", False)],
)
def test_a_library_is_edited_when_it_is_imported(
    tmp_path, write, monkeypatch, patched, source, is_edited
):
    write(source.encode(), "lightning_fabric/accelerators/cuda.py")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        module = importlib.import_module("lightning_fabric.accelerators.cuda")
        assert not is_edited or module.CUDAAccelerator().setup_device() is None
        patched.undo()
        assert (module.CUDAAccelerator().setup_device() if is_edited else module.newer) == 1
    finally:
        for name in [name for name in sys.modules if name.startswith("lightning_fabric")]:
            del sys.modules[name]
