"""Writes small models with seeded weights, or fetches one."""

import sys
from pathlib import Path

import sample_models


def write_gpt2(folder: Path) -> None:
    """Without dropout, which each device draws in its own way."""
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({f"w{number}": number for number in range(512)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 512, "n_positions": 32, "n_embd": 128, "n_layer": 2, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(**sizes, **dropouts, bos_token_id=1, eos_token_id=1, initializer_range=0.1)
    sample_models.build(GPT2LMHeadModel, config).save_pretrained(folder)


folder, case = Path(sys.argv[1], "model"), sys.argv[2]
if case == "diffusers":
    sample_models.write_diffusion(folder)
elif case != "lightning":
    write_gpt2(folder)
if case == "adapters":
    sample_models.link_published(
        folder.with_name("sentences"), "sentence-transformers/all-MiniLM-L6-v2"
    )
