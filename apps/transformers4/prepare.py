"""Fetches openai-community/gpt2, or writes a GPT-NeoX with seeded weights as bfloat16 .bin shards.

GPT-NeoX is Dolly's architecture, and the large one is 12 of the 32 layers of dolly-v2-3b.
"""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

SHARDS = 3


def write_neox(folder: Path) -> None:
    # Here, since they take far longer than finding gpt2 does.
    import probe
    import torch
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    width, layers, vocabulary = (2560, 12, 50280) if probe.LARGE else (512, 4, 8192)
    config = GPTNeoXConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=32,
    )
    config.save_pretrained(folder)
    torch.manual_seed(0)
    model = GPTNeoXForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # These start as constants, which would hide a missed load.
            parameter += 0.02 * torch.randn_like(parameter)
    state = model.bfloat16().state_dict()

    # Not by save_pretrained, which writes only safetensors in transformers 5.
    files = {
        name: f"pytorch_model-{index * SHARDS // len(state) + 1:05}-of-{SHARDS:05}.bin"
        for index, name in enumerate(state)
    }
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    total_size = sum(tensor.nbytes for tensor in state.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": files}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


folder = Path(sys.argv[1], "model")
if sys.argv[2] == "gpt2":
    wanted = ["config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"]
    folder.symlink_to(snapshot_download("openai-community/gpt2", allow_patterns=wanted))
else:
    write_neox(folder)
