"""Under patch(device_budget=), what does not fit is streamed, however it reaches the device."""

import contextlib
import copy
import gc

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.compare import assert_same
from support.streaming import WIDTH, Stack, is_streamed, sample_input, settle
from torch import nn

import tensorlift

pytestmark = pytest.mark.kinds("storage", "opaque", "directml")
SIDE = 256
LAYER_BYTES = SIDE * SIDE * 4  # The least that the patch keeps in a file.
SLACK_BYTES = LAYER_BYTES // 4  # For biases and activations.
X = torch.linspace(-1, 1, 2 * SIDE).view(2, SIDE)


def net(seed=0, depth=8):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(depth)))


def output(model, device):
    with torch.no_grad():
        return model(X.to(device, next(model.parameters()).dtype)).cpu()


@pytest.fixture
def within(device, panel):
    """Patches with a budget of that many layers, on a device that holds no more."""

    @contextlib.contextmanager
    def patched(layers, **options):
        gc.collect()
        budget = layers * LAYER_BYTES + SLACK_BYTES // 2
        panel.capacity_bytes = panel.live_bytes + budget + SLACK_BYTES // 2
        with tensorlift.patch(device, device_budget=budget, host_budget="1MiB", **options):
            yield
        settle()
        panel.reset()

    return patched


def moved_then_filled(path):
    model = net(9).to("cuda")
    model.load_state_dict(torch.load(path))
    return model


def moved_then_filled_from_the_device(path):
    model = net(9).cuda()
    model.load_state_dict(torch.load(path, "cuda"))
    return model


def as_whisper_does(path):
    state, model = torch.load(path, "cuda"), net(9)
    model.load_state_dict(state)
    return model.to("cuda")


def assigned(state):
    with torch.device("meta"):
        model = net()
    model.load_state_dict(state, assign=True)
    return model


def by_safe_open(path):
    with safe_open(path.with_suffix(".safetensors"), "pt", "cuda") as file:
        return assigned({name: file.get_slice(name)[...] for name in file.keys()})  # noqa: SIM118


def parameter_by_parameter(path):
    return assigned({name: tensor.to("cuda") for name, tensor in torch.load(path).items()})


HABITS = {
    "moved": lambda _: net().to("cuda"),
    "moved twice": lambda _: net().cuda().cuda(),
    "moved there and back": lambda _: net().cuda().cpu().cuda(),
    "moved, then filled": moved_then_filled,
    "moved, then filled from the device": moved_then_filled_from_the_device,
    "as Whisper does": as_whisper_does,
    "assigned": lambda path: assigned(torch.load(path, "cuda")),
    "pickled": lambda path: torch.load(path.with_suffix(".pkl"), "cuda", weights_only=False),
    "load_file": lambda path: assigned(load_file(path.with_suffix(".safetensors"), "cuda")),
    "safe_open": by_safe_open,
    "parameter by parameter": parameter_by_parameter,
}


@pytest.fixture
def path(tmp_path):
    torch.save(net().state_dict(), tmp_path / "net.pt")
    torch.save(net(), tmp_path / "net.pkl")
    save_file(net().state_dict(), tmp_path / "net.safetensors")
    return tmp_path / "net.pt"


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize(("layers", "streamed_layers"), [(1, 8), (4, 5), (8, 0)])
def test_each_habit_keeps_to_the_budget(path, device, within, habit, layers, streamed_layers):
    want = output(net().to(device), device)
    with within(layers):
        model = HABITS[habit](path)
        for _ in range(2):
            assert output(model, device).equal(want)
        assert {each.device for each in model.parameters()} == {device}
        assert all(isinstance(each, nn.Parameter) for each in model.parameters())
        assert sum(map(is_streamed, model.parameters())) == streamed_layers


@pytest.mark.parametrize("cache_budget", [0, 9 * LAYER_BYTES])
def test_a_later_model_gets_room_from_one_that_filled_the_budget(device, within, cache_budget):
    want = [output(net(seed).to(device), device) for seed in range(3)]
    with within(8, cache_budget=cache_budget):
        models = [net(0).cuda()]
        assert not any(map(is_streamed, models[0].parameters()))
        models += [net(1).cuda(), net(2).cuda()]
        assert sum(map(is_streamed, models[0].parameters())) == 1
        for model, expected in zip(models * 2, want * 2, strict=True):
            assert output(model, device).equal(expected)


@pytest.mark.parametrize("leave", [lambda models: models[0].cpu(), list.clear])
def test_a_model_that_leaves_frees_the_device_for_the_next(device, panel, within, leave):
    with within(6):
        before = panel.live_bytes
        models = [net().cuda()]
        output(models[0], device)
        leave(models)
        assert panel.live_bytes == before
        assert not any(map(is_streamed, net(depth=6).cuda().parameters()))
        for model in models:
            assert_same(model.state_dict(), net().state_dict())


def test_casts_round_as_torchs_do_and_are_planned_anew(device, within):
    want = output(net().to(device).half().float(), device)
    with within(5):
        model = net(depth=8).cuda().cpu().to("cuda", torch.float16)
        assert not any(map(is_streamed, model.parameters()))
    del model
    with tensorlift.patch(device, device_budget=5 * LAYER_BYTES):
        model = net().cuda().half()
        assert not any(map(is_streamed, model.parameters()))
        assert output(model.float(), device).equal(want)
        assert sum(map(is_streamed, model.parameters())) == 5


def test_what_stays_on_the_cpu_is_no_alias_of_what_is_streamed(device, within):
    want = output(net().to(device), device)
    with within(1):
        model = net()
        state = model.state_dict()
        model.cuda()
        for tensor in state.values():
            tensor.zero_()
        on_device = model.state_dict()
        assert output(model, device).equal(want)
        nn.init.zeros_(model.cpu()[0].weight)
        assert on_device["0.weight"].cpu().equal(net()[0].weight)


def test_ties_and_gradients_survive_a_move(device, within):
    model = Stack()
    model(sample_input()).sum().backward()
    want = [each.grad.clone() for each in model.parameters()]
    with tensorlift.patch(device, device_budget=2 * WIDTH * WIDTH * 4):
        model.cuda()
        assert is_streamed(model.head.weight)
        assert model.head.weight is model.layers[0].weight
        assert {each.grad.device for each in model.parameters()} == {device}
        assert_same([each.grad for each in model.cpu().parameters()], want)


def test_loaded_tensors_share_memory_as_they_were_saved(tmp_path, device, within):
    whole = torch.arange(SIDE * SIDE, dtype=torch.float32).view(SIDE, SIDE)
    torch.save([whole[1:3], whole, whole.view(SIDE, SIDE), whole.t()], tmp_path / "views.pt")
    with within(2):
        views = torch.load(tmp_path / "views.pt", "cuda")
        views[1].mul_(2)
        whole *= 2
        for got, want in zip(views, [whole[1:3], whole, whole, whole.t()], strict=True):
            assert is_streamed(got)
            assert got.cpu().equal(want)


def test_a_weight_that_the_budget_cannot_hold_is_refused_by_name(device):
    with tensorlift.patch(device, device_budget=LAYER_BYTES):
        model = net()
        with pytest.raises(tensorlift.ArgumentError, match=r'"0\.weight" takes 262,144'):
            model.cuda()
    assert_same(model.state_dict(), net().state_dict())


def test_budgets_that_can_mean_nothing_are_refused(device):
    for where, budgets in ((None, (1, 0)), ("cpu", (1, 0)), (device, (None, 1))):
        with pytest.raises(tensorlift.ArgumentError, match="budget"):
            tensorlift.patch(where, device_budget=budgets[0], cache_budget=budgets[1])


def test_a_deep_copy_takes_no_room_until_it_is_called(within, device):
    want = output(net().to(device), device)
    with within(5):
        model = net().cuda()
        copies = [copy.deepcopy(model) for _ in range(2)]
        assert [output(each, device).equal(want) for each in (*copies, model)] == [True] * 3


@pytest.mark.skipif(torch.__version__ < "2.6", reason="a pickle cannot name a tensor's device yet")
def test_a_whole_model_comes_back_from_its_pickle_on_the_device(within, device, tmp_path):
    want = output(net().to(device), device)
    with within(5):
        torch.save(net().cuda(), tmp_path / "whole.pt")
        gc.collect()
        model = torch.load(tmp_path / "whole.pt", weights_only=False)
        assert output(model, device).equal(want)
