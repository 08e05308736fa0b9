"""YOLOv5s, with seeded weights: `attempt_load`, `fuse` and detection, then one training step."""

import sys
from pathlib import Path

import probe
import torch
from yolov5.models.experimental import attempt_load
from yolov5.utils.general import ROOT, non_max_suppression, yaml_load
from yolov5.utils.loss import ComputeLoss
from yolov5.utils.torch_utils import select_device, smart_optimizer

folder = Path(sys.argv[1])
weights = str(folder / "seeded.pt")
device = select_device()
images = torch.load(folder / "images.pt").to(device)

with probe.loading():
    model = attempt_load(weights, device, fuse=True)
probe.check_placed(model)
with torch.inference_mode():
    predictions, features = model(images)
    # One image, since YOLOv5 skips the rest of a batch when the machine is slow.
    (boxes,) = non_max_suppression(predictions[:1], conf_thres=1e-4, max_det=5)
probe.check_placed(model)
assert len(boxes), "nothing was detected"
probe.output("boxes", boxes, tolerance=1e-3)
for level, feature in enumerate(features):
    probe.output(f"features {level}", feature, tolerance=1e-3)

model = attempt_load(weights, device, fuse=False).train()
model.hyp = yaml_load(ROOT / "data" / "hyps" / "hyp.scratch-low.yaml")
optimizer = smart_optimizer(model, "SGD", lr=0.01)
# The image, the class, and the box's centre and size.
targets = torch.tensor([[0, 5, 0.5, 0.45, 0.7, 0.5], [1, 0, 0.7, 0.5, 0.3, 0.5]], device=device)
before = torch.nn.utils.parameters_to_vector(model.parameters())
loss, parts = ComputeLoss(model)(model(images), targets)
loss.backward()
optimizer.step()
probe.check_placed(model)
step = torch.nn.utils.parameters_to_vector(model.parameters()) - before
assert step.any(), "the step changed no weight"
probe.output("loss", parts)
probe.output("step", step, tolerance=1e-2)
probe.output("running mean", model.model[0].bn.running_mean)
