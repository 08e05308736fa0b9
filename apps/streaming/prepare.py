"""Fetches a published model, or writes a small one with seeded weights."""

import sys
from pathlib import Path

import sample_models

PUBLISHED = {
    "gpt2": "openai-community/gpt2",
    "whisper-base": "openai/whisper-base",
    "flan-t5-small": "google/flan-t5-small",
    "lora-before": "google/flan-t5-small",
    "lora-after": "google/flan-t5-small",
}

folder, case = Path(sys.argv[1], "model"), sys.argv[2]
if case in PUBLISHED:
    sample_models.link_published(folder, PUBLISHED[case])
elif case == "diffusion":
    sample_models.write_diffusion(folder)
else:
    sample_models.write_mixtral(folder)
