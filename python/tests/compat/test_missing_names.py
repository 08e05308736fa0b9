"""A private name that torch drops costs the features that need it, with an error that names it."""

import io
import subprocess
import sys
import warnings

import pytest
import torch
from support.assemble import as_safetensors, saved
from support.common import HANG_SECONDS, noise
from torch import nn
from torch.jit._script import script

import tensorlift
from tensorlift._compat import private
from tensorlift._compat.lookup import Name

NAMES = {key: value for key, value in vars(private).items() if isinstance(value, Name)}
STATE = {"weight": noise(300, 300).nan_to_num(), "bias": torch.ones(300)}
ZIP, SAFETENSORS = saved(STATE), as_safetensors(STATE)


class Marked(torch.Tensor):
    pass


def _script_archive():
    buffer = io.BytesIO()
    torch.jit._serialization.save(script(nn.Linear(1, 1)), buffer)
    return buffer.getvalue()


SCRIPT = _script_archive()


def load():
    for data in (ZIP, SAFETENSORS):
        assert tensorlift.load(io.BytesIO(data))["weight"].equal(STATE["weight"])
        with tensorlift.safe_open(io.BytesIO(data)) as file:
            assert file.get_slice("weight")[1].equal(STATE["weight"][1])


def load_subclass():
    marked, size = tensorlift.load(
        io.BytesIO(saved([torch.ones(1).as_subclass(Marked), torch.Size()]))
    )
    assert (type(marked), type(size)) == (Marked, torch.Size)


def save():
    buffer = io.BytesIO()
    tensorlift.save(STATE, buffer)
    assert torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)["bias"].equal(STATE["bias"])


def load_into():
    module = nn.Linear(300, 300, device="meta")
    tensorlift.load_into(module, io.BytesIO(ZIP))
    assert module.weight.equal(STATE["weight"])


def offload():
    module = nn.Linear(2, 2)
    want = module.weight.clone()
    try:
        tensorlift.offload(module, "disk")
        tensorlift.restore(module)
    finally:
        assert module.weight.equal(want)


def jit_load():
    assert tensorlift.jit.load(io.BytesIO(SCRIPT)).weight.shape == (1, 1)


def patch():
    """A part of it that cannot be had is a warning, and the rest works."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with tensorlift.patch("cpu"):
            assert torch.load(io.BytesIO(ZIP), "cuda")["bias"].cuda().equal(STATE["bias"])
            assert nn.Identity()(torch.ones(1, device="cuda")).is_cpu
    if caught:
        raise tensorlift.UnsupportedError(str(caught[0].message))


FEATURES = (load, load_subclass, save, load_into, offload, jit_load, patch)

# Any other name costs none of these features.
COSTS = {
    "storage_id": {save, offload},
    "untyped_storage": {save},
    "allowed_globals": {load_subclass},
    "user_allowed_globals": {load_subclass},
    "rebuild_from_type_v2": {load_subclass},
    "view_base": {load_into, offload, patch},
    **{
        name: {load_into, offload}
        for name in ("parameters", "buffers", "submodules", "can_assign_data", "tensor_use_count")
    },
    **{
        name: {load_into}
        for name in (
            *("swap_tensor_impl", "backward_hooks", "post_accumulate_hooks"),
            *("incompatible_keys", "unsaved_buffers"),
            *("load_from_state_dict", "load_pre_hooks", "load_post_hooks"),
        )
    },
    **{
        name: {jit_load}
        for name in (
            *("storage_context", "compilation_unit", "archive_reader"),
            *("import_from_package", "wrap_cpp_module"),
        )
    },
    **{
        name: {patch}
        for name in (
            *("dispatch_mode_count", "device_constructors", "find_builtin", "builtin_table"),
            *("script_load", "parse_to", "is_functorch_wrapper", "is_functional_wrapper"),
            *("storage_from_weak", "call_impl", "tree_leaves", "tree_map_only", "has_storage"),
            *("is_in_bad_fork", "cuda_index", "cuda_memory_index", "parallel_device_type"),
            *("open_archive_writer", "save_to_state_dict"),
        )
    },
}


@pytest.mark.parametrize("key", NAMES)
def test_a_missing_name_costs_only_its_features(key, monkeypatch, allow):
    allow(Marked)
    monkeypatch.setattr(NAMES[key], "attribute", "_gone")
    lost = {}
    for feature in FEATURES:
        try:
            feature()
        except tensorlift.UnsupportedError as error:
            lost[feature] = str(error)
    assert set(lost) == COSTS.get(key, set())
    assert all(f"has no {NAMES[key].path}, so" in message for message in lost.values())


def test_a_patch_that_cannot_be_applied_leaves_torch_as_it_was(monkeypatch):
    before = torch.empty, torch.device, nn.Module.to, torch.load.__code__
    monkeypatch.setattr(private.device_constructors, "attribute", "_gone")
    with pytest.raises(tensorlift.UnsupportedError):
        tensorlift.patch()
    after = torch.empty, torch.device, nn.Module.to, torch.load.__code__
    assert all(old is new for old, new in zip(before, after, strict=True))


WITHOUT_TORCHSCRIPT = """
import sys, torch
del torch.jit._recursive
sys.modules["torch.jit._recursive"] = None
import tensorlift
print(tensorlift.load(sys.argv[1])["bias"].sum().item(), "tensorlift._script" in sys.modules)
try:
    tensorlift.jit.load(sys.argv[2])
except tensorlift.UnsupportedError as error:
    print(error)
"""


def test_a_module_that_is_really_gone(write):
    command = [sys.executable, "-c", WITHOUT_TORCHSCRIPT, write(ZIP), write(SCRIPT, "script.pt")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.stdout.startswith("300.0 False\n"), result.stderr
    assert "so tensorlift cannot load TorchScript" in result.stdout
