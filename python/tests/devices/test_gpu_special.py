"""Sparse tensors, RNNs and DLPack on a GPU, where torch treats them otherwise than on the CPU."""

import pytest
import torch
from support.assemble import saved
from support.common import KIB, diagnosis
from support.compare import assert_same

import tensorlift
from tensorlift._devices.routes import CudaRoute, StreamsRoute, route_for

SPARSE = {
    "coo": torch.Tensor.to_sparse_coo,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr(2),
}


def test_the_route_is_the_one_under_test(route):
    """Streams that fail the probe would pass every other test, by the views route."""
    is_driver = route == "driver" and torch.version.hip is None
    assert type(route_for(torch.device("cuda", 0))) is (CudaRoute if is_driver else StreamsRoute)


def indices_of(sparse):
    if sparse.layout == torch.sparse_coo:
        return sparse._indices()
    return sparse.row_indices() if sparse.layout == torch.sparse_csc else sparse.col_indices()


@pytest.mark.parametrize("size", [4, 200], ids=["small", "larger than the budget"])
@pytest.mark.parametrize("layout", SPARSE)
def test_a_bad_sparse_index_is_an_error_that_spares_the_gpu(write, layout, size):
    good, bad = (SPARSE[layout](torch.ones(size, size)) for _ in range(2))
    indices_of(bad).view(-1)[-1] = 10_000
    options = {"map_location": "cuda", "host_budget": 256 * KIB}
    assert "malformed" in diagnosis(write(saved({"w": bad})), **options)
    got = tensorlift.load(write(saved(good)), **options)
    assert got.is_cuda
    assert got.layout == good.layout
    assert torch.equal(got.cpu().to_dense(), good.to_dense())


def storages(rnn):
    return len({weight.untyped_storage().data_ptr() for weight in rnn.parameters()})


@pytest.mark.parametrize("is_deferred", [True, False], ids=["deferred", "real"])
def test_an_rnns_weights_lie_in_one_buffer(write, is_deferred):
    try:
        torch.nn.LSTM(1, 1).cuda()
    except NotImplementedError:
        pytest.skip("torch itself cannot flatten an RNN on this GPU")
    want = torch.nn.LSTM(8, 16, 2).state_dict()
    if is_deferred:
        with tensorlift.deferred():
            rnn = torch.nn.LSTM(8, 16, 2)
    else:
        rnn = torch.nn.LSTM(8, 16, 2)
    identities = list(map(id, rnn.parameters()))
    tensorlift.load_into(rnn, write(saved(want)), device="cuda")
    assert storages(rnn) == 1
    for place in ("source", "cpu"):
        tensorlift.offload(rnn, place)
        tensorlift.restore(rnn)
        assert storages(rnn) == 1
    assert list(map(id, rnn.parameters())) == identities
    assert_same(dict(rnn.state_dict()), dict(want), "cuda:0", exact=False)


def test_torch_takes_a_dlpack_array(write):
    want = torch.rand(1000, 1000)
    array = tensorlift.safe_open(write(saved({"w": want})), "dlpack", "cuda").get_tensor("w")
    assert array.__dlpack_device__() == (2, 0)
    assert torch.equal(torch.from_dlpack(array), want.cuda())
