"""Which of a folder's files is its model, and files that are only a part of one."""

import io
import json
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.assemble import as_safetensors, saved
from support.common import cli_json, diagnosis, run_cli

import tensorlift

TRANSFORMERS_ORDER = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
DIFFUSERS_ORDER = [
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
]


def with_variant(name, variant):
    stem, extension = name.rsplit(".", 1)
    return f"{stem}.{variant}.{extension}" if variant else name


@pytest.fixture
def fill(write, tmp_path):
    """Writes a checkpoint under each name. Its one tensor has that name too."""

    def write_all(*names):
        for number, name in enumerate(names, 1):
            data = as_safetensors({name: torch.ones(1)})
            if name.endswith(".json"):
                shard = write(data, f"model/part{number}-00001-of-00001.safetensors")
                data = json.dumps({"weight_map": {name: shard.name}}).encode()
            write(data, f"model/{name}")
        return tmp_path / "model"

    return write_all


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("order", [TRANSFORMERS_ORDER, DIFFUSERS_ORDER])
def test_the_order_is_that_of_the_library_whose_names_they_are(fill, order, variant):
    folder = fill(*order, *(with_variant(name, "fp16") for name in order), "training_args.bin")
    for name in (with_variant(name, variant) for name in order):
        assert list(tensorlift.load(folder, variant=variant)) == [name]
        (folder / name).unlink()


@pytest.mark.parametrize(
    ("variant", "chosen", "others"),
    [
        (None, "model.safetensors.index.fp16.json", []),
        (None, "model.fp16.safetensors", []),
        (None, "unet.safetensors", ["unet.fp16.safetensors", "unet.bin.txt"]),
        (None, "unet.safetensors", ["unet.safetensors.index.json"]),
        (None, "unet.safetensors.index.json", ["unet.safetensors.index.ema.json", "optimizer.pt"]),
        (None, "unet.safetensors", ["unet.fp16-00001-of-00002.safetensors"]),
        ("fp16", "unet.fp16.safetensors", ["unet.safetensors", "unet.ema.safetensors"]),
        ("fp16", "unet.safetensors.index.fp16.json", ["unet.safetensors"]),
        ("fp16", "diffusion_pytorch_model.fp16.safetensors.index.json", ["model.safetensors"]),
    ],
)
def test_other_names(fill, variant, chosen, others):
    assert list(tensorlift.load(fill(chosen, *others), variant=variant)) == [chosen]


@pytest.mark.parametrize(
    ("variant", "names"),
    [
        (None, ["model.fp16.safetensors", "model.safetensors.index.bf16.json"]),
        (None, ["first.pt", "second.pt"]),
        ("fp16", ["model.safetensors", "model.bf16.safetensors"]),
    ],
)
def test_nothing_is_guessed(fill, variant, names):
    message = diagnosis(fill(*names), tensorlift.ArgumentError, variant=variant)
    assert all(name.removeprefix("model") in message for name in names)


def test_what_lies_beside_shards_without_an_index_is_not_the_model(fill):
    folder = fill("model-00001-of-00002.safetensors", "training_args.bin")
    assert "index is missing" in diagnosis(folder)


def test_the_configuration_can_name_the_file(fill):
    folder = fill("model.safetensors", "other.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps({"transformers_weights": "other.safetensors"}))
    assert list(tensorlift.load(folder)) == ["other.safetensors"]
    config.write_text(json.dumps({"transformers_weights": "../other.safetensors"}))
    assert "outside" in diagnosis(folder, tensorlift.RefusedError)
    config.write_text(json.dumps({"limit": float("inf")}))
    assert list(tensorlift.load(folder)) == ["model.safetensors"]


def test_every_reader_takes_a_variant(fill, tmp_path):
    name = "model.fp16.safetensors"
    folder = fill("model.safetensors", name)
    assert tensorlift.safe_open(folder, variant="fp16").keys() == [name]
    module = torch.nn.ParameterDict({"w": torch.zeros(1)})
    tensorlift.load_into(module, folder, variant="fp16", rename={name: "w"})
    assert module["w"].item() == 1
    assert cli_json("inspect", folder, "--variant", "fp16")["tensors"][0]["name"] == name
    run_cli("convert", folder, tmp_path / "out.safetensors", "--variant", "fp16")
    assert list(tensorlift.load(tmp_path / "out.safetensors")) == [name]
    for command in ("load", "verify"):
        assert "bf16" in run_cli(command, folder, "--variant", "bf16", status=1)[1]


def test_a_variant_of_a_file_is_an_error(write):
    data = saved(torch.ones(1))
    for source in (write(data), io.BytesIO(data)):
        with pytest.raises(tensorlift.ArgumentError, match="folder"):
            tensorlift.load(source, variant="fp16")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("sizes", [[3], [3, 3, 3], [3, 500]], ids=["one", "alike", "unlike"])
def test_a_piece_of_a_distributed_checkpoint_is_named(tmp_path, sizes):
    folder = tmp_path / "saved"
    dcp.save({f"w{at}": torch.ones(size) for at, size in enumerate(sizes)}, checkpoint_id=folder)
    torch.save({"iteration": 5}, folder / "common.pt")
    piece = folder / "__0_0.distcp"
    assert len(tensorlift.load(folder)) == len(sizes)
    assert "distributed" in diagnosis(piece, tensorlift.UnsupportedError)
    (folder / ".metadata").unlink()
    assert "without its .metadata" in diagnosis(folder)
    if len(sizes) > 1:
        with pytest.raises(tensorlift.UnsupportedError, match="distributed"):
            tensorlift.load(io.BytesIO(piece.read_bytes()))


def test_a_deepspeed_checkpoint_without_its_weights(fill):
    folder = fill("zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert "optim_states.pt are missing" in diagnosis(folder)


@pytest.mark.parametrize("mark", ["m/archive_format", "serialized_exported_program.json"])
def test_an_exported_program_without_weights(tmp_path, mark):
    with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        archive.writestr("m/data/sample_inputs/model.pt", saved(torch.ones(1)))
        archive.writestr(mark, "pt2")
    for path in (tmp_path / "m.pt2", tmp_path):
        message = diagnosis(path, tensorlift.UnsupportedError)
        assert "lists no weights" in message
        assert "sample_inputs" not in message


def test_the_parts_of_torch_s_hugging_face_writer_are_named(fill):
    folder = fill("shard-00001-model-00001-of-00001.safetensors")
    assert "consolidate" in diagnosis(folder, tensorlift.UnsupportedError)
