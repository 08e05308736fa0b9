"""Random programs see the same values with the patch as without it."""

import contextlib
import os
import random
import shutil
import zlib

import pytest
import safetensors.torch
import torch
from support.common import KIB
from torch import nn

import tensorlift

pytestmark = pytest.mark.kinds("storage", "directml")

SIDE = 260  # A weight is over the budget, and large enough for a temporary file.
FILES = ("a.pt", "b.pt", "c.safetensors")


def digest(tensor):
    return tuple(tensor.shape), zlib.crc32(tensor.detach().cpu().clone().numpy().tobytes())


class Program:
    """Each step draws from `dice`, which the patch does not touch."""

    def __init__(self, seed, folder, device, is_patched):
        self.is_patched = is_patched
        self.dice, self.folder, self.device = random.Random(seed), folder, device
        self.states, self.modules, self.views, self.seen = [], [], [], []
        torch.manual_seed(seed)
        self.build()
        for name in FILES:
            self.write({k: v.clone() for k, v in self.modules[0].state_dict().items()}, name)
        self.load()

    def write(self, state, name):
        if name.endswith(".pt"):
            torch.save(state, self.folder / name, _use_new_zipfile_serialization=self.chance(0.8))
        else:
            safetensors.torch.save_file(
                {k: v.clone() for k, v in state.items()}, self.folder / name
            )

    def chance(self, probability):
        return self.dice.random() < probability

    def tensors(self):
        held = [*self.states, *(module.state_dict() for module in self.modules)]
        return [*(tensor for state in held for tensor in state.values()), *self.views]

    def on_cpu(self):
        return [tensor for tensor in self.tensors() if tensor.is_cpu]

    def build(self):
        self.modules.append(nn.Linear(SIDE, SIDE))

    def load(self):
        path = self.folder / self.dice.choice(FILES)
        if path.suffix == ".pt":
            place = self.dice.choice([None, "cpu", lambda storage, _: storage])
            self.states.append(torch.load(path, place, weights_only=False))
        else:  # safetensors' own tensors would follow their file.
            state = sorted(safetensors.torch.load_file(path).items(), reverse=True)
            self.states.append({k: v if self.is_patched else v.clone() for k, v in state})

    def save(self):
        state = self.dice.choice(self.states)
        self.write({k: state[k].cpu() for k in ("weight", "bias")}, self.dice.choice(FILES))

    def fill(self):
        self.dice.choice(self.modules).load_state_dict(self.dice.choice(self.states))

    def edit(self):
        tensor, value = self.dice.choice(self.on_cpu() or [torch.ones(1)]), self.dice.random()
        (tensor.numpy() if self.chance(0.3) else tensor)[self.dice.randrange(len(tensor))] = value

    def view(self):
        self.views.append(self.dice.choice(self.on_cpu() or [torch.ones(9)])[::2])

    def move(self):
        device = self.dice.choice([self.device, "cpu"])
        if self.chance(0.5):
            self.dice.choice(self.modules).to(device)
        else:
            self.states.append({k: v.to(device) for k, v in self.dice.choice(self.states).items()})

    def drop(self):
        for held in (self.states, self.modules, self.views):
            if len(held) > 1:
                del held[self.dice.randrange(len(held))]

    def rewrite(self):
        source, target = (self.folder / name for name in self.dice.sample(FILES[:2], 2))
        self.dice.choice([lambda: shutil.copyfile(source, target), target.touch])()

    def fork(self):
        """The child scribbles on all it has, and the parent edits meanwhile."""
        tensors, (reader, writer) = self.on_cpu(), os.pipe()
        want = list(map(digest, tensors))
        if not (child := os.fork()):
            try:
                os.read(reader, 1)
                is_intact = list(map(digest, tensors)) == want
                for tensor in tensors:
                    tensor.numpy().fill(9)
                os._exit(0 if is_intact else 1)
            finally:
                os._exit(2)
        self.edit()
        os.write(writer, b".")
        self.seen.append(os.waitpid(child, 0)[1])
        os.close(reader)
        os.close(writer)

    def run(self):
        steps = ["load", "edit", "edit", "save", "fill", "build", "view", "move", "drop", "rewrite"]
        for _ in range(25):
            step = "fork" if self.chance(0.06) else self.dice.choice(steps)
            getattr(self, step)()
            self.seen.append((step, list(map(digest, self.tensors()))))
        return self.seen


@pytest.mark.parametrize("seed", range(12))
def test_the_patch_changes_no_value(tmp_path, device, seed):
    runs = []
    for is_patched in (False, True):
        (folder := tmp_path / str(is_patched)).mkdir()
        with contextlib.ExitStack() as stack:
            if is_patched:
                stack.enter_context(
                    tensorlift.patch(device if seed % 3 else None, host_budget=256 * KIB)
                )
            runs.append(Program(seed, folder, device, is_patched).run())
    assert runs[0] == runs[1]
