"""What dtype= leaves alone, and its warning for values that overflow."""

import re
import warnings

import pytest
import safetensors.torch
import torch
from support.assemble import WRITERS, saved
from support.common import KIB, run_cli
from support.compare import assert_same

import tensorlift
from tensorlift._base.progress import ProgressMeter
from tensorlift._base.settings import make_settings
from tensorlift._checkpoint.fill import fill_tensors
from tensorlift._io.sources import OpenedCheckpoint

HALF, FLOAT8 = torch.float16, torch.float8_e4m3fn


def by_command(path):
    out = path.with_name("out.safetensors")
    _, complaint = run_cli("convert", path, out, "--dtype", "float16")
    if complaint:
        warnings.warn(complaint, stacklevel=1)
    return safetensors.torch.load_file(out)


def by_name(framework, read):
    def read_all(path):
        file = tensorlift.safe_open(path, framework, dtype="float16")
        return {name: torch.from_dlpack(read(file, name)) for name in file.offset_keys()}

    return read_all


def into_module(path):
    module = torch.nn.Module()
    for name, like in tensorlift.load(path, "meta").items():
        *parents, last = name.split(".")
        owner = module
        for part in parents:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        owner._buffers[last] = like
    tensorlift.load_into(module, path, dtype=HALF)
    return module.state_dict()


READERS = {
    "load_into": into_module,
    "load": lambda path: tensorlift.load(path, dtype=HALF),
    "unsafe": lambda path: tensorlift.load(path, dtype=HALF, weights_only=False),
    "convert": by_command,
    "get_tensors": lambda path: tensorlift.safe_open(path, dtype=HALF).get_tensors(),
    "get_tensor": by_name("pt", lambda file, name: file.get_tensor(name)),
    "get_slice": by_name("pt", lambda file, name: file.get_slice(name)[None, ...][0]),
    "numpy": by_name("np", lambda file, name: file.get_tensor(name)),
    "numpy slice": by_name("np", lambda file, name: file.get_slice(name)[...]),
    "dlpack": by_name("dlpack", lambda file, name: file.get_tensor(name)),
}
EVERY_READER = pytest.mark.parametrize("read", READERS.values(), ids=READERS)

KEPT = {
    "state.0.step": torch.tensor(70001.0),
    "q.weight_scale_inv": torch.tensor([2e-8, 1e9]),
    "q.scale_input": torch.tensor([2e-8]),
    "q.weight.scale": torch.tensor([2e-8]),
    "attention.k_scale": torch.tensor([2e-8]),
    "packed.weight": torch.ones(2, 2, dtype=torch.uint8),
    "packed.scales": torch.tensor([2e-8]),
}
CAST = {
    "q.weight": torch.ones(2, 2).to(FLOAT8),
    "q.bias": torch.ones(2),
    "q.upscaler": torch.ones(2),
    "norm.scale": torch.ones(2),
    "small_norm.scale": torch.ones(2).to(FLOAT8),
    "logit_scale": torch.ones(1),
    "solver.step": torch.ones(2),
    "time_step": torch.ones(1),
}


def overflowed(job):
    """The names in the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job()
    messages = [str(each.message) for each in caught if "infinite" in str(each.message)]
    return sorted(re.findall(r'"(.*?)"', " ".join(messages)))


@EVERY_READER
@pytest.mark.filterwarnings("error")
def test_counts_and_scales_are_left_alone(write, read):
    got = read(write(saved(KEPT | CAST)))
    for name, want in (KEPT | {name: value.half() for name, value in CAST.items()}).items():
        assert (name, got[name].dtype, got[name].tolist()) == (name, want.dtype, want.tolist())


def test_the_listing_says_which(write):
    listed = OpenedCheckpoint(write(saved(KEPT | CAST)), True).checkpoint.tensors()
    assert [tensor.name for tensor in listed if tensor.keeps_dtype] == list(KEPT)


def test_an_optimizer_keeps_count(write):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["step"].fill_(1001)
    got = tensorlift.load(write(saved(optimizer.state_dict())), dtype="bfloat16")["state"][0]
    assert (got["step"].item(), got["exp_avg"].dtype) == (1001, torch.bfloat16)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_packed_weights_and_their_block_scales(write):
    codes = torch.ones(2, 2, dtype=torch.uint8)
    state = {
        "a.weight": codes.clone().view(torch.float4_e2m1fn_x2),
        "a.weight_scale": codes.clone().view(FLOAT8),
        "exponents": codes.clone().view(torch.float8_e8m0fnu),
    }
    path = write(saved(state))
    assert_same(tensorlift.load(path, dtype=HALF), state)
    widened = tensorlift.safe_open(path, "np", dtype="float16").get_tensor("exponents")
    assert widened.tolist() == state["exponents"].float().tolist()


@pytest.mark.kinds("directml")
def test_a_scale_that_the_device_cannot_hold_becomes_float32(write, device):
    scale = torch.tensor([2.0**-40], dtype=torch.bfloat16)
    state = {"w": torch.ones(2).to(FLOAT8), "w_scale": scale}
    got = tensorlift.load(write(saved(state)), device, dtype=HALF)
    assert got["w"].dtype == HALF
    assert_same(got["w_scale"].cpu(), scale.float())

    module = torch.nn.ParameterDict({name: value.to("meta") for name, value in state.items()})
    tensorlift.load_into(module, write(saved(state)), device=device, dtype=HALF)
    assert_same(module["w_scale"].detach().cpu(), scale.float())


def test_integers_that_fill_a_floating_parameter_are_cast(write):
    module = torch.nn.Linear(1, 1, bias=False)
    tensorlift.load_into(module, write(saved({"weight": torch.tensor([[3]])})), dtype=HALF)
    assert_same(module.weight.detach(), torch.tensor([[3]], dtype=HALF))


@pytest.mark.kinds("storage", "opaque")
def test_a_count_that_shares_a_storage_with_weights(write, device):
    base = torch.tensor([70001.0, 1, 2])
    path, got = write(saved({"step": base[0], "w": base[1:]})), {}
    assert overflowed(lambda: got.update(tensorlift.load(path, device, dtype=HALF))) == []
    assert (got["step"].cpu().item(), got["w"].dtype) == (70001, HALF)


@EVERY_READER
def test_an_overflow_names_its_tensor(write, read):
    base = torch.tensor([1.0, -7e4, 2.0, 3.0])
    state = {
        "large": torch.tensor([1.0, 7e4]),
        "mask": torch.tensor([-torch.inf, torch.nan]),
        "before": base[:1],
        "inside": base[1:3],
        "after": base[3:],
    }
    assert overflowed(lambda: read(write(saved(state)))) == ["inside", "large"]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *((torch.float64, target) for target in (torch.float32, torch.bfloat16, HALF)),
        *((torch.float32, target) for target in (torch.bfloat16, HALF)),
        (torch.bfloat16, HALF),
    ],
    ids=str,
)
def test_the_warning_begins_where_infinity_does(write, source, target):
    limits = torch.finfo(target)
    top = 2.0 ** torch.tensor(limits.max, dtype=torch.float64).log2().ceil().item()
    least = torch.tensor((limits.max + top) / 2, dtype=source)
    state = {
        "below": least.nextafter(least * 0).repeat(99),
        "infinite": least.repeat(99) * torch.inf,
    }
    for at in (0, 4100, -1):
        state[f"at {at}"] = torch.zeros(8195, dtype=source)
        state[f"at {at}"][at] = -least
    found = overflowed(lambda: tensorlift.load(write(saved(state)), dtype=target))
    assert found == ["at -1", "at 0", "at 4100"]


@pytest.mark.parametrize("form", WRITERS)
def test_an_overflow_in_a_late_piece(write, form):
    state = {"fine": torch.ones(300_000), "late": torch.ones(300_000)}
    state["late"][-5] = 1e6
    path = write(WRITERS[form](state))
    assert overflowed(lambda: tensorlift.load(path, dtype=HALF, host_budget=256 * KIB)) == ["late"]
    assert '"late"' in run_cli("load", path, "--dtype", "float16")[1]


def test_filling_casts_every_tensor_and_warns(write):
    large = torch.tensor([[1.0, 7e4], [2.0, 3.0]])
    state = {"step": torch.tensor(3.0), "fine": torch.ones(2, 2), "large": large}
    state |= {"strided": large.clone().t(), "integer": large.long(), "small": large.clone()}
    filled = {name: torch.zeros(value.shape, dtype=HALF) for name, value in state.items()}
    filled["small"] = filled["small"].to(torch.float8_e5m2)
    checkpoint = OpenedCheckpoint(write(saved(state)), True).checkpoint
    arguments = checkpoint, list(filled.items()), make_settings(None, True), ProgressMeter()
    assert overflowed(lambda: fill_tensors(*arguments)) == ["integer", "large", "small", "strided"]
    for name, tensor in filled.items():
        assert tensor.float().tolist() == state[name].to(tensor.dtype).float().tolist()
    assert overflowed(lambda: fill_tensors(*arguments, warns=False)) == []
