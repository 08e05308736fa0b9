"""Saves YOLOv5s with seeded weights as its releases are saved: a pickled fp16 module.

The published weights are on GitHub, and the harness needs only PyPI and the Hugging Face hub.
"""

import sys
from pathlib import Path

import torch
from yolov5.models.yolo import DetectionModel
from yolov5.utils.augmentations import letterbox
from yolov5.utils.general import ROOT, cv2

folder = Path(sys.argv[1])
photos = [cv2.imread(str(path)) for path in sorted(ROOT.glob("data/images/*.jpg"))]
squares = [torch.from_numpy(letterbox(photo, 160, auto=False)[0]) for photo in photos]
images = torch.stack(squares).permute(0, 3, 1, 2).contiguous() / 255
torch.save(images, folder / "images.pt")

torch.manual_seed(0)
model = DetectionModel(ROOT / "models" / "yolov5s.yaml")
# Without true statistics the signal dies out, and the output would show only the last biases.
torch.optim.swa_utils.update_bn([images], model)
with torch.no_grad():
    model.eval()(images)  # Fills Detect's grids, which are plain attributes.
torch.save({"model": model.half()}, folder / "seeded.pt")
