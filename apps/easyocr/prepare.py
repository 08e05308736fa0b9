"""Saves EasyOCR's detector and English recogniser with seeded weights, and a picture of text.

The published weights are on GitHub, and the harness needs only PyPI and the Hugging Face hub.
"""

import sys
from pathlib import Path

import cv2
import numpy
import torch
from easyocr.config import detection_models, recognition_models
from easyocr.craft import CRAFT
from easyocr.model.vgg_model import Model

folder = Path(sys.argv[1])
picture = numpy.full((64, 192), 255, numpy.uint8)
cv2.putText(picture, "lift off", (8, 46), cv2.FONT_HERSHEY_SIMPLEX, 1.5, 0, 3)
cv2.imwrite(str(folder / "text.png"), picture)
batch = torch.from_numpy(picture)[None, None] / 127.5 - 1

torch.manual_seed(0)
english = recognition_models["gen2"]["english_g2"]
detector, recogniser = CRAFT(), Model(1, 256, 256, len(english["characters"]) + 1)
# Without true statistics the signal dies out, and the output would show only the last biases.
torch.optim.swa_utils.update_bn([batch.expand(1, 3, -1, -1)], detector)
torch.optim.swa_utils.update_bn([batch], recogniser.FeatureExtraction)
for model, entry in ((detector, detection_models["craft"]), (recogniser, english)):
    # The published files were saved from DataParallel, so their keys start with "module.".
    torch.save(torch.nn.DataParallel(model).state_dict(), folder / entry["filename"])
