import pytest
from support.assemble import saved
from support.streaming import Stack


@pytest.fixture
def path(write):
    return write(saved(Stack().state_dict()))
