"""A model that loads itself in the ways that transformers and diffusers do."""

from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

WIDTH = 256
LAYER_BYTES = WIDTH * WIDTH * 4
NAMES = (*(f"old.{index}" for index in range(8)), "embed", "expert0", "expert1", "turned", "scaled")


def checkpoint():
    generator = torch.Generator().manual_seed(0)
    state = {name: torch.randn(WIDTH, WIDTH, generator=generator) / 16 for name in NAMES}
    return {**state, "bias": torch.randn(WIDTH, generator=generator)}


def _by_slices(path):
    with safe_open(path, framework="pt") as file, ThreadPoolExecutor(4) as pool:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return dict(zip(slices, pool.map(lambda each: each[...], slices.values()), strict=True))


READERS = {
    "slices": _by_slices,
    "load_file": lambda path: safetensors.torch.load_file(path, device="cpu"),
    "torch": lambda path: torch.load(path, map_location="cpu", weights_only=True),
}


def write_checkpoint(folder, reader):
    path = folder / "model"
    (torch.save if reader == "torch" else safetensors.torch.save_file)(checkpoint(), path)
    return path


class Pretrained(nn.Module):
    @classmethod
    def from_pretrained(cls, path, reader="slices", dtype=torch.float32, then=None):
        state = {name: value.to(dtype) for name, value in READERS[reader](path).items()}
        model = cls()
        model.layers = nn.ParameterList(nn.Parameter(state[f"old.{at}"]) for at in range(8))
        model.embed = model.head = nn.Parameter(state["embed"], requires_grad=False)
        model.experts = nn.Parameter(torch.stack([state["expert0"], state["expert1"]]))
        model.turned = nn.Parameter(state["turned"].t())
        model.scaled = nn.Parameter(state["scaled"].mul_(2))
        model.layers[0].data = model.layers[0].data.float()  # Kept in float32, after rounding.
        model.new = nn.Parameter(torch.eye(WIDTH, dtype=dtype))
        model.register_buffer("bias", state["bias"])
        model.attribute = state["expert0"]
        if then is not None:
            then(model)
        return model.eval()

    def forward(self, x):
        for weight in (*self.parameters(recurse=False), *self.layers):
            x = x.mm(weight if weight.dim() == 2 else weight[1]).tanh()
        return x + self.bias


def assert_equal_models(got, want, device):
    def described(model):
        named = (*model.named_parameters(), *model.named_buffers())
        return [(name, isinstance(t, nn.Parameter), t.dtype, t.requires_grad) for name, t in named]

    assert (described(got), got.training) == (described(want), want.training)
    for name, tensor in got.state_dict().items():
        assert tensor.device == torch.device(device), name
        assert tensor.cpu().equal(want.state_dict()[name]), name
    assert got.attribute.cpu().equal(want.attribute)
    assert type(got.attribute) is torch.Tensor
