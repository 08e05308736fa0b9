"""The loading habits of real applications, under patch(device)."""

import copy
import io

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import fake
from support.assemble import retagged, saved
from support.common import MIB, noise
from support.large import HostGauge
from support.models import INPUT, TiedNet, assert_computes_like
from torch.jit._script import script
from torch.jit._serialization import load as jit_load

import tensorlift

WIDE_BYTES = 96 * MIB
BUDGET = 4 * MIB


class Wide(torch.nn.Module):
    """Makes its parameters in the usual ways, and ties two of them."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(12 * 1024, 1024)
        self.head = torch.nn.Linear(1024, 1, bias=False)
        self.head.weight = self.embed.weight
        self.drawn = torch.nn.Parameter(torch.randn(8 * 1024, 1024))
        self.scaled = torch.nn.ParameterList()
        for _ in range(16):
            values = torch.rand(256, 1024) * 0.02
            self.scaled.append(torch.nn.Parameter(values))


def wide(seed):
    torch.manual_seed(seed)
    return Wide()


@pytest.fixture
def patched(device, panel):
    with tensorlift.patch(device, host_budget=BUDGET) as patch:
        yield patch


@pytest.fixture
def weights(shared_folder):
    """The path of a Wide's weights, and those weights."""

    def made(dtype=torch.float32):
        state, path = wide(1).to(dtype).state_dict(), shared_folder / f"wide-{dtype}.pt"
        if not path.exists():
            torch.save(state, path)
        return path, state

    return made


def assert_holds(model, state, device, dtype=torch.float32):
    assert tensorlift.misplaced(model, device) == []
    assert model.head.weight is model.embed.weight
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor.cpu(), state[name].to(dtype)), name


def build_then_move(path, place):  # Whisper, Bark, EasyOCR and transformers 4.28.
    with path.open("rb") as file:
        state = torch.load(file, map_location=place)
    model = Wide()
    model.load_state_dict(state)
    del state
    return model.to("cuda")


def move_then_fill(path, place):
    model = Wide().cuda()
    model.load_state_dict(torch.load(path, map_location=place))
    return model


def assign_on_meta(path, place):  # Later transformers.
    with torch.device("meta"):
        model = Wide()
    for name, tensor in torch.load(path, map_location=place, mmap=True).items():
        model.load_state_dict({name: tensor.to(torch.float32)}, strict=False, assign=True)
    model.head.weight = model.embed.weight
    return model.to(torch.device("cuda:0"))


@pytest.mark.kinds("storage", "directml", "copying")
@pytest.mark.parametrize(
    ("habit", "place", "dtype"),
    [
        (build_then_move, "cpu", torch.float32),
        (build_then_move, "cuda", torch.float16),
        (move_then_fill, "cpu", torch.float16),
        (assign_on_meta, "cpu", torch.float16),
    ],
)
def test_a_model_reaches_the_device_without_ram(weights, device, panel, habit, place, dtype):
    path, state = weights(dtype)
    before = panel.live_bytes
    torch.empty(1, device="meta").normal_()  # torch imports much of itself for this.
    with tensorlift.patch(device, host_budget=BUDGET), HostGauge() as gauge:
        model = habit(path, place)
    assert gauge.rise_bytes < WIDE_BYTES / 3  # Less than either large tensor.
    assert panel.live_bytes - before == WIDE_BYTES
    assert_holds(model, state, device)


@pytest.mark.kinds("storage")
def test_the_gauge_sees_a_model_built_without_the_patch(device):
    with HostGauge() as gauge:
        model = wide(0)
    assert gauge.rise_bytes > 0.9 * WIDE_BYTES
    assert model.drawn.is_cpu


@pytest.mark.kinds("storage")
def test_a_seeded_model_gets_its_usual_values(device):
    want, following = wide(2).state_dict(), torch.rand(1)
    with tensorlift.patch(device):
        model = wide(2)
        assert torch.rand(1) == following
    assert_holds(model, want, "cpu")


@pytest.mark.kinds("storage")
@pytest.mark.parametrize("can_count", [True, False])
def test_parameters_that_share_memory_go_on_sharing_it(patched, device, monkeypatch, can_count):
    if not can_count:  # As in the torch that torch-directml pins.
        monkeypatch.delattr(torch._C, "_storage_Use_Count")
    flat = torch.zeros(MIB)
    model = torch.nn.ParameterList([torch.nn.Parameter(flat), torch.nn.Parameter(flat[1:])])
    flat += 1
    assert [float(parameter.detach().min()) for parameter in model] == [1, 1]
    model.to(device)[0].data.add_(1)
    assert float(model[1].detach().cpu().min()) == 2


@pytest.mark.kinds("storage")
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_filled_model_and_its_checkpoint_stay_apart(write, patched, is_edited):
    values = torch.rand(256, 1024)
    state = torch.load(write(saved({"weight": values})))
    if is_edited:
        state["weight"].numpy()[3] = values[3] = 7
    models = [torch.nn.Linear(1024, 256, bias=False) for _ in range(3)]
    alias = models[2].weight.detach()
    for model in models:
        model.load_state_dict(state)
    state["weight"].zero_()
    models[0].weight.data.fill_(1)
    assert torch.equal(models[1].weight, values)
    assert torch.equal(alias, values)
    assert not state["weight"].any()


def test_cpu_and_back_frees_the_device_and_keeps_ties(patched, device, panel):
    model = TiedNet()
    reference, weight, before = copy.deepcopy(model), model.first.weight, panel.live_bytes
    for _ in range(2):
        assert model.to("cuda") is model
        assert tensorlift.misplaced(model, device) == []
        assert_computes_like(model, reference, device)
        model.to("cpu")
        assert panel.live_bytes == before
        assert_computes_like(model, reference, "cpu")
        assert model.first.weight is model.last.weight is weight


@pytest.mark.kinds("opaque")
def test_a_model_that_leaves_the_device_takes_no_ram(patched, panel):
    model = wide(3)
    want = copy.deepcopy(model.state_dict())
    model.cuda()
    with HostGauge() as gauge:
        model.cpu().half()
    assert gauge.rise_bytes < WIDE_BYTES / 4
    assert_holds(model, want, "cpu", torch.float16)


@pytest.mark.kinds("storage", "opaque")
def test_computed_and_trained_attributes_leave_the_device_too(patched, panel):
    model, before = TiedNet().cuda(), panel.live_bytes
    model.computed = model.first.weight * 2
    model.trained = trained = torch.ones(3, device="cuda", requires_grad=True)
    model.cpu()
    assert tensorlift.misplaced(model, "cpu") == []
    assert model.trained is trained
    model.computed = model.trained = trained = None
    model.cuda()
    assert panel.live_bytes == before


def test_a_move_with_a_cast(patched, device):
    model = TiedNet()
    model.register_buffer("count", torch.tensor(3))
    want = model.first.weight.detach().half()
    model.to("cuda", torch.float16)
    assert model.first.weight is model.last.weight
    assert torch.equal(model.first.weight.cpu(), want)
    assert (model.count.dtype, model.shift.dtype) == (torch.int64, torch.float32)
    assert tensorlift.misplaced(model, device) == []


@pytest.mark.kinds("storage", "opaque")
def test_a_move_that_fails_leaves_the_model_whole(patched, panel):
    model = TiedNet()
    reference, before = copy.deepcopy(model), panel.live_bytes
    panel.capacity_bytes = before + 80
    with pytest.raises(torch.cuda.OutOfMemoryError):
        model.cuda()
    assert panel.live_bytes == before
    assert_computes_like(model, reference, "cpu")


@pytest.mark.kinds("storage", "opaque")
def test_an_override_of_apply_is_obeyed_and_a_slice_moves_alone(patched, device, panel):
    class Stays(torch.nn.Linear):
        def _apply(self, fn, recurse=True):
            return self

    model = torch.nn.Sequential(Stays(512, 512), TiedNet())
    model.rows = ([noise(MIB)[:4]], "text")
    model.cuda()
    assert tensorlift.misplaced(model, device) == ["0.weight", "0.bias"]
    assert panel.uploaded_bytes < 1024


@pytest.mark.kinds("renamed")
def test_training_goes_on_across_moves(patched):
    def train(model, places):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for place in places:
            model(INPUT.to(model.shift.device)).sum().backward()
            model.to(place)
            optimizer.step()
        return model.first.weight.detach().cpu()

    model = TiedNet()
    want = train(copy.deepcopy(model), ["cpu"] * 3)
    assert torch.allclose(train(model, ["cuda", "cpu", "cuda"]), want)


def test_a_pickled_module_in_half_precision(write, patched, device):  # YOLOv5.
    reference = TiedNet().half()
    path = write(saved({"model": reference}))
    model = torch.load(path, map_location="cpu", weights_only=False)["model"].to("cuda").float()
    assert tensorlift.misplaced(model, device) == []
    assert_computes_like(model, reference.float(), device)


@pytest.mark.kinds(*fake.WITH_ALIASING_VIEWS)
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_torchscript(write, patched, device, place):
    reference, extra = TiedNet().first, {"config.txt": ""}
    path = write(script(reference).save_to_buffer(_extra_files={"config.txt": "text"}))
    assert_computes_like(jit_load(path, place, extra).to("cuda"), reference, device)
    assert extra == {"config.txt": b"text"}


def test_inputs_follow_the_model_through_data_parallel(patched, device):  # Optimum, EasyOCR.
    model = TiedNet()
    want = model(INPUT)
    got = torch.nn.DataParallel(model).to("cuda")(x=INPUT)
    assert got.device == device
    assert torch.allclose(got.cpu(), want)


@pytest.mark.kinds("storage")
def test_inputs_left_on_the_cpu_on_purpose_stay(patched, device):
    class Takes(TiedNet):
        def forward(self, x, lengths):
            return lengths.is_cpu

    assert Takes().cuda()(INPUT.cuda(), torch.tensor([2]))


def test_files_and_tensors_that_ask_for_cuda(tmp_path, patched, device):
    values = torch.rand(3 * MIB)
    save_file({"w": values}, tmp_path / "m.safetensors")
    tagged = io.BytesIO(retagged(saved(values), "cuda:1"))
    for got in (
        torch.load(tagged),
        load_file(tmp_path / "m.safetensors", device="cuda")["w"],
        load_file(tmp_path / "m.safetensors")["w"].cuda(),
        values.pin_memory().to("cuda", non_blocking=True),
    ):
        assert got.device == device
        assert torch.equal(got.cpu(), values)


@pytest.mark.kinds("storage", "directml")
def test_the_application_sees_one_gpu_and_torch_sees_the_truth(patched, kind):
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 1)
    assert torch.cuda.is_bf16_supported() != kind.is_directml
    with torch.cuda.device("cuda:0"):
        assert torch.cuda.get_device_properties(0).name == torch.cuda.get_device_name()
    patched.undo()
    truth = torch.cuda.is_available()
    with tensorlift.patch(patched.device):
        assert (
            eval("torch.cuda.is_available()", {"__name__": "torch.optim", "torch": torch}) == truth
        )


@pytest.mark.kinds("directml")
def test_dml_is_understood_with_no_device_given(device, other_device):
    with tensorlift.patch():
        assert [torch.device("dml:0"), torch.device("dml", 0)] == [device, device]
        assert torch.device("dml") == torch.ones(1, device="dml").device == other_device
        model = TiedNet()
        reference = copy.deepcopy(model)
        assert_computes_like(model.to("dml").to("dml:0"), reference, device)
        assert INPUT.to("dml").to("dml:0").cpu().equal(INPUT)
        with pytest.raises(tensorlift.DeviceUnavailableError):
            torch.device("dml:7")


@pytest.mark.kinds("directml")
def test_what_directml_lacks_does_not_end_the_process(patched, device):
    model = TiedNet()
    model.register_buffer("heads", torch.eye(2).to_sparse())  # As Whisper has.
    with pytest.warns(UserWarning, match="(?i)sparse"):
        model.cuda()
    assert tensorlift.misplaced(model, device) == ["heads"]
    for fails in (model.bfloat16, INPUT.bfloat16().cuda, INPUT.cuda().bfloat16):
        with pytest.raises(tensorlift.UnsupportedError, match="bfloat16"):
            fails()
    assert INPUT.bfloat16().to("cuda", torch.float32).cpu().equal(INPUT.bfloat16().float())
    with torch.inference_mode():
        assert (torch.is_inference_mode_enabled(), torch.is_grad_enabled()) == (False, False)
    assert torch.is_grad_enabled()


@pytest.mark.kinds("storage")
def test_a_parameter_stays_on_its_numpy_array(patched):
    array = numpy.zeros(MIB, "float32")
    model = torch.nn.ParameterList([torch.nn.Parameter(torch.from_numpy(array))])
    array[0] = 5
    assert float(model[0].detach()[0]) == 5
