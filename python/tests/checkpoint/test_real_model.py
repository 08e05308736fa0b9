"""The published weights of GPT-2 load bit for bit, and the model writes the same text."""

import pytest
import safetensors.torch
import torch
from support.common import torch_load
from support.compare import assert_same

import tensorlift

transformers = pytest.importorskip("transformers", reason="transformers is not installed")

MODEL = "openai-community/gpt2"


@pytest.fixture(scope="module")
def reference():
    return transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()


def continuation(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer("The quickest way to load a model is", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0])


def model_of(state, config):
    """A model with no weights but those of `state`, which may name them as either class does."""
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config).eval()
    state = {name.removeprefix("transformer."): values for name, values in state.items()}
    model.transformer.load_state_dict(state, strict=False, assign=True)
    model.lm_head.weight = model.transformer.wte.weight
    assert tensorlift.misplaced(model, "cpu") == []
    return model


def test_the_published_safetensors(reference):
    path = transformers.utils.cached_file(MODEL, "model.safetensors")
    got = tensorlift.load(path, map_location="cpu")
    assert_same(got, safetensors.torch.load_file(path), exact=False)
    assert continuation(model_of(got, reference.config)) == continuation(reference)


def test_a_tensor_straight_from_the_hub(reference):
    with tensorlift.safe_open(f"hf://{MODEL}") as file:
        got = file.get_tensor("wpe.weight")
    assert torch.equal(got, reference.transformer.wpe.weight)


def test_the_weights_saved_again_by_torch(reference, tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save(reference.state_dict(), path)
    got = tensorlift.load(path, map_location="cpu")
    assert_same(got, torch_load(path))
    path.unlink()
    assert got["lm_head.weight"].data_ptr() == got["transformer.wte.weight"].data_ptr()
    assert continuation(model_of(got, reference.config)) == continuation(reference)
