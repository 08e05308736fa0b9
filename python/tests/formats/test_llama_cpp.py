"""GPT-2, as llama.cpp quantises and splits it. scripts/check-formats installs that program."""

import shutil
import subprocess

import pytest
import safetensors.numpy
from support.gguf_files import BLOCK_TYPES, assert_same_bits, dequantised, gguf, write_gguf

import tensorlift

pytestmark = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is absent")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    from transformers.utils import cached_file

    def add_keys(writer):
        writer.add_context_length(1024)
        writer.add_embedding_length(768)
        writer.add_feed_forward_length(3072)
        writer.add_block_count(12)
        writer.add_head_count(12)
        writer.add_layer_norm_eps(1e-5)

    state = safetensors.numpy.load_file(cached_file("openai-community/gpt2", "model.safetensors"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 12)
    tensors = {
        names.get_name(name, [".weight", ".bias"]): values.T.copy() if ".c_" in name else values
        for name, values in state.items()
        if not name.endswith(".attn.bias")
    }
    path = tmp_path_factory.mktemp("gguf") / "gpt2.gguf"
    return write_gguf(path, tensors, add_keys, arch="gpt2")


def check(source, files):
    got, want = tensorlift.load(source), dequantised(*files)
    assert list(got) == list(want)
    for name, values in want.items():
        assert_same_bits(got[name], values)


@pytest.mark.parametrize("name", [*BLOCK_TYPES, "F16", "BF16"])
def test_every_type(original, name):
    path = original.with_name("quantised.gguf")
    options, mix = (["--tensor-type", "ffn=mxfp4"], "Q8_0") if name == "MXFP4" else ([], name)
    subprocess.run(["llama-quantize", *options, original, path, mix], check=True)
    with tensorlift.safe_open(path) as file:
        assert name in map(file.get_stored_type, file.keys())
    check(path, [path])


def test_split_files(original, tmp_path):
    split = ["llama-gguf-split", "--split-max-tensors", "60", original, tmp_path / "gpt2"]
    subprocess.run(split, check=True)
    files = sorted(tmp_path.iterdir())
    assert len(files) == 3
    check(tmp_path, files)
