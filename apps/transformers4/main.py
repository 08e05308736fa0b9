"""transformers loads a model by from_pretrained, moves it to the GPU, and generates.

The model is openai-community/gpt2, or a sharded GPT-NeoX .bin with seeded weights.
"""

import sys
from pathlib import Path

import probe
import torch
from transformers import GPT2LMHeadModel, GPT2TokenizerFast, GPTNeoXForCausalLM

folder, is_gpt2 = Path(sys.argv[1], "model"), sys.argv[2] == "gpt2"
architecture = GPT2LMHeadModel if is_gpt2 else GPTNeoXForCausalLM
device = "cuda" if torch.cuda.is_available() else "cpu"

with probe.loading():
    model, report = architecture.from_pretrained(
        folder, torch_dtype=torch.float32, output_loading_info=True
    )
    model.to(device)
assert not report["missing_keys"], report
probe.check_placed(model)
is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
assert is_tied == is_gpt2

if is_gpt2:
    tokenizer = GPT2TokenizerFast.from_pretrained(folder)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt").input_ids.to(device)
else:
    prompt = torch.arange(10, 18, device=device)[None]
tokens = model.generate(
    prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, pad_token_id=0
)
probe.output("tokens", tokens)
with torch.no_grad():
    probe.output("logits", model(tokens).logits)
if is_gpt2:
    text = tokenizer.decode(tokens[0])
    assert text.endswith("four, five, six,"), text
