"""EasyOCR, with seeded weights: `Reader(gpu=device)` reads a picture, as nonsense."""

import sys
from pathlib import Path

import easyocr
import probe
from easyocr.config import detection_models, recognition_models
from easyocr.utils import calculate_md5

folder = Path(sys.argv[1])
# EasyOCR's catalogue holds the checksums of the published files.
for entry in (detection_models["craft"], recognition_models["gen2"]["english_g2"]):
    entry["md5sum"] = calculate_md5(folder / entry["filename"])

with probe.loading():
    reader = easyocr.Reader(
        ["en"],
        gpu=probe.DEVICE,
        model_storage_directory=folder,
        user_network_directory=folder,
        download_enabled=False,
        quantize=False,  # It would quantise on the CPU alone, so the runs could not agree.
    )
probe.check_placed(reader.detector)
probe.check_placed(reader.recognizer)

reader.detector.register_forward_hook(lambda _, __, maps: probe.output("scores", maps[0], 1e-3))
reader.recognizer.register_forward_hook(lambda _, __, logits: probe.output("logits", logits, 1e-3))
found = reader.readtext(str(folder / "text.png"))
assert found, "no text was found"
probe.output("boxes", [[[round(x), round(y)] for x, y in box] for box, _, _ in found])
probe.output("text", [text for _, text, _ in found])
