"""Files that ask for too much are refused before memory is spent; deep ones overflow no stack."""

import contextlib
import pickle
import struct
import threading
import zipfile

import pytest
import torch
from support.assemble import (
    Op,
    call,
    dumps,
    entry,
    legacy_file,
    named,
    safetensors_file,
    saved,
    storage,
    tensor,
    with_state,
    zip_file,
    zipped,
)
from support.common import GIB, KIB, MIB, cli_json, diagnosis, run_forked
from support.compare import assert_same

import tensorlift

ONE = [torch.ones(1)]
WEIGHT = tensor(storage("0", 1), (1,))


def with_record_size(data, name, size):
    """An archive whose directory claims that a record inflates to `size` bytes."""
    position = data.rindex(name) - len("archive/") - 22
    return data[:position] + struct.pack("<I", size) + data[position + 4 :]


def with_record_count(count):
    data = saved(1)
    position = data.rindex(b"PK\6\6") + 24
    return data[:position] + struct.pack("<QQ", count, count) + data[position + 16 :]


def inflating_pickle():
    text = pickle.BINUNICODE + struct.pack("<I", 80 * MIB) + bytes(80 * MIB)
    return zip_file(Op(text), method=zipfile.ZIP_DEFLATED)


def nested_json(prefix):
    return prefix + b"[" * 100_000 + b"]" * 100_000 + b"}}"


def with_length(header):
    return struct.pack("<Q", len(header)) + header


DOUBLING_TUPLE = Op((pickle.DUP + pickle.TUPLE2) * 60, ())
DEEP_TUPLE = Op(pickle.TUPLE1 * 200_000, ())

OVER_A_LIMIT = {
    "header size": lambda: struct.pack("<Q", 100_000_001) + b"{}" * 50,
    "header depth": lambda: with_length(nested_json(b'{"w": {"x": ')),
    "index depth": lambda: nested_json(b'{"metadata": {"x": '),
    "record count": lambda: with_record_count(1 << 40),
    "pickle size": lambda: with_record_size(zipped({"data.pkl": b"N."}), b"data.pkl", 3 * GIB),
    "inflation": inflating_pickle,
    "rank": lambda: zip_file(tensor(storage("0", 1), (1,) * 65, (1,) * 65), ONE),
    "safetensors rank": lambda: safetensors_file({"w": entry([1] * 65, 0, 4)}, bytes(4)),
    "deep tuple as a key": lambda: zip_file({DEEP_TUPLE: 1}),
    "doubling tuple as a key": lambda: zip_file({DOUBLING_TUPLE: 1}),
    "doubling tuple in a set": lambda: zip_file(call("builtins.set", [DOUBLING_TUPLE])),
}

EMPTY_CLAIMS = {
    "legacy storage": lambda: (
        legacy_file(tensor(storage("0", GIB, None), (1,)), ONE)[:-12] + struct.pack("<q", GIB)
    ),
    "safetensors data": lambda: safetensors_file({"w": entry([GIB], 0, 4 * GIB)}),
    "deflated storage": lambda: with_record_size(
        zip_file(tensor(storage("0", GIB // 2), (1,)), ONE, method=zipfile.ZIP_DEFLATED),
        b"data/0",
        2 * GIB,
    ),
    "string": lambda: legacy_file(Op(pickle.BINUNICODE + struct.pack("<I", GIB))),
    "memo index": lambda: zip_file(Op(pickle.LONG_BINGET + struct.pack("<I", GIB))),
    "bytearray(n)": lambda: zip_file(call("builtins.bytearray", GIB)),
    "parameter state": lambda: zip_file(
        with_state(call("torch.nn.parameter.Parameter"), (storage("0", 1), 0, (MIB,), (1,))), ONE
    ),
}


def expanded(*shape, key="0", kind="Float"):
    return tensor(storage(key, 1, kind=kind), shape, (0,) * len(shape))


def zeros(*shape):
    return expanded(*shape, key="1", kind="Long")


# Each holds one element, seen many times over, where rebuilding might make a dense copy.
EXPANSIONS = {
    "device_tensor_from_cpu_tensor": (expanded(32 * MIB), torch.float64, "cpu", False),
    "nested_tensor": (WEIGHT, zeros(MIB, 1), zeros(MIB, 1), zeros(MIB)),
    "sparse_tensor": (torch.sparse_coo, (zeros(1, 16 * MIB), expanded(16 * MIB), (1,), True)),
}


@pytest.mark.parametrize("name", OVER_A_LIMIT)
def test_a_limit_is_enforced_before_memory_is_spent(write, name):
    path = write(OVER_A_LIMIT[name]())

    def job():
        assert "limit" in diagnosis(path, tensorlift.LimitError)

    assert run_forked(job) < 32 * MIB


@pytest.mark.parametrize("name", EMPTY_CLAIMS)
def test_a_size_that_the_file_cannot_back_is_not_allocated(write, name):
    path = write(EMPTY_CLAIMS[name]())

    def job():
        with pytest.raises(tensorlift.Error):
            tensorlift.load(path)

    assert run_forked(job) < 32 * MIB


@pytest.mark.parametrize("function", EXPANSIONS)
def test_an_expanded_tensor_is_not_made_dense(write, function):
    graph = call(f"torch._utils._rebuild_{function}", *EXPANSIONS[function])
    path = write(zip_file(graph, [*ONE, torch.tensor([0])]))

    def job():
        with contextlib.suppress(tensorlift.Error):
            tensorlift.load(path)

    assert run_forked(job) < 32 * MIB


VALUES = {
    "lists": pickle.EMPTY_LIST,
    "strings": pickle.SHORT_BINUNICODE + b"\1a",
    "marks": pickle.MARK,
    "memo entries": pickle.MEMOIZE,
}


@pytest.mark.parametrize("kind", VALUES)
def test_too_many_values_are_counted_and_not_stored(write, kind):
    path = write(legacy_file(Op(pickle.NONE + VALUES[kind] * (2**25 + 2))))

    def job():
        assert "values" in diagnosis(path, tensorlift.LimitError)

    assert run_forked(job) < 512 * MIB


@pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
def test_a_pickle_long_enough_to_be_counted_loads(write, legacy):
    values = list(range(2**21 + 9))
    got = tensorlift.load(write(saved([values, ONE], legacy=legacy)))
    assert got[0] == values
    assert_same(got[1], ONE)


def test_a_memo_in_no_order(write):
    indices = [struct.pack("<I", at * 7919 % 10_007 * 3) for at in range(1, 10_007)]
    puts = b"".join(
        pickle.BININT2 + struct.pack("<H", at) + pickle.LONG_BINPUT + index + pickle.POP
        for at, index in enumerate(indices)
    )
    gets = b"".join(pickle.LONG_BINGET + index for index in indices)
    path = write(zip_file(Op(puts + pickle.MARK + gets + pickle.LIST)))
    assert tensorlift.load(path) == list(range(len(indices)))


def test_a_large_memo_index_costs_nothing(write):
    path = write(zip_file(Op(pickle.LONG_BINPUT + struct.pack("<I", GIB), [1])))
    assert run_forked(lambda: assert_same(tensorlift.load(path), [1])) < 32 * MIB


def test_a_record_cannot_inflate_past_its_size(write):
    data = zip_file(WEIGHT, [torch.zeros(MIB)], method=zipfile.ZIP_DEFLATED)
    path = write(with_record_size(data, b"data/0", 4))

    def job():
        assert "checksum" in diagnosis(path)
        assert_same(tensorlift.load(path, verify=False), torch.zeros(1))

    run_forked(job)


def test_zeros_that_compress_a_thousandfold_are_no_attack(write):
    values = torch.zeros(24 * MIB)
    graph = tensor(storage("0", values.numel()), (values.numel(),))
    assert_same(
        tensorlift.load(write(zip_file(graph, [values], method=zipfile.ZIP_DEFLATED))), values
    )


def test_many_small_tensors(write):
    state = {f"layer.{index}.weight": torch.tensor([index]) for index in range(20_000)}
    got = tensorlift.load(write(saved(state)), host_budget=256 * KIB)
    assert list(got) == list(state)
    assert torch.cat(list(got.values())).tolist() == list(range(len(state)))


def body(value):
    """The opcodes of a value, without those that open and close a pickle."""
    return dumps(value)[2:-1]


# The opcodes before and after the inner value, and the key that leads to it.
LAYERS = {
    "lists": (pickle.EMPTY_LIST, pickle.APPEND, 0),
    "dicts": (pickle.EMPTY_DICT + body(0), pickle.SETITEM, 0),
    "lists in tuples": (pickle.EMPTY_LIST, pickle.APPEND + pickle.TUPLE1, 0),
    "ordered dicts": (body(call("collections.OrderedDict")) + body(0), pickle.SETITEM, 0),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_deep_graph_loads_on_a_small_stack(write, layer):
    before, after, key = LAYERS[layer]
    depth = 50_000
    path = write(zip_file(Op(before * depth + body(WEIGHT) + after * depth), ONE))

    def job():
        results = []
        threading.stack_size(512 * KIB)
        thread = threading.Thread(target=lambda: results.append(tensorlift.load(path)))
        thread.start()
        thread.join()
        value, levels = results[0], 0
        while not isinstance(value, torch.Tensor):
            levels += not isinstance(value, tuple)
            value = value[key]
        assert (levels, value.tolist()) == (depth, [1])

    run_forked(job)


def test_a_long_chain_of_parameters(write):
    function = body(named("torch.nn.parameter.Parameter"))
    chain = function * 20_000 + body(WEIGHT) + (pickle.TUPLE1 + pickle.REDUCE) * 20_000
    path = write(zip_file(Op(chain), ONE))
    run_forked(lambda: assert_same(tensorlift.load(path), torch.nn.Parameter(ONE[0])))


def test_a_graph_with_exponentially_many_paths(write):
    graph = ONE
    for _ in range(60):
        graph = [graph, graph]
    path = write(saved(graph))

    def job():
        assert_same(tensorlift.load(path), graph)
        with tensorlift.safe_open(path) as file:
            assert_same(file.get_tensor(".".join("0" * 61)), ONE[0])

    run_forked(job)


def test_a_cycle_is_listed_once(write):
    graph = {"weight": ONE[0]}
    graph["self"] = [graph]
    assert [item["name"] for item in cli_json("inspect", write(saved(graph)))["tensors"]] == [
        "weight"
    ]
