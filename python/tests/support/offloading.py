"""What the tests of offload and save share."""

import contextlib

import pytest

import tensorlift
from support.common import KIB
from support.net import empty_net


def loaded(source, device=None):
    net = empty_net()
    tensorlift.load_into(net, source, device=device)
    return net


@contextlib.contextmanager
def full_disk(room_bytes=64 * KIB):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
