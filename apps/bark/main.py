"""Bark, with seeded weights and its CPU offload: the device holds one stage at a time."""

import contextlib
import os
import sys

import probe
import torch
from bark import generation

MIB = 1 << 20
WORKING_BYTES = 32 * MIB  # Activations, and the weights that the codec's weight norm computes.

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
if panel := probe.panel():
    assert panel.live_bytes == 0, f"the GPTs left {panel.live_bytes} bytes on the device"
audio = generation.codec_decode(fine)
for name, value in {"semantic": semantic, "coarse": coarse, "fine": fine, "audio": audio}.items():
    probe.output(name, value)

if probe.DEVICE != "cpu":
    sizes = [sum(each.nbytes for each in (*s.parameters(), *s.buffers())) for s in stages]
    peak = torch.cuda.max_memory_allocated() if probe.DEVICE == "cuda" else probe.panel().peak_bytes
    figures = f"the device's peak is {peak // MIB} MiB, for stages of {[s // MIB for s in sizes]}"
    print(figures)
    assert max(sizes) <= peak <= max(sizes) + WORKING_BYTES < sum(sizes), figures
