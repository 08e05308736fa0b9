"""Puts a model of transformers on the device, in the way that this run is to use."""

from pathlib import Path
from typing import Any

import probe
import torch
from transformers import GenerationConfig, PreTrainedModel, T5ForConditionalGeneration


def stream(model: torch.nn.Module, folder: Path, **options: Any) -> Any:
    import tensorlift  # Plain runs load without it.

    return tensorlift.stream_weights(
        model,
        folder / "model.safetensors",
        device=probe.device(),
        device_budget=probe.BUDGET_BYTES,
        **options,
    )


def build(architecture: type[PreTrainedModel], folder: Path, **settings: Any) -> PreTrainedModel:
    """The model, with no weights."""
    import tensorlift

    with tensorlift.deferred():
        model = architecture(architecture.config_class.from_pretrained(folder, **settings))
        if architecture is T5ForConditionalGeneration:
            # The class ties its head, and from_pretrained unties it on finding flan-t5's own.
            model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval()


def load(architecture: type[PreTrainedModel], folder: Path, **options: Any) -> PreTrainedModel:
    """The options are for `stream_weights`."""
    with probe.loading():
        if probe.WAY == "stream_weights":
            model = build(architecture, folder)
            stream(model, folder, **options)
        else:
            model = architecture.from_pretrained(folder).to(probe.device())
    probe.check_placed(model)
    return model
