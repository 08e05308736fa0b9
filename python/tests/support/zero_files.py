"""Folders in the layout of DeepSpeed ZeRO. test_deepspeed.py checks those that it writes itself."""

import torch


def shares(tensor, ranks, multiple=1):
    step = ranks * multiple
    padded = torch.cat([tensor.flatten(), tensor.new_zeros(-tensor.numel() % step)])
    return [share.clone() for share in padded.view(ranks, -1)]


def share_name(rank, kind="optim"):
    return f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"


def zero_contents(stage, ranks, groups, buffers=(), frozen=(), ties=()):
    """The object in each file, by its name. `groups` is a list of dicts of float32 weights."""
    buffers, frozen = dict(buffers), dict(frozen)
    model = {
        "module": buffers,
        "buffer_names": list(buffers),
        "param_shapes": [{name: each.shape for name, each in group.items()} for group in groups],
        "frozen_param_shapes": {name: each.shape for name, each in frozen.items()},
        "frozen_param_fragments": frozen,
        "shared_params": dict(ties),
    }
    files = {} if stage == 3 else {"mp_rank_00_model_states.pt": model}
    for rank in range(ranks):
        state = {"zero_stage": stage, "partition_count": ranks}
        if stage == 3:
            parts = {name: shares(each, ranks)[rank] for name, each in frozen.items()}
            files[share_name(rank, "model")] = model | {"frozen_param_fragments": parts}
            state["fp32_flat_groups"] = [
                torch.cat([shares(each, ranks)[rank] for each in group.values()])
                for group in groups
            ]
        else:
            state["single_partition_of_fp32_groups"] = [
                shares(torch.cat([each.flatten() for each in group.values()]), ranks, 2)[rank]
                for group in groups
            ]
        files[share_name(rank)] = {"optimizer_state_dict": state}
    return files


def write_zero(folder, contents):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in contents.items():
        torch.save(value, folder / name)
    return folder
