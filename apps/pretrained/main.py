"""Compares `tensorlift.from_pretrained` with the library's own, resident and streamed."""

import sys
from pathlib import Path
from typing import Any

import probe
import torch
import transformers

FOLDER, CASE = Path(sys.argv[1], "model"), sys.argv[2]
TOKENS = torch.arange(100, 104)[None]


def own(cls: Any, **options: Any) -> Any:
    torch.manual_seed(0)  # For a new head.
    if CASE == "diffusion" and "dtype" in options:  # Older releases know only this name.
        options["torch_dtype"] = options.pop("dtype")
    return cls.from_pretrained(FOLDER, **options)


def ours(cls: Any, **options: Any) -> Any:
    import tensorlift  # Plain runs load without it.

    torch.manual_seed(0)
    return tensorlift.from_pretrained(cls, FOLDER, device=probe.DEVICE, **options)


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    return torch.nn.ModuleList([model.text_encoder, model.unet, model.vae])


def description(model: Any) -> Any:
    """Names are listed once for each tensor, so they show the ties."""
    module = as_module(model)
    return (
        [(name, t.dtype, t.shape, t.requires_grad) for name, t in module.named_parameters()],
        [(name, t.dtype, t.shape) for name, t in module.named_buffers()],
        [(name, type(each), each.training) for name, each in module.named_modules()],
        getattr(model, "generation_config", None),
        str(model.config),
    )


def check_equal(got: Any, wanted: Any) -> None:
    assert description(got) == description(wanted)
    pairs = ([*m.parameters(), *m.buffers()] for m in map(as_module, (got, wanted)))
    for tensor, expected in zip(*pairs, strict=True):
        assert tensor.detach().cpu().equal(expected)


@torch.no_grad()
def compute(model: Any) -> torch.Tensor:
    if CASE == "diffusion":
        generator = torch.Generator().manual_seed(0)
        return model("a lift", num_inference_steps=2, generator=generator, output_type="pt").images
    inputs = {"input_ids": TOKENS}
    if CASE == "whisper":
        inputs = {"input_features": torch.linspace(0, 1, 80 * 3000).view(1, 80, 3000)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    return model(**{name: value.to(model.device) for name, value in inputs.items()}).logits


def find_class() -> Any:
    if CASE == "diffusion":
        from diffusers import StableDiffusionPipeline

        return StableDiffusionPipeline
    name = {
        "bert": "AutoModelForSequenceClassification",
        "t5": "AutoModelForSeq2SeqLM",
        "whisper": "WhisperForConditionalGeneration",
    }.get(CASE, "AutoModelForCausalLM")
    return getattr(transformers, name)


def check_other_ways(cls: Any, resident: torch.Tensor, size_bytes: int) -> None:
    # T5 keeps some layers in float32 then.
    halves = [{"dtype": torch.float16}, *[{"variant": "fp16"}] * (CASE == "diffusion")]
    for options in halves:
        check_equal(ours(cls, **options), own(cls, **options))
    streamed = ours(cls, device_budget=size_bytes * 3 // 5)
    kept = [t for t in as_module(streamed).parameters() if type(t) is torch.nn.Parameter]
    assert sum(tensor.nbytes for tensor in kept) <= size_bytes * 3 // 5
    assert compute(streamed).cpu().equal(resident)


cls = find_class()
with torch.device("meta"):  # So that the imports of the model's code are not measured.
    if CASE != "diffusion":
        getattr(cls, "from_config", cls)(transformers.AutoConfig.from_pretrained(FOLDER))
with probe.loading():
    model = own(cls) if probe.WAY == "plain" else ours(cls)
probe.check_placed(as_module(model))
result = compute(model).cpu()
probe.output("result", result, tolerance=1e-3)
if probe.WAY != "plain":
    check_equal(model, own(cls))
    as_module(model).train()  # transformers then looks for kernels for the device.
    size_bytes = sum(tensor.nbytes for tensor in as_module(model).parameters())
    del model
    check_other_ways(cls, result, size_bytes)
