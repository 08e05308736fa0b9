"""Published models generate a few tokens."""

from pathlib import Path
from typing import Any

import placing
import probe
import torch
import transformers


def generate(model: transformers.PreTrainedModel, inputs: Any, **options: Any) -> torch.Tensor:
    """Records the tokens, and the logits that each was chosen from."""
    result = model.generate(
        **{name: tensor.to(probe.device()) for name, tensor in inputs.items()},
        max_new_tokens=4,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    probe.output("tokens", result.sequences)
    probe.output("logits", torch.stack([step.cpu() for step in result.logits]))
    return result.sequences[0].cpu()


def gpt2(folder: Path) -> None:
    def rename(name: str) -> str | None:
        """The file is of the model's body, with masks that transformers no longer keeps."""
        return None if name.endswith(".attn.bias") else f"transformer.{name}"

    model = placing.load(transformers.GPT2LMHeadModel, folder, rename=rename)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    text = tokenizer.decode(generate(model, prompt, pad_token_id=0))
    assert text.endswith("four, five, six,"), text


def flan_t5(folder: Path) -> None:
    model = placing.load(transformers.T5ForConditionalGeneration, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("Translate to German: Thank you.", return_tensors="pt")
    text = tokenizer.decode(generate(model, prompt), skip_special_tokens=True)
    assert "Dank" in text, text


def whisper(folder: Path) -> None:
    model = placing.load(transformers.WhisperForConditionalGeneration, folder)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    seconds = torch.linspace(0, 1, extractor.sampling_rate)
    chirp = torch.sin(4000 * seconds**2).numpy()
    features = extractor(chirp, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    generate(model, features, language="en")
