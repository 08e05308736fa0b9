"""Trains a step with each stage of ZeRO, and saves. Under torchrun: deepspeed_ranks.py FOLDER."""

import itertools
import sys

import deepspeed
import torch
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(13, 13), nn.Linear(13, 7), nn.LayerNorm(7), nn.Linear(7, 13))
        self.head = nn.Linear(13, 13, bias=False)
        self.head.weight = self[0].weight
        self[1].requires_grad_(False)
        self.register_buffer("table", torch.rand(3, 5))


deepspeed.init_distributed("gloo")
for stage, dtype in itertools.product((1, 2, 3), (torch.float32, torch.bfloat16)):
    torch.manual_seed(0)
    model = Net()
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trained if each.ndim == ndim]} for ndim in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}
        | ({"sub_group_size": 100} if stage == 3 else {"allgather_bucket_size": 1000}),
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(groups), config=config
    )
    engine.backward(engine(torch.rand(1, 13, dtype=dtype)).sum())
    engine.step()
    engine.save_checkpoint(f"{sys.argv[1]}/stage {stage}, {dtype}")
