"""Tells which part of torch a call comes from."""

from types import FrameType

_FULLY_SHARD = ("torch.distributed.fsdp._fully_shard.", "torch.distributed._composable.fsdp.")


def is_fully_shard(frame: FrameType) -> bool:
    """FSDP2 moved in torch 2.6."""
    return str(frame.f_globals.get("__name__")).startswith(_FULLY_SHARD)
