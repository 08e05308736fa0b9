"""Downloads sentence-transformers/all-MiniLM-L6-v2."""

import sys

from huggingface_hub import hf_hub_download

for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
    hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name, local_dir=sys.argv[1])
