"""openai-whisper transcribes speech with the weights of openai/whisper-tiny.

The large case has seeded weights, which say nothing, so only its logits are compared.
"""

import re
import sys
from pathlib import Path

import numpy
import probe
import torch
import whisper


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


folder = Path(sys.argv[1])
speech = numpy.load(folder / "speech.npy")

with probe.loading():
    model = whisper.load_model(str(folder / "model.pt"))
# This buffer is sparse, and DirectML has no sparse tensors.
probe.check_placed(model, except_for=["alignment_heads"] if probe.DEVICE == "dml" else [])

if probe.LARGE:
    mel = whisper.log_mel_spectrogram(speech)[None, :, : 2 * model.dims.n_audio_ctx]
    tokens = torch.tensor([whisper.tokenizer.get_tokenizer(multilingual=True).sot_sequence])
    with torch.no_grad():
        probe.output("logits", model(mel.to(model.device), tokens.to(model.device)))
else:
    result = model.transcribe(speech, language="en", temperature=0, fp16=False)
    assert words(result["text"]) == words((folder / "speech.txt").read_text()), result["text"]
    probe.output("text", result["text"])
    probe.output("confidence", numpy.array([part["avg_logprob"] for part in result["segments"]]))
