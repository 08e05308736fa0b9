"""Runs models of transformers, diffusers and PEFT on a device that is too small for them."""

import importlib
import sys
from pathlib import Path

import probe

# The module of this folder and its function, for each case. diffusers and PEFT are slow to import.
CASES = {
    "gpt2": ("published", "gpt2"),
    "whisper-base": ("published", "whisper"),
    "flan-t5-small": ("published", "flan_t5"),
    "diffusion": ("diffusion", "paint"),
    "mixtral": ("experts", "by_default"),
    "mixtral-eager": ("experts", "one_by_one"),
    "lora-before": ("lora", "adapt_then_place"),
    "lora-after": ("lora", "place_then_adapt"),
}

module, function = CASES[sys.argv[2]]
with probe.bounded():
    getattr(importlib.import_module(module), function)(Path(sys.argv[1], "model"))
