"""Fetches a published model, or writes one with seeded weights."""

import sys
from pathlib import Path

import sample_models
from huggingface_hub import hf_hub_download

PUBLISHED = {
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
}


def write_llama(folder: Path, is_large: bool) -> None:
    """The large one has 2 GiB, in shards. The small one is a .bin, with tied weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 2048 if is_large else 256
    config = LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=10,
        num_attention_heads=16,
        tie_word_embeddings=not is_large,
    )
    model = sample_models.build(LlamaForCausalLM, config)
    if is_large:
        model.save_pretrained(folder, max_shard_size="1GB")
    else:
        config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")


def write_diffusion(folder: Path) -> None:
    import torch
    from diffusers import DiffusionPipeline

    sample_models.write_diffusion(folder)
    pipeline = DiffusionPipeline.from_pretrained(folder).to(torch.float16)
    pipeline.save_pretrained(folder, variant="fp16")
    sample_models.write_diffusion(folder)  # Again, so that the configurations say float32.


folder, case = Path(sys.argv[1], "model"), sys.argv[2]
if case in PUBLISHED:
    for file in ("config.json", "model.safetensors"):
        path = Path(hf_hub_download(PUBLISHED[case], file))
    if case != "bert":
        hf_hub_download(PUBLISHED[case], "generation_config.json")
    folder.symlink_to(path.parent)
elif case == "diffusion":
    write_diffusion(folder)
elif case == "mixtral":
    sample_models.write_mixtral(folder)
else:
    write_llama(folder, is_large=case == "llama")
