"""Fetches published models, and writes small ones with seeded weights, for prepare.py to call.

Each function does its own imports, which take far longer than finding a published model.
"""

import json
import tempfile
from pathlib import Path
from typing import Any


def link_published(folder: Path, name: str) -> None:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    folder.symlink_to(snapshot_download(name, allow_patterns=wanted, ignore_patterns="onnx/*"))


def build(architecture: Any, *arguments: Any, **settings: Any) -> Any:
    import torch

    torch.manual_seed(0)
    model = architecture(*arguments, **settings).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # These start as constants, which would hide a missed load.
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def write_mixtral(folder: Path) -> None:
    """As Mixtral is published, with tensors for each expert; and as transformers holds it."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=32,
        num_experts_per_tok=2,
        pad_token_id=0,
    )
    model = build(MixtralForCausalLM, config)
    model.save_pretrained(folder)
    model.save_pretrained(folder / "fused", save_original_format=False)


def write_diffusion(folder: Path) -> None:
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    vocabulary = {word: number for number, word in enumerate(words)}
    with tempfile.TemporaryDirectory() as files:
        Path(files, "vocab.json").write_text(json.dumps(vocabulary))
        Path(files, "merges.txt").write_text("#version: 0.2\n")
        tokenizer = CLIPTokenizer.from_pretrained(files, model_max_length=8)
    text = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=8,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = build(
        diffusers.UNet2DConditionModel,
        sample_size=8,
        block_out_channels=(64, 192),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=text.hidden_size,
    )
    vae = build(
        diffusers.AutoencoderKL,
        block_out_channels=(64, 256),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=2,
    )
    diffusers.StableDiffusionPipeline(
        vae=vae,
        text_encoder=build(CLIPTextModel, text),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
