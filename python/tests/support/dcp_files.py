"""Folders of torch.distributed.checkpoint, cut into any chunks by one process."""

import io
import pickle
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


def save_dcp(state, folder, **options):
    """By torch itself, on one rank."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is no process group.
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options))
    return folder


def joined_by_torch(folder):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_to_torch_save(folder, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def halves(tensor, axis):
    """Two boxes, each a start and a stop for every axis."""
    whole, middle = [(0, size) for size in tensor.shape], tensor.shape[axis] // 2
    parts = (0, middle), (middle, tensor.shape[axis])
    return [(*whole[:axis], part, *whole[axis + 1 :]) for part in parts]


def write_chunks(folder, tensors, edit=lambda _: None):
    """`tensors` has a tensor and its boxes under each name. Box N goes to the file of rank N."""
    folder.mkdir(parents=True, exist_ok=True)
    described = metadata.Metadata({}, planner_data={}, storage_data={})
    for name, (tensor, boxes) in tensors.items():
        chunks = []
        for rank, box in enumerate(boxes):
            part, data = tensor[tuple(slice(*each) for each in box)].clone(), io.BytesIO()
            torch.save(part, data)
            offsets = torch.Size(start for start, _ in box)
            chunks.append(metadata.ChunkStorageMetadata(offsets, part.shape))
            with (folder / f"__{rank}_0.distcp").open("ab") as file:
                place = _StorageInfo(f"__{rank}_0.distcp", file.tell(), file.write(data.getvalue()))
            described.storage_data[metadata.MetadataIndex(name, offsets, rank)] = place
        properties = metadata.TensorProperties(dtype=tensor.dtype)
        described.state_dict_metadata[name] = metadata.TensorStorageMetadata(
            properties, tensor.shape, chunks
        )
    edit(described)
    (folder / ".metadata").write_bytes(pickle.dumps(described))
    return folder
