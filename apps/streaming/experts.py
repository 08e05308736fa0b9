"""A seeded Mixtral, each of whose layers holds all its experts in two tensors."""

from pathlib import Path
from typing import Any

import placing
import probe
import torch
from published import generate
from transformers import MixtralForCausalLM


def run(folder: Path, **settings: Any) -> tuple[MixtralForCausalLM, Any]:
    """Returns the model, and its stream if it has one of its own."""
    stream = None
    with probe.loading():
        if probe.WAY == "stream_weights":
            model = placing.build(MixtralForCausalLM, folder, **settings)
            stream = placing.stream(model, folder / "fused")
        else:
            model = MixtralForCausalLM.from_pretrained(folder, **settings).to(probe.device())
    probe.check_placed(model)
    prompt = torch.arange(10, 13)[None]
    generate(model, {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)})
    return model, stream


def check_reads(model: MixtralForCausalLM, stream: Any) -> None:
    """One token may read the experts that it is routed to, and the weights that are no expert's."""
    config, before = model.config, stream.stats()
    sizes = {name: weight.nbytes for name, weight in model.named_parameters()}
    experts_bytes = sum(size for name, size in sizes.items() if ".experts." in name)
    used_bytes = experts_bytes * config.num_experts_per_tok // config.num_local_experts
    allowed_bytes = used_bytes + sum(sizes.values()) - experts_bytes
    assert 4 * allowed_bytes < before.streamed_bytes, "too little is streamed to tell"
    with torch.no_grad():
        model(torch.tensor([[20]]).to(model.device))
    read_bytes = stream.stats().read_bytes - before.read_bytes
    assert 0 < read_bytes <= allowed_bytes, f"read {read_bytes:,} bytes, not {allowed_bytes:,}"


def by_default(folder: Path) -> None:
    """transformers gives all the experts to one operator."""
    run(folder)


def one_by_one(folder: Path) -> None:
    model, stream = run(folder, experts_implementation="eager")
    if stream:
        check_reads(model, stream)
