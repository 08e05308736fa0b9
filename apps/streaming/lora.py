"""PEFT adds LoRA adapters to flan-t5-small, which then takes a training step."""

import re
from pathlib import Path

import peft
import placing
import probe
import torch
from support import fake
from transformers import AutoTokenizer, T5ForConditionalGeneration


def adapt(model: T5ForConditionalGeneration) -> peft.PeftModel:
    """Both halves of each adapter are random: with the usual zeros, half the gradients are zero."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=["q", "v"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()  # Devices draw different dropouts.


def train(model: peft.PeftModel, folder: Path) -> None:
    probe.check_placed(model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = tokenizer("Thank you.", text_target="Danke.", return_tensors="pt").to(probe.device())
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    if probe.panel():
        fake.allow_backward()
    loss = model(**batch).loss
    loss.backward()
    probe.output("loss", loss)
    gradients = [weight.grad.cpu().flatten() for weight in adapters]
    assert sum(bool(each.any()) for each in gradients) == len(adapters) > 0
    probe.output("gradients", torch.cat(gradients), tolerance=1e-3)
    torch.optim.SGD(adapters, lr=0.01).step()
    with torch.no_grad():
        later = model(**batch).loss
    probe.output("loss after the step", later)
    assert later.item() < loss.item(), (later, loss)


def adapt_then_place(folder: Path) -> None:
    def rename(name: str) -> str:
        return "base_model.model." + re.sub(r"\.([qv])\.weight", r".\1.base_layer.weight", name)

    with probe.loading():
        model = adapt(T5ForConditionalGeneration.from_pretrained(folder))
        if probe.WAY == "stream_weights":
            stream = placing.stream(model, folder, rename=rename, strict=False)
            assert not stream.unexpected_keys, stream.unexpected_keys
            assert all(".lora_" in name for name in stream.missing_keys), stream.missing_keys
        else:
            model.to(probe.device())
    train(model, folder)


def place_then_adapt(folder: Path) -> None:
    train(adapt(placing.load(T5ForConditionalGeneration, folder)), folder)
