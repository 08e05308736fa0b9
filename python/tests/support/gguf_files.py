"""GGUF files that the `gguf` package writes, and what that package makes of them."""

import numpy as np
import pytest
import torch

gguf = pytest.importorskip("gguf", reason="the gguf package is not installed")

Type = gguf.GGMLQuantizationType
BLOCK_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
]


def blocks(name, *shape, seed=0):
    """Random bytes for a tensor of that type and shape, as `write_gguf` takes them."""
    byte_shape = gguf.quants.quant_shape_to_byte_shape(shape, Type[name])
    return np.random.default_rng(seed).integers(0, 256, byte_shape, np.uint8), Type[name]


def write_gguf(path, tensors, add_keys=lambda _: None, arch="llama", **options):
    """`tensors` has arrays, or pairs of bytes and their type."""
    writer = gguf.GGUFWriter(path, arch, **options)
    add_keys(writer)
    for name, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def dequantised(*paths):
    with np.errstate(all="ignore"):
        return {
            each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
            for path in paths
            for each in gguf.GGUFReader(path).tensors
        }


def assert_same_bits(got, want):
    """But for a NaN's sign and payload, which depend on the order of an instruction's operands."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, is_number = got.cpu(), ~want.isnan()
    assert torch.equal(got.isnan(), ~is_number)
    assert torch.equal(got[is_number].view(torch.uint8), want[is_number].view(torch.uint8))
