"""openai-whisper transcribes speech with the weights of openai/whisper-tiny.

The large cases have seeded weights, which say nothing, so their logits are compared.
"""

import re
import sys
from pathlib import Path

import numpy
import probe
import torch
import whisper

folder, case = Path(sys.argv[1]), sys.argv[2]
speech = numpy.load(folder / "speech.npy")


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def load() -> whisper.Whisper:
    with probe.loading():
        model = whisper.load_model(str(folder / "model.pt"))
    # This buffer is sparse, and DirectML has no sparse tensors.
    probe.check_placed(model, except_for=["alignment_heads"] if probe.DEVICE == "dml" else [])
    return model


def tiny() -> None:
    result = load().transcribe(speech, language="en", temperature=0, fp16=False)
    assert words(result["text"]) == words((folder / "speech.txt").read_text()), result["text"]
    probe.output("text", result["text"])
    probe.output("confidence", numpy.array([part["avg_logprob"] for part in result["segments"]]))


def large() -> None:
    model = load()
    mel = whisper.log_mel_spectrogram(speech)[None, :, : 2 * model.dims.n_audio_ctx]
    tokens = torch.tensor([whisper.tokenizer.get_tokenizer(multilingual=True).sot_sequence])
    with torch.no_grad():
        probe.output("logits", model(mel.to(model.device), tokens.to(model.device)))


def large_streamed() -> None:
    """The transcription counts as a load too, since the weights are read all through it."""
    with probe.bounded(), probe.loading():
        model = load()
        model.decoder.register_forward_hook(lambda _, __, logits: probe.output("logits", logits))
        result = model.transcribe(
            speech, language="en", temperature=0, fp16=False, without_timestamps=True, sample_len=3
        )
    tokens = [token for part in result["segments"] for token in part["tokens"]]
    assert len(tokens) == 3, result
    probe.output("tokens", tokens)


{"tiny": tiny, "large": large, "large-streamed": large_streamed}[case]()
