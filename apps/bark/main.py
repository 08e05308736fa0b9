"""Bark, with seeded weights and its CPU offload: the device holds one stage at a time."""

import contextlib
import os
import sys

import probe
import torch
from bark import generation

MIB = 1 << 20
ACTIVATIONS_BYTES = 24 * MIB


def size_bytes(stage: torch.nn.Module) -> int:
    """With the plain attributes, since the codec's weight norm keeps its results in those."""
    plain = [each for module in stage.modules() for each in vars(module).values()]
    held = (*stage.parameters(), *stage.buffers(), *filter(torch.is_tensor, plain))
    return sum(tensor.nbytes for tensor in held)


os.chdir(sys.argv[1])  # transformers takes the tokenizer's name for a folder here.
generation.CACHE_DIR = sys.argv[1]
torch.hub.set_dir(sys.argv[1])
if probe.DEVICE == "cuda":
    generation.autocast = contextlib.nullcontext  # bfloat16 could not agree with the CPU.

with probe.loading():
    generation.preload_models()
models = generation.models
stages = [models["text"]["model"], models["coarse"], models["fine"], models["codec"]]
for stage in (*stages[:-1], models["codec"].decoder):
    stage.register_forward_hook(lambda module, *_: probe.check_placed(module))

# Each stage takes its likeliest token, since devices draw different random numbers.
greedy = {"top_k": 1, "use_kv_caching": True, "silent": True}
semantic = generation.generate_text_semantic("Lift off.", max_gen_duration_s=0.2, **greedy)
coarse = generation.generate_coarse(semantic, **greedy)
fine = generation.generate_fine(coarse, temp=None)
audio = generation.codec_decode(fine)
for name, value in {"semantic": semantic, "coarse": coarse, "fine": fine, "audio": audio}.items():
    probe.output(name, value)

if probe.DEVICE != "cpu":
    sizes = [size_bytes(stage) for stage in stages]
    peak = torch.cuda.max_memory_allocated() if probe.DEVICE == "cuda" else probe.panel().peak_bytes
    figures = f"the device's peak is {peak // MIB} MiB, for stages of {[s // MIB for s in sizes]}"
    print(figures)
    assert max(sizes) <= peak <= max(sizes) + ACTIVATIONS_BYTES < sum(sizes), figures
    if panel := probe.panel():
        assert panel.live_bytes == 0, f"{panel.live_bytes} bytes stayed on the device"
