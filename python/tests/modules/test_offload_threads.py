"""offload, restore and on_device among threads, forks, hooks, parts and shared weights."""

import contextlib
import copy
import inspect
import io
import pickle
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.assemble import saved
from support.common import HANG_SECONDS, run_forked
from support.system import needs, require
from torch import nn

import tensorlift
from tensorlift._modules import claims, offloaded, origins
from tensorlift._modules.offload import holding, is_offloaded

PLACES = pytest.mark.parametrize("to", ["disk", "source"])
INPUT = torch.ones(1, 4)


def build():
    """Two stacks that share their first weight."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in "ab"))
    model[1][0].weight = model[0][0].weight
    return model


STATE, OUTPUT = build().state_dict(), build()(INPUT)


@pytest.fixture
def model(write):
    model = build()
    tensorlift.load_into(model, write(saved(STATE)))
    return model


def assert_whole(model):
    state = model.state_dict()
    assert all(state[name].cpu().equal(want) for name, want in STATE.items())


def has_weights(module):
    return not any(parameter.is_meta for parameter in module.parameters())


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(HANG_SECONDS)


@contextlib.contextmanager
def paused_in(call):
    """Keeps another thread inside `call`, at the function that it is given, for the block."""
    inside, go = threading.Event(), threading.Event()

    def pause(*_):
        inside.set()
        assert go.wait(HANG_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call, pause)
        try:
            assert inside.wait(HANG_SECONDS)
            yield
        finally:
            go.set()
        future.result()


def in_block(module):
    def call(pause):
        with tensorlift.on_device(module):
            pause()

    return paused_in(call)


@pytest.fixture
def start_waiting(monkeypatch):
    """Starts a call on another thread, and returns its future once it waits for a claim."""
    waits = threading.Semaphore(0)
    for name in ("_wait_for", "_wait_for_a_block"):
        wait = getattr(claims, name)
        monkeypatch.setattr(claims, name, lambda *args, wait=wait: (waits.release(), wait(*args)))

    def start(work):
        future = pool.submit(work)
        future.add_done_callback(lambda _: waits.release())
        assert waits.acquire(timeout=HANG_SECONDS)
        assert not future.done()
        return future

    with ThreadPoolExecutor(2) as pool:
        yield start


@pytest.mark.kinds("storage")
@pytest.mark.parametrize("seed", range(4))
def test_random_calls_from_several_threads(write, device, panel, seed):
    model = build()
    tensorlift.load_into(model, write(saved(STATE)), device=device)
    modules = [model, model[0], model[1], model[1][1]]
    want = {id(tensor): STATE[name] for name, tensor in model.named_parameters()}

    def use(module, rng):
        with tensorlift.on_device(module):
            if rng.random() < 0.3:
                use(module, rng)
            # A part that is offloaded by itself stays so; of the others, every weight is there.
            if not any(map(is_offloaded, module.modules())):
                for tensor in module.parameters():
                    assert tensor.device == device
                    assert tensor.cpu().equal(want[id(tensor)])
                with torch.no_grad():
                    assert module(INPUT.to(device)).device == device

    def work(rng):
        for _ in range(60):
            module, choice = rng.choice(modules), rng.random()
            try:
                if choice < 0.3:
                    tensorlift.offload(module, rng.choice(["cpu", "disk", "source"]))
                elif choice < 0.6:
                    tensorlift.restore(module, background=rng.random() < 0.5)
                else:
                    use(module, rng)
            except tensorlift.ArgumentError as error:
                refusals.append(str(error))

    refusals, interval, before = [], sys.getswitchinterval(), panel.live_bytes
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [random.Random(3 * seed + at) for at in range(3)]))
    finally:
        sys.setswitchinterval(interval)
    reasons = ("already offloaded", "part of", "another thread")
    assert [text for text in refusals if not any(reason in text for reason in reasons)] == []
    for module in modules:
        tensorlift.restore(module)
    assert {parameter.device for parameter in model.parameters()} == {device}
    assert_whole(model)
    assert panel.live_bytes == before


@needs("guards")
def test_the_last_block_to_end_offloads(model):
    tensorlift.offload(model, "source")
    with contextlib.ExitStack() as mine:
        with in_block(model):
            mine.enter_context(tensorlift.on_device(model))
        assert has_weights(model)
    assert not has_weights(model)


@pytest.mark.parametrize("inner", [lambda model: model[0][1], lambda model: model[1]])
def test_a_block_keeps_a_part_or_a_shared_weight_on_the_device(model, inner):
    tensorlift.offload(model[0], "source")
    with contextlib.ExitStack() as mine:
        with in_block(model[0]):
            mine.enter_context(tensorlift.on_device(inner(model)))
        assert has_weights(inner(model))
    assert is_offloaded(model[0])


@needs("guards")
def test_an_offload_waits_for_a_block(model, start_waiting):
    with in_block(model[0]):
        offload = start_waiting(lambda: tensorlift.offload(model, "source"))
        assert has_weights(model)
    offload.result()
    assert not has_weights(model)


def test_an_offload_that_could_wait_for_ever_is_refused(model):
    with (
        in_block(model),
        tensorlift.on_device(model),
        pytest.raises(tensorlift.ArgumentError, match="another thread"),
    ):
        tensorlift.offload(model, "source")


def test_a_restore_outlasts_another_threads_block(model):
    tensorlift.offload(model, "source")
    with in_block(model):
        tensorlift.restore(model)
    assert has_weights(model)


def test_unrelated_modules_do_not_wait_for_each_other(model):
    with paused_in(lambda pause: tensorlift.offload(model[0], "source", progress=pause)):
        in_thread(lambda: tensorlift.offload(model[1][1], "source"))


@PLACES
def test_each_of_two_modules_gets_the_weight_that_they_share(model, to):
    if to == "source":
        require("guards")
    for each in model:
        tensorlift.offload(each, to)
    for at in (1, 0, 1, 1, 0):
        with tensorlift.on_device(model[at]):
            assert model[at](INPUT).equal(build()[at](INPUT))
        assert model[0][0].weight.is_meta == (to == "source")
    for each in model:
        tensorlift.restore(each)
    assert_whole(model)


def test_a_background_restore_does_not_undo_a_change_to_a_shared_weight(model):
    tensorlift.offload(model[0], "source")
    tensorlift.restore(model[0], background=True)
    tensorlift.restore(model[1])
    model[1][0].weight.data.fill_(7)
    tensorlift.restore(model[0])
    assert model[0][0].weight.unique().tolist() == [7]


@needs("guards")
def test_a_part_that_was_offloaded_first_stays_so(model):
    tensorlift.offload(model[0][1], "source")
    tensorlift.offload(model, "source")
    with tensorlift.on_device(model):
        assert not has_weights(model[0][1])
        with tensorlift.on_device(model[0][1]):
            assert model(INPUT).equal(OUTPUT)


USES = {
    "call": lambda model: model(INPUT),
    "forward": lambda model: model.forward(INPUT),
    "a part": lambda model: model[1][1](INPUT),
    "state_dict": lambda model: model.state_dict(),
    "load_state_dict": lambda model: model.load_state_dict(STATE),
    "load_state_dict of a whole": lambda model: nn.Sequential(model).load_state_dict(
        {f"0.{name}": value for name, value in STATE.items()}
    ),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "deepcopy of a part": lambda model: copy.deepcopy(model[0][0]),
    "pickle": pickle.dumps,
    "torch.save": saved,
    "save": lambda model: tensorlift.save(model, io.BytesIO()),
}


@pytest.mark.parametrize("use", USES)
@needs("guards")
def test_each_use_of_a_module_without_weights_says_so(model, use):
    tensorlift.offload(model, "source")
    with pytest.raises(tensorlift.Error, match="offloaded"):
        USES[use](model)
    tensorlift.restore(model)
    assert [vars(part).keys() for part in model.modules()] == [
        vars(part).keys() for part in build().modules()
    ]
    USES[use](model)


@PLACES
@pytest.mark.parametrize("use", [*USES, "double"])
def test_each_use_waits_for_a_background_restore(model, to, use):
    tensorlift.offload(model, to)
    tensorlift.restore(model, background=True)
    USES.get(use, nn.Module.double)(model)
    assert not is_offloaded(model)
    assert model[0][0].weight.dtype == (torch.float64 if use == "double" else torch.float32)


@pytest.mark.filterwarnings("ignore:.*([Dd]ynamo|Graph break)")
@needs("guards")
def test_a_compiled_module_is_guarded(model):
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        tensorlift.offload(model, "source")
        with pytest.raises(tensorlift.Error, match="offloaded"):
            compiled(INPUT)
        tensorlift.restore(model, background=True)
        assert compiled(INPUT).equal(OUTPUT)
        assert compiled(INPUT).equal(OUTPUT)


@needs("guards")
def test_a_parametrized_module_is_not_copied_without_weights(write):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    tensorlift.load_into(layer, write(saved(layer.state_dict())))
    tensorlift.offload(layer, "source")
    with pytest.raises(tensorlift.Error, match="offloaded"):
        copy.deepcopy(layer)


def test_a_forward_that_the_program_set_or_kept_survives(model):
    own = model[0].forward = lambda x: x + 1
    tensorlift.offload(model, "source")
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    model[1].kept = model[1].forward
    tensorlift.restore(model)
    assert model[0].forward is own
    for twin in (copy.deepcopy(model[1]), pickle.loads(pickle.dumps(model[1]))):
        twin[1].bias.data += 1
        assert twin.kept(INPUT).equal(twin(INPUT))


@PLACES
@pytest.mark.parametrize("fails", [False, True], ids=["succeeds", "fails"])
def test_every_caller_waits_for_a_background_restore(model, start_waiting, to, fails):
    go = threading.Event()

    def hold(*_):
        assert go.wait(HANG_SECONDS)
        if fails:
            raise LookupError

    tensorlift.offload(model, to)
    tensorlift.restore(model, background=True, progress=hold)
    with claims.claimed(claims.Use.of(model)):
        callers = [start_waiting(lambda: model(INPUT)) for _ in range(2)]
        go.set()
    for caller in callers:
        assert type(caller.exception()) is LookupError if fails else caller.result().equal(OUTPUT)


@pytest.mark.parametrize("is_early", [True, False], ids=["added before", "added after"])
@pytest.mark.parametrize("kind", ["forward", "state_dict"])
def test_a_pre_hook_may_restore(model, kind, is_early):
    def add_hook():
        getattr(model, f"register_{kind}_pre_hook")(lambda module, *_: tensorlift.restore(module))

    steps = [add_hook, lambda: tensorlift.offload(model, "source")]
    for step in steps if is_early else reversed(steps):
        step()
    assert model(INPUT).equal(OUTPUT) if kind == "forward" else model.state_dict()
    assert_whole(model)


@pytest.mark.parametrize("is_in_time", [True, False])
@needs("guards")
def test_weight_norm_never_computes_from_absent_weights(write, is_in_time):
    layer = nn.utils.weight_norm(nn.Linear(4, 4))
    tensorlift.load_into(layer, write(saved(layer.state_dict())))
    want = layer(INPUT)
    layer.register_forward_pre_hook(lambda each, _: tensorlift.restore(each), prepend=is_in_time)
    tensorlift.offload(layer, "source")
    with contextlib.nullcontext() if is_in_time else pytest.raises(tensorlift.Error):
        assert layer(INPUT).equal(want)


@pytest.mark.parametrize("background", [False, True])
def test_a_progress_function_cannot_move_the_module(model, background):
    def restore():
        tensorlift.restore(
            model, background=background, progress=lambda *_: tensorlift.restore(model)
        )
        tensorlift.restore(model)

    tensorlift.offload(model, "source")
    with pytest.raises(tensorlift.ArgumentError, match="function"):
        restore()
    tensorlift.restore(model)
    assert_whole(model)


@PLACES
@pytest.mark.parametrize("during", ["offload", "restore", "block"])
def test_a_child_does_not_wait_for_its_parents_threads(model, to, during):
    def job():
        tensorlift.restore(model)
        tensorlift.offload(model, to)
        with tensorlift.on_device(model):
            assert model(INPUT).equal(OUTPUT)
        assert is_offloaded(model)

    if during != "offload":
        tensorlift.offload(model, to)
    other_thread = {
        "offload": paused_in(lambda pause: tensorlift.offload(model, to, progress=pause)),
        "restore": paused_in(lambda pause: tensorlift.restore(model, progress=pause)),
        "block": in_block(model),
    }
    with other_thread[during]:
        run_forked(job)


def test_a_child_never_sees_half_a_switch(model, monkeypatch):
    replace_all, half, forked = offloaded.replace_all, threading.Event(), threading.Event()

    def in_two_halves(pairs):
        replace_all(pairs[:1])
        half.set()
        forked.wait(0.2)  # It is set in time only if the fork does not wait.
        replace_all(pairs[1:])

    def job():
        assert has_weights(model)

    tensorlift.offload(model, "source")
    monkeypatch.setattr(offloaded, "replace_all", in_two_halves)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tensorlift.restore, model)
        assert half.wait(HANG_SECONDS)
        run_forked(job)
        forked.set()


def test_ctrl_c_at_any_call_leaves_the_module_free_and_whole(model):
    def cycle():
        tensorlift.offload(model, "source")
        tensorlift.restore(model)

    def interrupted(last):
        """Python looks for signals whenever a function starts."""

        def trace(frame, _event, _argument):
            # The signals that `in_one_step` holds back cannot arrive inside it.
            is_deaf = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            if frame.f_code.co_name in ("__enter__", "__exit__") and not is_deaf:
                calls.append(None)
                if len(calls) == last:
                    raise KeyboardInterrupt

        calls = []
        sys.settrace(trace)
        try:
            cycle()
        except KeyboardInterrupt as error:
            return error
        finally:
            sys.settrace(None)

    def job():
        kept = []  # With their tracebacks, as an interactive session keeps its last.
        while error := interrupted(len(kept) + 1):
            kept.append(error)
            tensorlift.restore(model)
            in_thread(cycle)
            assert_whole(model)
        assert len(kept) > 10

    run_forked(job)


def test_a_background_restore_with_no_thread_to_be_had(model, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    tensorlift.offload(model, "source")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    tensorlift.restore(model, background=True)
    assert model(INPUT).equal(OUTPUT)


@pytest.mark.parametrize(
    ("held", "hint"),
    [("0", "^the module is"), ("0.1", "part of a"), ("", "a part"), ("1", "shares")],
)
def test_holding_refuses_whatever_is_offloaded(model, held, hint):
    tensorlift.offload(model[0], "disk")
    with pytest.raises(tensorlift.ArgumentError, match=hint), holding(model.get_submodule(held)):
        pass


def test_an_offload_waits_for_holding(model, start_waiting):
    with holding(model[0]), holding(model[0][1]):
        tensorlift.restore(model)
        offload = start_waiting(lambda: tensorlift.offload(model, "source"))
    offload.result()


@needs("guards")
def test_a_module_with_many_parameters_is_not_searched_for_each(write, monkeypatch):
    module = nn.ParameterList(torch.ones(1) for _ in range(50))
    tensorlift.load_into(module, write(saved(module.state_dict())))
    searches, search = [], origins._own_tensors
    monkeypatch.setattr(origins, "_own_tensors", lambda each: searches.append(0) or search(each))
    tensorlift.offload(module, "source")
    assert (len(searches), has_weights(module)) == (1, False)
