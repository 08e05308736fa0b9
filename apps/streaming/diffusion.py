"""A seeded Stable Diffusion, whose text encoder, UNet and VAE share the runner's one budget."""

from pathlib import Path

import probe
import torch
from diffusers import StableDiffusionPipeline


def paint(folder: Path) -> None:
    with probe.loading():
        pipeline = StableDiffusionPipeline.from_pretrained(folder).to(probe.device())
    models = torch.nn.ModuleList([pipeline.text_encoder, pipeline.unet, pipeline.vae])
    probe.check_placed(models)
    # So no two of them fit, and a budget for each could not pass for one that is shared.
    sizes = [sum(weight.nbytes for weight in model.parameters()) for model in models]
    assert min(sizes) > probe.BUDGET_BYTES, sizes
    generator = torch.Generator().manual_seed(0)
    images = pipeline("a lift", num_inference_steps=2, generator=generator, output_type="pt").images
    probe.output("image", images, tolerance=1e-3)
    assert images.cpu().std() > 0.05, "the image is blank"
