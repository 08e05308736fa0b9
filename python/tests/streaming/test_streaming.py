"""stream_weights on the CPU: the same results, few reads, and failures."""

import copy
import gc
import io
import itertools
import linecache
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.assemble import WRITERS, saved
from support.common import MIB, anonymous_bytes, noise, run_forked
from support.compare import assert_same
from support.streaming import (
    LAYER_BYTES,
    WIDTH,
    Stack,
    a_streamed_layer,
    is_streamed,
    resident,
    sample_input,
    settle,
    streamed,
)
from support.system import needs
from torch import nn

import tensorlift
from tensorlift import _native
from tensorlift._modules.streaming import window
from tensorlift._modules.streaming.pages import Pages
from tensorlift._modules.streaming.plan import make_plan

pytestmark = pytest.mark.filterwarnings("ignore:.*stays on the device")
X = sample_input()
MODES = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


@MODES
@pytest.mark.parametrize("layers", [1, 6])
def test_outputs_are_the_resident_models(path, mode, layers):
    (model, _), want = streamed(path, layers=layers), Stack()
    with mode():
        for detour in (None, 3, None, 11, 5, 5):
            assert model(X, detour).equal(want(X, detour))


@pytest.mark.parametrize("form", WRITERS)
def test_any_format_and_a_cast(write, form):
    path = write(WRITERS[form]({k: v.clone() for k, v in Stack().state_dict().items()}))
    model, _ = streamed(path, dtype=torch.float64)
    assert model(X.double()).equal(Stack().double()(X.double()))


def test_parameters_look_as_usual_and_keep_their_identity(path):
    model = Stack(seed=1)
    model.layers[3].weight.requires_grad_(False)
    before = dict(model.named_parameters(remove_duplicate=False))
    for parameter in before.values():
        parameter.note = "mine"
    stream = tensorlift.stream_weights(model, path, device="cpu", device_budget=2 * LAYER_BYTES)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        assert parameter is before[name]
        assert isinstance(parameter, nn.Parameter)
        assert (parameter.device.type, parameter.dtype) == ("cpu", torch.float32)
        assert (parameter.note, parameter.requires_grad) == ("mine", name != "layers.3.weight")
    weight = a_streamed_layer(model).weight
    assert (weight.t()[1:].shape, weight.t().stride()) == ((WIDTH - 1, WIDTH), (1, WIDTH))
    assert torch.zeros_like(weight).equal(weight.new_zeros(WIDTH, WIDTH))
    assert "160, 160" in repr(weight)
    assert stream.stats().read_bytes == 0


def test_a_model_that_fits_is_simply_loaded(path):
    model, stream = streamed(path, layers=12)
    assert not any(map(is_streamed, model.parameters()))
    assert stream.stats().streamed_bytes == 0


@pytest.mark.parametrize("layers", [1, 4, 9])
def test_a_steady_pass_reads_the_model_less_the_budget_plus_the_window(path, layers):
    model, stream = streamed(path, layers=layers)
    reads = []
    for _ in range(5):
        model(X)
        settle()
        reads.append(stream.stats().read_bytes)
    stats = stream.stats()
    assert stats.streamed_bytes == (12 - layers) * LAYER_BYTES + stats.window_bytes
    assert stats.window_bytes == min(layers, 4) * LAYER_BYTES
    assert 0 < reads[-1] - reads[-2] <= stats.streamed_bytes


def test_the_order_is_learned_and_read_ahead_across_passes(path):
    model, stream = streamed(path, layers=3)
    order = [model.layers[at].weight for at in (7, 2, 9, 2, 4, 11, 0)]
    for turn in range(4):
        before = stream.stats().waited_seconds
        for weight in order:
            X.mm(weight)
            settle()
        assert (stream.stats().waited_seconds > before) == (turn < 2)


@MODES
def test_views_that_are_kept_stay_right_and_hold_nothing(path, mode):
    model, stream = streamed(path, layers=1)

    def views(weight):
        parts = weight.chunk(2, dim=1)[1], weight.unbind()[-1], weight[3:9, ::2], weight.data.T
        return *parts, weight.reshape(-1)[5:], weight.as_strided((2, 2), (1, 7), 3), weight.half()

    with mode():
        got, want = views(model.layers[4].weight), views(Stack().layers[4].weight)
        assert stream.stats().read_bytes == 0
        model(X)
        assert [a.equal(b) for a, b in zip(got, want, strict=True)] == [True] * len(want)
    assert stream.stats().streamed_bytes == 12 * LAYER_BYTES


def assign(weight, values):
    weight.data = values


def add_to_data(weight, values):
    weight.data += values


CHANGES = {
    "in place": lambda weight, values: weight.add_(values),
    "through a view": lambda weight, values: weight.t()[2:5].copy_(values[:3]),
    "by index": lambda weight, values: weight.__setitem__(7, values[0]),
    "as an output": lambda weight, values: torch.add(values, 1, out=weight),
    "in a list": lambda weight, values: torch._foreach_add_([weight], [values]),
    "through NumPy": lambda weight, _: weight.detach().numpy().fill(2),
    "through a shallow copy": lambda weight, values: copy.copy(weight).add_(values),
    "as running statistics": lambda weight, values: torch.native_batch_norm(
        values, None, None, weight.detach()[0], weight.detach()[1], True, 0.5, 1e-5
    ),
    "by assignment": assign,
    "to a cast": lambda weight, _: assign(weight, weight.data.half().float()),
    "to a view": lambda weight, _: assign(weight, weight.data.t()),
    "by set_": lambda weight, values: weight.set_(values),
    "as PEFT merges": add_to_data,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_never_dropped(path, change, mode):
    (model, stream), want = streamed(path, layers=1), Stack()
    earlier = model.layers[4].weight.double()
    for each in (model, want):
        values = torch.full((WIDTH, WIDTH), 0.01)
        with mode():
            CHANGES[change](each.layers[4].weight, values)
    with torch.no_grad():
        for _ in range(2):
            assert model(X).equal(want(X))
    assert earlier.equal(Stack().layers[4].weight.double())
    stream.close()
    assert model.layers[4].weight.equal(want.layers[4].weight)
    assert type(model.layers[4].weight) is nn.Parameter
    assert model.layers[5].weight.is_meta


@pytest.mark.filterwarnings("error")
def test_changed_weights_go_on_being_streamed(path):
    (model, stream), want = streamed(path, layers=1), Stack()
    for each in (model, want):
        each.load_state_dict(Stack(seed=1).state_dict())
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.5, weight_decay=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(X, 3).square().sum().backward()
            optimizer.step()
    assert model(X).equal(want(X))
    assert stream.stats().streamed_bytes == 12 * LAYER_BYTES


def test_a_weight_that_has_no_room_on_disk_stays_on_the_device(path, tmp_path, monkeypatch):
    model, _ = streamed(path, layers=1)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match=r"layers\.2\.weight.* stays"), torch.no_grad():
        model.layers[2].weight.mul_(2)
    assert model.layers[2].weight.equal(2 * Stack().layers[2].weight)


def test_threads_that_write_one_weight_lose_no_write(path):
    weight = streamed(path, layers=1)[0].layers[2].weight.detach()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: weight[row].fill_(row), range(40)))
    assert weight[:40].equal(torch.arange(40.0)[:, None].expand(40, WIDTH))


def test_another_tensor_can_be_given_a_streamed_weight(path):
    model, _ = streamed(path, layers=1)
    for other in (nn.Parameter(torch.zeros(1)), torch.zeros(1)):
        other.data = model.layers[2].weight.data
        assert other.equal(Stack().layers[2].weight)
    assert nn.Parameter(model.layers[3].weight).equal(Stack().layers[3].weight)


def test_the_first_weight_to_leave_the_budget_is_a_warning(path):
    model, stream = streamed(path, layers=1)
    with pytest.warns(UserWarning, match=r"layers\.2\.weight.* stays") as caught:
        assert all(layer.weight.data_ptr() for layer in model.layers[2:5])
    assert (len(caught), stream.stats().streamed_bytes) == (1, 9 * LAYER_BYTES)


def test_a_compiled_model_streams(path):
    model, stream = streamed(path)
    with torch.no_grad():
        assert torch.compile(model, backend="eager")(X).equal(Stack()(X))
    assert stream.stats().streamed_bytes == 10 * LAYER_BYTES


def test_a_change_of_shape_in_place_is_refused(path):
    with pytest.raises(tensorlift.UnsupportedError, match="streamed"), torch.no_grad():
        streamed(path, layers=1)[0].layers[2].weight.t_()


def test_casts_and_copies_of_the_model_go_on_streaming(path):
    model, stream = streamed(path)
    twin, want = copy.deepcopy(model), Stack()
    with torch.no_grad():
        a_streamed_layer(twin).weight.zero_()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(X).equal(want(X))
    assert model.double()(X.double()).equal(want.double()(X.double()))
    assert stream.stats().streamed_bytes == 10 * LAYER_BYTES
    assert twin.head.weight is twin.layers[0].weight
    assert not a_streamed_layer(twin).weight.any()


@pytest.mark.parametrize("is_frozen", [True, False])
def test_gradients_are_the_resident_ones(path, is_frozen):
    def gradients(model):
        model.requires_grad_(not is_frozen)
        adapter = nn.Parameter(torch.eye(WIDTH))
        model(X.mm(adapter), 3).square().sum().backward()
        return [adapter.grad, *(each.grad for each in model.parameters())]

    model, stream = streamed(path, layers=2)
    assert_same(gradients(model), gradients(Stack()))
    assert stream.stats().streamed_bytes == 12 * LAYER_BYTES


@pytest.mark.parametrize(
    ("save", "name"),
    [(torch.save, "out.pt"), (tensorlift.save, "out.pt"), (tensorlift.save, "out.safetensors")],
)
def test_its_state_dict_can_be_saved_and_stays_streamed(path, tmp_path, save, name):
    model, stream = streamed(path)
    save(model.state_dict(), tmp_path / name)
    assert resident(tmp_path / name)(X).equal(Stack()(X))
    assert stream.stats().streamed_bytes == 10 * LAYER_BYTES


def test_a_cache_spares_the_file(path):
    model, stream = streamed(path, layers=1, cache_budget=11 * LAYER_BYTES)
    assert model(X).equal(Stack()(X))
    assert stream.stats().read_bytes == 0  # On the CPU it adds to the budget.


def tables():
    names = {"words": (4096, 256), "experts": (16, 256, 256), "other": (4096, 256)}
    generator = torch.Generator().manual_seed(0)
    return nn.ParameterDict({k: torch.randn(v, generator=generator) for k, v in names.items()})


@MODES
def test_only_the_rows_that_are_used_are_read(write, mode):
    want, model = tables(), tables()
    path = write(saved(want.state_dict()))
    stream = tensorlift.stream_weights(model, path, device="cpu", device_budget="4MiB")
    indices = torch.tensor([[9, 4095, 10], [9, 0, 11]])
    uses = {
        5 * 1024: lambda each: nn.functional.embedding(indices, each["words"]),
        256 * 1024: lambda each: each["experts"][3].t() @ torch.ones(256),
        512 * 1024: lambda each: each["experts"][14:].sum(1),
        768 * 1024: lambda each: each["experts"].transpose(-1, 1)[torch.tensor([[7, 2], [8, 7]])],
        3 * 1024: lambda each: each["words"].index_select(0, indices[0]),
    }
    with mode():
        for size_bytes, use in uses.items():
            before = stream.stats().read_bytes
            assert use(model).equal(use(want))
            settle()
            assert stream.stats().read_bytes - before == size_bytes
        with pytest.raises(IndexError):
            nn.functional.embedding(torch.tensor([4096]), model["words"])


def test_a_grouped_product_reads_only_the_experts_that_have_rows(write):
    if not hasattr(nn.functional, "grouped_mm"):
        pytest.skip("this torch has no grouped_mm")
    want, model = tables(), tables()
    path = write(saved(want.state_dict()))
    stream = tensorlift.stream_weights(model, path, device="cpu", device_budget="4MiB")
    ends = torch.tensor([0] * 3 + [2] * 9 + [3] * 4, dtype=torch.int32)

    def result_and_gradient(each):
        x = noise(3, 256).requires_grad_()
        y = nn.functional.grouped_mm(x, each["experts"].detach().transpose(-2, -1), offs=ends)
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    assert_same(result_and_gradient(model), result_and_gradient(want))
    assert stream.stats().read_bytes == 2 * 512 * 1024


def test_threads_share_a_model(path):
    (model, _), want = streamed(path, layers=3), Stack()
    detours = [None, *range(12)] * 2
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda detour: model(X, detour), detours))
    assert [a.equal(want(X, b)) for a, b in zip(got, detours, strict=True)] == [True] * 26


def test_a_forked_child_goes_on(path):
    (model, _), want = streamed(path, layers=3), Stack()(X)
    model(X)
    run_forked(lambda: assert_same(model(X), want))


def test_a_failed_read_raises_and_the_next_call_works():
    class Flaky(io.BytesIO):
        is_down = False

        def read(self, size=-1):
            if self.is_down:
                raise ConnectionError("down")
            return super().read(size)

    model, _ = streamed(file := Flaky(saved(Stack().state_dict())), layers=3)
    model(X)
    file.is_down = True
    with pytest.raises(ConnectionError):
        model(X)
    file.is_down = False
    assert model(X).equal(Stack()(X))


def test_damage_is_found_on_the_first_read(write):
    data = bytearray(saved(Stack().state_dict()))
    data[data.index(Stack().layers[5].weight.detach().numpy().tobytes())] ^= 1
    model, _ = streamed(write(data), layers=1)
    for _ in range(2):
        with pytest.raises(tensorlift.CorruptError, match=r"layers\.5\.weight.*checksum"):
            model(X)


def test_a_file_that_changes_unguarded_is_an_error(path):
    with path.open("r+b", buffering=0) as writer:  # No guard is granted on such a file.
        model, _ = streamed(path, layers=1)
        model(X)
        settle()
        writer.write(saved(Stack(seed=1).state_dict()))
    os.utime(path, (1, 1))
    with pytest.raises(tensorlift.CorruptError, match="changed"):
        model(X)


@needs("leases")
def test_a_save_over_the_file_loses_nothing_and_is_an_error_afterwards(path):
    model, _ = streamed(path)
    torch.save(model.state_dict(), path)
    assert resident(path)(X).equal(Stack()(X))
    with pytest.raises(tensorlift.CorruptError, match="changed"):
        model(X)


@needs("leases")
def test_a_writer_of_the_file_costs_no_ram(write):
    path = write(saved(nn.ParameterList(torch.ones(1024, 1024) for _ in range(16)).state_dict()))
    model = nn.ParameterList(torch.empty(1024, 1024, device="meta") for _ in range(16))
    tensorlift.stream_weights(model, path, device="cpu", device_budget="4MiB")
    before = anonymous_bytes()
    path.write_bytes(b"")
    assert anonymous_bytes() - before < 16 * MIB
    assert copy.copy(model[9]).tolist() == torch.ones(1024, 1024).tolist()


def test_a_ctrl_c_at_any_line_leaves_the_next_pass_working(path):
    (model, _), want = streamed(path, layers=3), Stack()(X)

    def interrupt(frame, event, _):
        nonlocal lines
        if frame.f_globals is not vars(window):
            return None
        # Not as a `with` ends: a tracer can strike there, but a signal cannot.
        is_with = linecache.getline(window.__file__, frame.f_lineno).lstrip().startswith("with ")
        if event == "line" and not is_with and (lines := lines - 1) == 0:
            raise KeyboardInterrupt
        return interrupt

    for count in range(1, 150, 2):
        lines = count
        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                model(X, count % 12)
        finally:
            sys.settrace(None)
        assert model(X).equal(want)


def test_a_model_of_inference_mode_streams_and_can_be_cast(path):
    with torch.inference_mode():
        model, stream = streamed(path)
        assert model.double()(X.double()).equal(Stack().double()(X.double()))
    assert stream.stats().streamed_bytes == 10 * LAYER_BYTES


def test_a_parametrization_can_be_added(path):
    (model, stream), want = streamed(path, layers=1), Stack()
    for each in (model, want):
        nn.utils.parametrize.register_parametrization(each.layers[2], "weight", nn.Tanh())
    assert model(X).equal(want(X))
    assert stream.stats().streamed_bytes == 12 * LAYER_BYTES
    assert f"{model.layers[3].weight[0, 0]:.3f}" == f"{want.layers[3].weight[0, 0]:.3f}"


def test_refusals_come_before_any_change(path, write):
    with tensorlift.deferred():
        model = Stack()
    with pytest.raises(
        tensorlift.ArgumentError, match=r'"layers\.0\.weight" takes 102,400.*110,080'
    ):
        tensorlift.stream_weights(model, path, device="cpu", device_budget=LAYER_BYTES)
    with pytest.raises(tensorlift.ArgumentError, match="give a device_budget"):
        tensorlift.stream_weights(model, path, device="cpu")
    with pytest.raises(tensorlift.DeviceUnavailableError):
        tensorlift.stream_weights(model, path, device="cuda:99", device_budget="1GB")
    short = write(saved(Stack(depth=11).state_dict()), "short.pt")
    with pytest.raises(RuntimeError, match=r"layers\.11\.weight"):
        tensorlift.stream_weights(model, short, device="cpu", device_budget="300KB")
    assert all(each.is_meta for each in model.parameters())


def test_a_streamed_model_is_closed_before_it_is_loaded_again(path):
    model, stream = streamed(path)
    view = a_streamed_layer(model).weight.t()
    for move in (lambda: tensorlift.load_into(model, path), lambda: tensorlift.offload(model)):
        with pytest.raises(tensorlift.ArgumentError, match="close"):
            move()
    stream.close()
    stream.close()
    with pytest.raises(tensorlift.ArgumentError, match="closed"):
        view.sum()
    tensorlift.load_into(model, path)
    assert model(X).equal(Stack()(X))


def test_a_module_with_a_loading_hook_streams(path):
    def build():
        model = Stack()
        model.register_load_state_dict_post_hook(lambda *_: None)
        return model

    model, stream = streamed(path, build=build)
    assert stream.stats().streamed_bytes == 10 * LAYER_BYTES
    assert model(X).equal(Stack()(X))


def test_torchs_fast_path_for_attention(write):
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        return nn.TransformerEncoder(layer, 4).eval()

    x, want = torch.randn(2, 5, 128), build()
    model, stream = streamed(write(saved(want.state_dict())), layers=7, build=build)
    assert stream.stats().streamed_bytes > 0
    with torch.no_grad():
        assert model(x).equal(want(x))


def test_any_plan_keeps_to_its_room():
    dice = random.Random(0)
    for count, depth in itertools.product(range(1, 60), (1, 3)):
        sizes = [dice.choice([1, 1, 2, 3, 40]) * dice.randint(1, 3) for _ in range(count)]
        room = dice.randint(max(sizes), sum(sizes))
        present = dice.sample(range(count), dice.randint(0, count))
        streamed_ones, window = make_plan(sizes, room, depth, present)
        streamed_sizes = [sizes[at] for at in streamed_ones]
        assert sum(sizes) - sum(streamed_sizes) + window <= room
        assert window >= max(streamed_sizes, default=0)


@pytest.mark.parametrize("embeddings", [[], [500], [500, 500]])
def test_a_plan_keeps_the_embeddings_and_spreads_the_rest(embeddings):
    sizes = [*[16, 16, 16, 16, 44, 44, 44] * 10, *embeddings]
    streamed_ones, window = make_plan(sizes, 980 + sum(embeddings), 3)
    assert 3 * 44 <= window < 3 * 44 + 16
    assert max(streamed_ones) < 70
    per_block = [sum(sizes[at] for at in streamed_ones if at // 7 == block) for block in range(10)]
    assert min(per_block) >= 60


def test_pages_are_used_again_only_once_their_weight_is_gone():
    if not _native.MOVES_PAGES:
        pytest.skip("this system cannot move pages")
    pages = Pages()
    pages.resize(4 * MIB)
    kept, dropped = pages.take(4 * MIB), pages.take(6 * MIB)
    kept[: 4 * MIB], dropped[: 6 * MIB] = b"k" * (4 * MIB), b"d" * (6 * MIB)
    del dropped
    assert bytes(pages.take(8 * MIB)[: 8 * MIB]) == b"d" * (4 * MIB) + bytes(4 * MIB)
    assert bytes(kept[: 4 * MIB]) == b"k" * (4 * MIB)


def test_an_interrupt_at_the_end_of_a_mode_leaves_autograd_on(path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    model, _ = streamed(path, layers=1)
    with monkeypatch.context() as patches:
        patches.setattr(torch.inference_mode, "__exit__", interrupted)
        with pytest.raises(KeyboardInterrupt) as caught:
            model(X)
    settle()
    del caught
    gc.collect()
    assert nn.Linear(2, 2)(torch.ones(2)).requires_grad


def test_casts_without_end(path):
    model, _ = streamed(path, layers=1)
    weight, want = model.layers[1].weight.detach(), Stack().layers[1].weight.detach()
    for turn in range(1200):
        weight, want = (each.to([torch.half, torch.bfloat16][turn % 2]) for each in (weight, want))
    assert is_streamed(weight)
    assert weight.equal(want)


def test_a_changed_copy_outlasts_the_stream(path):
    model, stream = streamed(path, layers=1)
    twin, want = copy.deepcopy(model), Stack()
    with torch.no_grad():
        for weight in (*twin.parameters(), *want.parameters()):
            weight.mul_(2)
    stream.close()
    assert twin(X).equal(want(X))


def test_a_small_part_shows_its_values(path):
    model, _ = streamed(path, layers=1)
    assert repr(model.layers[1].weight[0, :3]) == repr(Stack().layers[1].weight[0, :3].detach())
