"""Saves Bark's three GPTs, made small, and its codec at full size, all with seeded weights.

The published ones take 12 GB. The tokenizer is the real one.
"""

import sys
from pathlib import Path

import numpy
import torch
from bark.generation import REMOTE_MODEL_PATHS
from bark.model import GPT, GPTConfig
from bark.model_fine import FineGPT, FineGPTConfig
from encodec import EncodecModel
from huggingface_hub import hf_hub_download

TOKENIZER = "bert-base-multilingual-cased"
STAGES = {  # The classes, and the sizes of the vocabularies in and out.
    "text": (GPT, GPTConfig, 129_600, 10_048),
    "coarse": (GPT, GPTConfig, 12_096, 12_096),
    "fine": (FineGPT, FineGPTConfig, 1056, 1056),
}

folder = Path(sys.argv[1])
hf_hub_download(f"google-bert/{TOKENIZER}", "vocab.txt", local_dir=folder / TOKENIZER)

torch.manual_seed(0)
for stage, (model_class, config_class, inputs, outputs) in STAGES.items():
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 128, "bias": False}
    arguments = {**shape, "input_vocab_size": inputs, "output_vocab_size": outputs}
    model = model_class(config_class(**arguments))
    checkpoint = {
        "model": model.state_dict(prefix="_orig_mod."),  # As torch.compile names them.
        "model_args": arguments,
        "best_val_loss": numpy.float64(2.5),
    }
    torch.save(checkpoint, folder / REMOTE_MODEL_PATHS[stage]["file_name"])

codec = EncodecModel.encodec_model_24khz(pretrained=False)
for layer in codec.quantizer.vq.layers:
    layer.codebook.normal_()  # They start as zeros, which would make every code sound the same.
(folder / "checkpoints").mkdir()
torch.save(codec.state_dict(), folder / "checkpoints" / "encodec_24khz-d7cc33bc.th")
