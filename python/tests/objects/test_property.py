"""Random object graphs, saved by torch, come back as they do from torch.load."""

import collections
import io

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.assemble import deflated, saved
from support.common import noise, torch_load
from support.compare import assert_same

import tensorlift

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64),
    *(torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]
KEYS = st.one_of(st.text(max_size=4), st.integers(), st.tuples(st.integers(0, 3), st.booleans()))
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(max_size=8),
    st.binary(max_size=8),
    st.sets(KEYS, max_size=3),
    st.sampled_from(DTYPES),
)
BASES = st.builds(
    noise, st.integers(1, 60), dtype=st.sampled_from(DTYPES), seed=st.integers(0, 1000)
)


@st.composite
def views(draw, base):
    """Any view that fits in `base`, with overlapping and zero strides among them."""
    offset = draw(st.integers(0, len(base) - 1))
    room, shape, strides = len(base) - 1 - offset, [], []
    for size in draw(st.lists(st.integers(0, 4), max_size=4)):
        steps = max(size - 1, 0)
        shape.append(size)
        strides.append(draw(st.integers(0, room // max(steps, 1))))
        room -= steps * strides[-1]
    view = base.as_strided(shape, strides, offset)
    if view.is_complex() and draw(st.booleans()):
        view = view.conj()
    if draw(st.booleans()):
        view = torch.nn.Parameter(view, view.is_floating_point() and draw(st.booleans()))
    return view


@st.composite
def graphs(draw):
    """Grows a pool of objects, each of which may refer to those before it, then closes cycles."""
    bases = draw(st.lists(BASES, min_size=1, max_size=3))
    pool = draw(st.lists(st.sampled_from(bases).flatmap(views), min_size=1, max_size=6))
    members = st.integers(0, 99).map(lambda index: pool[index % len(pool)])
    for _ in range(draw(st.integers(0, 6))):
        items = draw(st.lists(members | SCALARS, max_size=4))
        kind = draw(st.sampled_from([list, tuple, dict, collections.OrderedDict, torch.Tensor]))
        if kind is torch.Tensor:
            pool.append(draw(views(bases[0])))
            pool[-1].extra = [item for item in items if not isinstance(item, (list, dict, tuple))]
        elif issubclass(kind, dict):
            pool.append(kind((draw(KEYS), item) for item in items))
        else:
            pool.append(kind(items))
    for value in pool:
        if isinstance(value, list) and draw(st.booleans()):
            value.append(draw(members))
        elif isinstance(value, collections.OrderedDict) and draw(st.booleans()):
            value._metadata = draw(members)
    return pool


@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(graphs(), st.sampled_from(["zip", "legacy", "deflated"]), st.integers(1, 5))
def test_both_loaders_agree(graph, form, protocol):
    data = saved(graph, legacy=form == "legacy", pickle_protocol=protocol)
    data = deflated(data) if form == "deflated" else data
    want = torch_load(io.BytesIO(data))
    for weights_only in (True, False):
        assert_same(tensorlift.load(io.BytesIO(data), weights_only=weights_only), want)
