"""transformers: pipeline, device_map, generate, save_pretrained, and a Trainer that resumes."""

from pathlib import Path

import probe
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

PROMPT = torch.arange(10, 14)[None]


def infer(folder: Path) -> None:
    with probe.loading():
        pipeline = transformers.pipeline("text-generation", str(folder))
    probe.check_placed(pipeline.model)
    probe.output("text", pipeline("w5 w6 w7", max_new_tokens=4, do_sample=False))
    for device_map in ("auto", probe.device(), "balanced"):
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
        probe.check_placed(model)
        tokens = model.generate(PROMPT.to(model.device), max_new_tokens=4, pad_token_id=0)
        probe.output("tokens", tokens)
    model.train().eval().save_pretrained("saved")
    check_saved(folder / "model.safetensors", Path("saved/model.safetensors"))


def check_saved(original: Path, saved: Path) -> None:
    """The tied head must be left out."""
    wanted, got = load_file(original), load_file(saved)
    assert got.keys() == wanted.keys(), got.keys() ^ wanted.keys()
    assert all(got[name].equal(wanted[name]) for name in wanted)


def train(folder: Path, output: str, resume: str | None) -> torch.Tensor:
    settings = transformers.TrainingArguments(
        output,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        adam_epsilon=1e-4,  # With less, a gradient that is only rounding decides a whole step.
        report_to=[],
    )
    rows = torch.randint(2, 512, (32, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    model = AutoModelForCausalLM.from_pretrained(folder)
    transformers.Trainer(model, settings, train_dataset=data).train(resume_from_checkpoint=resume)
    probe.check_placed(model)
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def run(folder: Path) -> None:
    infer(folder)
    start = AutoModelForCausalLM.from_pretrained(folder).parameters()
    whole = train(folder, "whole", None)
    change = whole - torch.nn.utils.parameters_to_vector(start)
    assert change.abs().max() > 1e-3
    probe.output("the change in training", change, tolerance=1e-2)
    if torch.__version__ >= "2.6":  # Before, transformers refuses to read the optimizer's state.
        assert train(folder, "resumed", "whole/checkpoint-2").equal(whole)
