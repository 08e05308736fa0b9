"""Writes speech, and a checkpoint in the form that Whisper publishes: fp16, with its dimensions.

"tiny" has the weights of openai/whisper-tiny. The others have seeded weights in the layers of
Whisper's large model. "large" hears two seconds instead of thirty, so that a CPU runs it quickly.
"""

import dataclasses
import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy
import probe
import safetensors.torch
import torch
import whisper
from huggingface_hub import hf_hub_download

SENTENCE = "Thank you very much for your help."

# From transformers' names to Whisper's, applied in this order.
RENAMES = {
    "model.": "",
    ".layers.": ".blocks.",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_tokens": "token_embedding",
    "embed_positions.weight": "positional_embedding",
}
DIMENSIONS = {
    "n_mels": "num_mel_bins",
    "n_audio_ctx": "max_source_positions",
    "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads",
    "n_audio_layer": "encoder_layers",
    "n_vocab": "vocab_size",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads",
    "n_text_layer": "decoder_layers",
}


def rename(name: str) -> str:
    for theirs, whispers in RENAMES.items():
        name = name.replace(theirs, whispers)
    return name


def published() -> whisper.Whisper:
    config = json.loads(Path(hf_hub_download("openai/whisper-tiny", "config.json")).read_text())
    state = safetensors.torch.load_file(hf_hub_download("openai/whisper-tiny", "model.safetensors"))
    dimensions = {name: config[key] for name, key in DIMENSIONS.items()}
    model = whisper.Whisper(whisper.ModelDimensions(**dimensions))
    model.load_state_dict({rename(name): tensor for name, tensor in state.items()})
    return model


def seeded(seconds: int) -> whisper.Whisper:
    torch.manual_seed(0)
    layers = (1280, 20, 32)  # Width, heads and depth.
    positions = seconds * whisper.audio.TOKENS_PER_SECOND
    model = whisper.Whisper(whisper.ModelDimensions(80, positions, *layers, 51865, 448, *layers))
    torch.nn.init.normal_(model.decoder.positional_embedding)  # Whisper leaves it uninitialised.
    # At torch's scale, the embedding drowns what the layers add, and each token repeats the last.
    torch.nn.init.normal_(model.decoder.token_embedding.weight, std=0.02)
    return model


def speak(path: Path) -> numpy.ndarray:
    """Resamples here what Whisper would pass to ffmpeg, which is a large thing to install."""
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, SENTENCE], check=True)
    with wave.open(str(path)) as file:
        samples = numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16) / 2**15
        ratio = whisper.audio.SAMPLE_RATE / file.getframerate()
    resampled = numpy.fft.irfft(numpy.fft.rfft(samples), round(len(samples) * ratio)) * ratio
    return resampled.astype(numpy.float32)


folder = Path(sys.argv[1])
seconds = 2 if sys.argv[2] == "large" else whisper.audio.CHUNK_LENGTH
model = (seeded(seconds) if probe.LARGE else published()).half()
checkpoint = {"dims": dataclasses.asdict(model.dims), "model_state_dict": model.state_dict()}
torch.save(checkpoint, folder / "model.pt")
numpy.save(folder / "speech.npy", speak(folder / "speech.wav"))
(folder / "speech.txt").write_text(SENTENCE)
