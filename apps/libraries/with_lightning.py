"""Lightning: a Trainer that is left to choose its device, and that resumes."""

from pathlib import Path
from typing import Any

import lightning
import probe
import torch
from torch import nn


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1))

    def training_step(self, batch: Any) -> torch.Tensor:
        probe.check_placed(self)
        loss = (self.layers(batch[0]) - batch[1]).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def train(epochs: int, resume: str | None = None) -> tuple[Any, torch.Tensor]:
    lightning.seed_everything(0)
    data = torch.utils.data.TensorDataset(torch.randn(16, 256), torch.randn(16, 1))
    with probe.loading():
        model = Model()
    trainer = lightning.Trainer(max_epochs=epochs)
    trainer.fit(model, torch.utils.data.DataLoader(data, 4, pin_memory=True), ckpt_path=resume)
    return trainer, nn.utils.parameters_to_vector(model.parameters()).detach()


def run(_folder: Path) -> None:
    first, early = train(1)
    whole = train(2)[1]
    assert not early.equal(whole)
    probe.output("the change in training", whole - early, tolerance=1e-3)
    assert train(2, first.checkpoint_callback.best_model_path)[1].equal(whole)
