"""diffusers: each of its ways to offload, and a generator on the GPU."""

from pathlib import Path
from typing import Any

import probe
import torch
from diffusers import StableDiffusionPipeline
from diffusers.hooks import apply_group_offloading


def paint(pipeline: Any, device: Any = "cpu") -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(0)
    images = pipeline("a lift", num_inference_steps=2, generator=generator, output_type="pt").images
    assert images.device.type == torch.device(probe.device()).type
    return images.cpu()


def by_groups(pipeline: Any, **options: Any) -> None:
    for model in (pipeline.text_encoder, pipeline.unet, pipeline.vae):
        apply_group_offloading(model, torch.device(probe.device()), **options)


OFFLOADS = {
    "models": lambda pipeline: pipeline.enable_model_cpu_offload(),
    "sequential": lambda pipeline: pipeline.enable_sequential_cpu_offload(),
    "groups": lambda pipeline: by_groups(pipeline, offload_type="leaf_level"),
    "streams": lambda pipeline: by_groups(pipeline, offload_type="leaf_level", use_stream=True),
}


def run(folder: Path) -> None:
    with probe.loading():
        pipeline = StableDiffusionPipeline.from_pretrained(folder).to(probe.device())
    probe.check_placed(pipeline.unet)
    image = paint(pipeline)
    probe.output("image", image, tolerance=1e-3)
    seeded = paint(pipeline, probe.device())
    assert paint(pipeline, probe.device()).equal(seeded)
    if probe.DEVICE != "cuda":  # A real GPU draws other numbers than the CPU does.
        assert seeded.equal(image)
    for name, offload in OFFLOADS.items() if probe.DEVICE != "cpu" else ():
        pipeline = StableDiffusionPipeline.from_pretrained(folder)
        offload(pipeline)
        assert paint(pipeline).equal(image), name
        assert next(pipeline.unet.parameters()).device.type in ("cpu", "meta"), name
