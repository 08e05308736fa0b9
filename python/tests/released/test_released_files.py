"""Files that a release's `save` and `convert` wrote open whole."""

import hashlib
import json

import pytest
import torch
from released_interface import COMMAND, RELEASES, record_of, run
from released_samples import SAMPLES

import tensorlift

FILES = [
    release / "files" / name
    for release in RELEASES
    for name in record_of(release)["files"]
    if "-of-" not in name  # A shard is opened through its index.
]
each_file = pytest.mark.parametrize("path", FILES, ids=lambda p: f"{p.parents[1].name}-{p.name}")
pytestmark = pytest.mark.filterwarnings("ignore:.*beta state")


def parts_of(sparse):
    """By the names that `inspect` gives them."""
    if sparse.layout == torch.sparse_coo:
        return {"indices": sparse._indices(), "values": sparse._values()}
    return {
        "compressed_indices": sparse.crow_indices(),
        "plain_indices": sparse.col_indices(),
        "values": sparse.values(),
    }


def named_tensors(value, name=None):
    if isinstance(value, torch.Tensor):
        return {name: value}
    found = {}
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            found |= named_tensors(item, key if name is None else f"{name}.{key}")
    return found


def dense_tensors(value):
    found = {}
    for name, tensor in named_tensors(value).items():
        is_dense = tensor.layout == torch.strided
        found |= named_tensors(tensor if is_dense else parts_of(tensor), name)
    return found


def first_seen(keys):
    """Numbers keys in the order that they appear, so that only their equality is left."""
    numbers = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def elements(tensor):
    """Bit for bit, whatever the strides."""
    if tensor.layout != torch.strided:
        is_coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
        parts = [elements(part) for part in parts_of(tensor).values()]
        return tensor.layout, tensor.shape, is_coalesced, parts
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return tensor.dtype, tensor.shape, bytes(packed.untyped_storage())


def outline(value):
    """Every type, key and plain value, in order."""
    if isinstance(value, torch.Tensor):
        return type(value), value.device, value.requires_grad, elements(value)
    if isinstance(value, dict):
        return type(value), outline(list(value.items())), getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return type(value), [outline(item) for item in value]
    return type(value), repr(value)


def everything_in(value):
    dense = dense_tensors(value)
    storages = [tensor.untyped_storage() for tensor in dense.values()]
    return {
        "outline": outline(value),
        "views": {name: (t.storage_offset(), t.stride()) for name, t in dense.items()},
        "storages": [bytes(storage) for storage in storages],
        "sharing": first_seen(storage.data_ptr() for storage in storages),
        "identity": first_seen(map(id, named_tensors(value).values())),
    }


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_files_are_those_that_the_release_wrote(release):
    files = (release / "files").iterdir()
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}
    assert digests == record_of(release)["files"]


@each_file
@pytest.mark.parametrize("mmap", [False, True], ids=["read", "mmap"])
def test_load(path, mmap):
    loaded = tensorlift.load(path, mmap=mmap)
    assert everything_in(loaded) == everything_in(SAMPLES[path.name].expected())


@each_file
def test_safe_open(path):
    sample = SAMPLES[path.name]
    expected = named_tensors(sample.expected())
    with tensorlift.safe_open(path) as file:
        assert file.offset_keys() == list(expected)
        assert file.metadata() == sample.metadata
        for name, tensor in expected.items():
            assert elements(file.get_tensor(name)) == elements(tensor), name
            if tensor.layout == torch.strided and tensor.ndim > 0:
                assert elements(file.get_slice(name)[1:]) == elements(tensor[1:]), name


def stored_bytes(value):
    storages = (tensor.untyped_storage() for tensor in dense_tensors(value).values())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@each_file
def test_inspect(path):
    sample = SAMPLES[path.name]
    value = sample.expected()
    expected = dense_tensors(value)
    report = json.loads(run(COMMAND, "inspect", path, "--json"))
    assert report["format"] == sample.format
    assert report["metadata"] == (sample.metadata or {})
    assert report["data_bytes"] == stored_bytes(value)
    rows = report["tensors"]
    assert [(r["name"], f"torch.{r['dtype']}", r["shape"], r["size_bytes"]) for r in rows] == [
        (name, str(t.dtype), list(t.shape), t.nbytes) for name, t in expected.items()
    ]
    assert first_seen(row["storage"] for row in rows) == everything_in(value)["sharing"]


@each_file
def test_verify(path):
    sample = SAMPLES[path.name]
    report = json.loads(run(COMMAND, "verify", path, "--json"))
    assert report["bytes"] == stored_bytes(sample.expected())
    assert report["verified_bytes"] == (report["bytes"] if sample.format == "zip" else 0)


def test_one_changed_bit_is_noticed(tmp_path):
    path = tmp_path / "save.safetensors"
    data = (RELEASES[0] / "files" / path.name).read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert everything_in(tensorlift.load(path)) != everything_in(SAMPLES[path.name].expected())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("head.weight", torch.clone),
        ("head.weight", torch.detach),
        ("expanded", torch.Tensor.contiguous),
        ("scalar", torch.abs),
        ("steps", lambda tensor: tensor.view(torch.float64)),
    ],
    ids=["untied", "another-object", "strides", "sign-of-zero", "dtype"],
)
def test_a_change_that_keeps_the_values_or_the_bits_is_noticed(name, change):
    make = SAMPLES["save-protocol-2.pt"].expected
    changed = make()
    changed["model"][name] = change(changed["model"][name])
    assert everything_in(changed) != everything_in(make())
