"""Fetches a published model, or writes a small one with seeded weights."""

import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

PUBLISHED = {
    "gpt2": "openai-community/gpt2",
    "whisper-base": "openai/whisper-base",
    "flan-t5-small": "google/flan-t5-small",
    "lora-before": "google/flan-t5-small",
    "lora-after": "google/flan-t5-small",
}


def seeded(architecture: Any, *arguments: Any, **settings: Any) -> Any:
    import torch  # As in the functions below: it takes far longer than finding a published model.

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
    model = seeded(MixtralForCausalLM, config)
    model.save_pretrained(folder)
    model.save_pretrained(folder / "fused", save_original_format=False)


def write_diffusion(folder: Path) -> None:
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    vocabulary = {word: number for number, word in enumerate(words)}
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
    unet = seeded(
        diffusers.UNet2DConditionModel,
        sample_size=8,
        block_out_channels=(64, 192),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=text.hidden_size,
    )
    vae = seeded(
        diffusers.AutoencoderKL,
        block_out_channels=(64, 256),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=2,
    )
    diffusers.StableDiffusionPipeline(
        vae=vae,
        text_encoder=seeded(CLIPTextModel, text),
        tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


folder, case = Path(sys.argv[1], "model"), sys.argv[2]
if case in PUBLISHED:
    wanted = ["*.json", "model.safetensors"]
    folder.symlink_to(
        snapshot_download(PUBLISHED[case], allow_patterns=wanted, ignore_patterns="*/*")
    )
elif case == "diffusion":
    write_diffusion(folder)
else:
    write_mixtral(folder)
