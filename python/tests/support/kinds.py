"""Choices among the kinds of test device."""

import pytest

from support.fake import KINDS
from support.net import Net, tensors_of

EVERY_KIND = pytest.mark.kinds(*KINDS)
ONE_OF_EACH_ROUTE = pytest.mark.kinds("storage", "opaque", "viewless")
NET_BYTES = sum(tensor.nbytes for tensor in set(tensors_of(Net()).values()))
