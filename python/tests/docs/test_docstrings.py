"""Every public function has an example in its docstring, and the example is right."""

import doctest

import pytest
import torch
from torch.jit._trace import trace

import tensorlift

PUBLIC = [getattr(tensorlift, name) for name in tensorlift.__all__]
FUNCTIONS = [
    each
    for each in (*PUBLIC, tensorlift.jit.load)
    if callable(each) and not (isinstance(each, type) and issubclass(each, Exception))
]


@pytest.mark.parametrize(
    "function", FUNCTIONS, ids=lambda each: f"{each.__module__}.{each.__name__}"
)
def test_the_example_prints_what_it_shows(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trace(torch.nn.Linear(2, 3), torch.ones(2)).save("traced.pt")
    names = {"torch": torch, "tensorlift": tensorlift}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, "example", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert result.attempted > 0
    assert result.failed == 0
