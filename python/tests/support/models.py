"""Models for the device tests, and the checks that those tests share."""

import contextlib
import io

import torch

import tensorlift
from support.assemble import retagged, saved, unzipped, zipped
from support.common import noise, torch_load
from support.compare import assert_same

ABSENT_GPU = "cuda:99"
INPUT = torch.linspace(-1, 1, 8).view(2, 4)


class Layer(torch.nn.Module):
    """A linear layer that takes no views, so that it runs on every kind of device."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(4, 4))
        self.register_buffer("scale", torch.rand(4))

    def forward(self, x):
        return torch.mm(x, self.weight) * self.scale


class TiedNet(torch.nn.Module):
    """Has a tied weight, buffers, and a tensor that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = Layer(), Layer()
        self.last.weight = self.first.weight
        self.shift = torch.rand(4)

    def forward(self, x):
        return self.last(self.first(x)) + self.shift


def saved_from(**locations):
    """A file with a tensor for each keyword, tagged as saved from the device that it gives."""
    state = {name: noise(6, seed=seed) for seed, name in enumerate(locations)}
    tags = {state[name].data_ptr(): str(tag) for name, tag in locations.items()}
    with registered(tagger=lambda storage: tags[storage.data_ptr()]):
        return saved(state), state


@contextlib.contextmanager
def registered(tagger=lambda storage: None, deserializer=lambda storage, location: None):
    """Puts a tagger and a deserializer ahead of torch's own."""
    registry = torch.serialization._package_registry
    torch.serialization.register_package(0, tagger, deserializer)
    try:
        yield
    finally:
        registry.remove((0, tagger, deserializer))


def traced_on(location, archive):
    """A TorchScript archive as if it had been traced on another device."""
    literal, wanted = (f'torch.device("{name}")'.encode() for name in ("cpu", location))
    records = unzipped(retagged(archive, location))
    for name, data in records.items():
        if name.endswith(".py"):
            records[name] = data.replace(literal, wanted)
        elif name == "constants.pkl":
            tags = (b"X" + len(x).to_bytes(4, "little") + x.encode() for x in ("cpu", location))
            records[name] = data.replace(*tags)
    return zipped(records)


def places(state):
    return {name: str(tensor.device) for name, tensor in state.items()}


def assert_lands(data, device, kind, **options):
    """Loads `data` onto `device`, and compares it with what torch loads onto the CPU."""
    got = tensorlift.load(io.BytesIO(data), device, **options)
    assert_same(got, torch_load(io.BytesIO(data)), device, exact=kind.has_storage)
    return got


def assert_computes_like(module, reference, device):
    with torch.no_grad():
        output = module(INPUT.to(device))
        assert output.device == torch.device(device)
        want = reference(INPUT)
        assert output.shape == want.shape
        assert torch.allclose(output.cpu(), want, atol=1e-5), (output.cpu(), want)
