"""What an installed package holds beside the module: the command, the back ends and the stub."""

import json
import sys
import sysconfig
from pathlib import Path

from without_torch import assert_is_sample, output_of, read, written

import tensorlift

COMMAND = Path(sysconfig.get_path("scripts")) / "tensorlift"


def report(*arguments):
    return json.loads(output_of(COMMAND, *arguments, "--json"))


def backends():
    return {each["name"]: each for each in report("devices")["backends"]}


def test_the_command_converts_a_checkpoint(tmp_path):
    report("convert", written(tmp_path / "modèle.pt"), tmp_path / "model.safetensors")
    assert_is_sample(read(tmp_path / "model.safetensors"))


def test_no_back_end_of_the_platform_was_left_out_of_the_build():
    reasons = {name: each["unavailable_reason"] or "" for name, each in backends().items()}
    built = [name for name, reason in reasons.items() if "this build has no" not in reason]
    assert built == ["cpu", "cuda", "vulkan", *([] if sys.platform == "darwin" else ["d3d12"])]


def test_the_command_and_the_package_know_the_same_adapters():
    adapters = tensorlift.adapters()
    assert backends()["d3d12"]["devices"] == [
        {**each._asdict(), "luid": None if each.luid is None else f"{each.luid:#018x}"}
        for each in adapters
    ]
    if sys.platform == "win32":
        assert len({each.luid for each in adapters} - {None}) == len(adapters)
        assert len({each.onnxruntime_device_id for each in adapters} - {None}) == len(adapters)


def test_the_module_has_its_stub():
    assert "class Checkpoint" in Path(tensorlift.__file__).with_name("_native.pyi").read_text()
