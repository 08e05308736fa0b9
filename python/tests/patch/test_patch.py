"""patch(): torch's and safetensors' functions go through tensorlift, and come back unchanged."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support.assemble import WRITERS, flipped, retagged, saved
from support.common import MIB, large_state, noise, open_descriptors, run_forked, sample_state
from support.compare import assert_same
from support.large import HostGauge
from support.surface import surface
from torch import load as early_load
from torch.jit._script import script
from torch.jit._serialization import load as early_jit_load

import tensorlift


@pytest.fixture
def patched():
    with tensorlift.patch() as patch:
        yield patch


def test_importing_patches_nothing():
    code = (
        "import torch; before = torch.load.__code__, torch.device, torch.nn.Module.to\n"
        "from tensorlift import *\n"
        "assert before == (torch.load.__code__, torch.device, torch.nn.Module.to)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_undo_restores_everything_in_any_order():
    before = surface()
    first, second = tensorlift.patch("meta"), tensorlift.patch("cpu")
    assert surface() != before
    assert torch.device("cuda") == second.device
    first.undo()
    assert torch.empty(1, device="cuda").is_cpu
    second.undo()
    second.undo()
    assert surface() == before
    assert torch.device("cuda").type == "cuda"


def test_a_refused_patch_changes_nothing():
    before = surface()
    with pytest.raises(tensorlift.DeviceUnavailableError):
        tensorlift.patch("cuda:99")
    with pytest.raises(tensorlift.ArgumentError):
        tensorlift.patch(host_budget="some")
    assert surface() == before


def test_names_imported_earlier_go_through_tensorlift(write, patched):
    """Only tensorlift reads each format through the other's function."""
    state = sample_state()
    as_torch = write(saved(state), "a.pt")
    as_safetensors = write(WRITERS["safetensors"](state), "b.bin")
    assert_same(early_load(as_safetensors), state)
    assert_same(load_file(as_torch), state)
    assert_same(safetensors.torch.load(saved(state)), state)
    with safe_open(as_torch, framework="pt") as file:
        assert_same(file.get_slice("head")[...], state["head"])
    with pytest.raises(tensorlift.UnsupportedError, match="not a TorchScript"):
        early_jit_load(as_torch)


def test_a_name_imported_under_the_patch_returns_to_its_owner(write):
    with tensorlift.patch():
        from torch import load, zeros
    with pytest.raises(Exception) as caught:  # noqa: PT011 (torch's versions differ)
        load(write(b"no checkpoint"))
    assert not isinstance(caught.value, tensorlift.Error)
    assert zeros(2).tolist() == [0, 0]


def test_applications_can_still_ask_what_torch_load_takes():
    signature = inspect.signature(torch.load)
    with tensorlift.patch():
        assert inspect.signature(torch.load) == signature
        assert "weights_only" in torch.load.__code__.co_varnames


def test_weights_only_keeps_the_default_of_this_torch(write, patched, monkeypatch):
    path = write(saved(torch.nn.ReLU()))
    assert type(torch.load(path, weights_only=False)) is torch.nn.ReLU
    if torch.__version__ < "2.6":
        assert type(torch.load(path)) is torch.nn.ReLU
        monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(tensorlift.RefusedError):
        torch.load(path)


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated", "safetensors"])
@pytest.mark.parametrize("place", ["cpu", None, lambda storage, _: storage], ids=str)
def test_a_cpu_load_costs_no_anonymous_ram(write, patched, form, place):
    state = {f"w{i}": torch.full((MIB,), i + 0.5) for i in range(17)}
    with_torch = WRITERS[form]
    path = write(with_torch(state))
    with HostGauge() as gauge:
        with path.open("rb") as file:
            got = torch.load(file, map_location=place)
        total = sum(float(tensor[::256].sum()) for tensor in got.values())
    assert total == 4096 * 144.5
    assert gauge.rise_bytes < 24 * MIB


def test_safe_open_maps_its_file_once(write, patched):
    state = {f"w{i}": noise(2048, seed=i) for i in range(300)}
    path = write(WRITERS["safetensors"](state))
    before = len(open_descriptors())
    with safe_open(path, "pt") as file:
        got = {name: file.get_tensor(name) for name in state}
    assert len(open_descriptors()) <= before + 2
    assert_same(got, state)


def test_many_loaded_files_do_not_use_up_descriptors(write, patched):
    paths = [write(saved(noise(2048, seed=i)), f"{i}.pt") for i in range(400)]
    before = open_descriptors()
    got = [torch.load(path) for path in paths]
    assert len(open_descriptors()) < len(before) + 300
    assert_same(got, [noise(2048, seed=i) for i in range(400)])
    del got
    assert open_descriptors() == before


def test_checksums_are_verified_unless_a_mapping_is_asked_for(write, patched):
    state = large_state()
    path = write(flipped(saved(state), state["b"]))
    with pytest.raises(tensorlift.CorruptError, match=r"(?i)checksum|crc"):
        torch.load(path)
    assert list(torch.load(path, mmap=True)) == list(state)


@pytest.mark.parametrize("through", ["path", "object"])
def test_an_application_changes_a_checkpoint_and_saves_over_it(write, through):
    def job():
        path, want = write(saved(large_state())), large_state()
        with tensorlift.patch():
            state, other = torch.load(path), torch.load(path)
            state["b"][5] = want["b"][5] = 1
            if through == "path":
                torch.save(state, path)
            else:
                with path.open("wb") as file:
                    torch.save(state, file)
        assert_same(state, want)
        assert_same(other, large_state())
        assert_same(torch.load(path, weights_only=True), want)

    run_forked(job)


def test_a_file_that_a_writer_holds_is_not_mapped(write):
    def job():
        with write(saved(large_state())).open("r+b") as file, tensorlift.patch():
            state = torch.load(file)
            file.truncate(0)
        assert_same(state, large_state())

    run_forked(job)


def test_torch_save_keeps_its_formats(tmp_path, patched):
    torch.save(sample_state(), tmp_path / "misnamed.safetensors")
    assert (tmp_path / "misnamed.safetensors").read_bytes().startswith(b"PK")
    torch.save(sample_state(), legacy := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert legacy.getvalue().startswith(b"\x80\x02")
    assert_same(pickle.loads(pickle.dumps(sample_state())), sample_state())


def test_saved_gpu_tags_go_to_the_chosen_device(write):
    path = write(retagged(saved(sample_state()), "cuda:3"))
    with tensorlift.patch("cpu"):
        assert_same(torch.load(path), sample_state())
        assert not torch.cuda.is_available()


def test_every_spelling_of_cuda_in_every_thread():
    made = []

    def make():
        x = torch.ones(2)
        made.extend([x.cuda(), x.cuda(1), x.to("cuda:1"), x.to(0), x.to(device=early_device)])
        made.extend([torch.zeros_like(x, device="cuda"), x.new_ones(1, device=0)])
        made.append(torch.arange(3, device=torch.device("cuda", 2)))
        made.append(torch.nn.Linear(2, 2, device="cuda").weight)
        made.append(torch.nn.Linear(2, 2).cuda().weight)
        with torch.device("cuda"):
            made.append(torch.rand(1))

    early_device = torch.device("cuda")
    with tensorlift.patch("meta"):
        thread = threading.Thread(target=make)
        thread.start()
        thread.join()
    assert [tensor.device.type for tensor in made] == ["meta"] * 11


def test_torch_device_still_passes_for_its_class(patched):
    device = torch.device("cpu", 0)
    assert isinstance(device, torch.device | str)
    assert not isinstance("cpu", torch.device)
    assert torch.device(type="cpu", index=0) == copy.deepcopy(device) == device
    data = saved([device])
    assert torch.load(io.BytesIO(data), weights_only=True) == [device]
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    patched.undo()
    assert torch.load(io.BytesIO(data), weights_only=True) == [device]


class Maker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)

    def forward(self, x):
        ones = torch.ones(2, device=torch.device("cpu")) + torch.zeros_like(x).half().float()
        return self.linear(x.to("cpu")) + ones


def check_transform(name):
    transform = {
        "script": script,
        "fx": torch.fx.symbolic_trace,
        "compile": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    }[name]
    model, x = Maker(), torch.rand(2)
    want = model(x)
    with tensorlift.patch("cpu"):
        assert torch.equal(transform(model)(x), want)


@pytest.mark.parametrize("name", ["script", "fx"])
def test_torchs_compilers_work_under_the_patch(name):
    run_forked(lambda: check_transform(name))


def test_torch_compile_works_under_the_patch():
    # It reads the state of any GPU, which a forked child cannot do once its parent has used one.
    program = "from patch import test_patch; test_patch.check_transform('compile')"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


def test_lazy_modules_and_tensor_subclasses_recognise_the_replacements(patched):
    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return table[function]

    table = {torch.zeros_like: "zeros_like", torch.Tensor.to: "to"}
    tensor = torch.ones(1).as_subclass(Counting)
    assert (torch.zeros_like(tensor), tensor.to("cpu")) == ("zeros_like", "to")
    assert torch.nn.LazyLinear(3).double()(torch.ones(2).double()).shape == (3,)
