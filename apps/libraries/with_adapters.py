"""PEFT and sentence-transformers save from the device, and load what they saved."""

from pathlib import Path

import peft
import probe
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM


@torch.no_grad()
def adapt(folder: Path) -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    model.to(probe.device()).eval().save_pretrained("adapter")
    base = AutoModelForCausalLM.from_pretrained(folder).to(probe.device())
    tokens = torch.arange(10, 14)[None].to(probe.device())
    without = base(tokens).logits.cpu()
    again = peft.PeftModel.from_pretrained(base, "adapter")
    probe.check_placed(again)
    logits = again(tokens).logits.cpu()
    assert logits.equal(model(tokens).logits.cpu())
    assert not logits.equal(without)
    probe.output("logits", logits)


def run(folder: Path) -> None:
    adapt(folder)
    with probe.loading():
        model = SentenceTransformer(str(folder.with_name("sentences")))
    probe.check_placed(model)
    model.save("sentences", create_model_card=False)
    vector = SentenceTransformer("sentences").encode("A lift goes up.")
    assert (vector == model.encode("A lift goes up.")).all()
    probe.output("embedding", vector)
