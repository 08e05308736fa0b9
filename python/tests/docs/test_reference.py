"""The reference gives every public name, with the signature that the code has.

A signature is a stub in a `python` block: a `def` whose body is `...`, or a class of those.
"""

import ast
import inspect
import pickle
import re

import manual
import pytest

import tensorlift

PUBLIC = {name: getattr(tensorlift, name) for name in tensorlift.__all__}
PUBLIC |= {f"jit.{name}": getattr(tensorlift.jit, name) for name in tensorlift.jit.__all__}
ERRORS = {
    name: value
    for name, value in PUBLIC.items()
    if inspect.isclass(value) and issubclass(value, Exception)
}
CALLABLES = {name: value for name, value in PUBLIC.items() if callable(value)}
NOT_CONSTRUCTED_BY_USERS = {"Patch", "WeightStream"}
PYTHON_PAGE = manual.ROOT / "docs" / "python.md"


def is_stub(node):
    if isinstance(node, ast.ClassDef):
        return all(map(is_stub, node.body))
    return isinstance(node, ast.FunctionDef) and ast.unparse(node.body) == "..."


@pytest.fixture(scope="module")
def documented():
    """The stubs, as Python objects. Those under the heading "jit.load" are `jit`'s."""
    stubs = {}
    for page in manual.PAGES:
        for block in manual.blocks(page):
            nodes = ast.parse(block.text).body if block.language == "python" else []
            for node in filter(is_stub, nodes):
                name = f"jit.{node.name}" if block.heading.startswith("jit.") else node.name
                assert name not in stubs, f"{name} has a second signature in {page.name}"
                scope = {"pickle": pickle}
                exec(ast.unparse(node), scope)
                stubs[name] = scope[node.name]
    return stubs


def signature(function):
    """The names, kinds and defaults of the parameters. The manual gives types in words."""
    if isinstance(function, property):
        return "a property"
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def methods(cls):
    names = [name for name in dir(cls) if not name.startswith("_")]
    if cls.__name__ not in NOT_CONSTRUCTED_BY_USERS:
        names.append("__init__")
    return {name: signature(getattr(cls, name)) for name in names}


def test_the_stubs_are_those_of_the_public_names(documented):
    assert documented.keys() == CALLABLES.keys() - ERRORS.keys()


@pytest.mark.parametrize("name", sorted(CALLABLES.keys() - ERRORS.keys()))
def test_a_signature_is_the_codes(name, documented):
    describe = methods if inspect.isclass(CALLABLES[name]) else signature
    assert describe(documented[name]) == describe(CALLABLES[name])


def test_the_table_of_errors_has_each_with_its_other_bases():
    rows = dict(re.findall(r"^\| `(\w*Error)` \|.*\|(.*)\|$", manual.prose(PYTHON_PAGE), re.M))
    assert rows.keys() == ERRORS.keys()
    for name, error in ERRORS.items():
        for base in set(error.__bases__) - set(ERRORS.values()):
            assert f"{base.__name__}`" in rows[name]


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - CALLABLES.keys()))
def test_any_other_name_is_mentioned(name):
    assert f"`tensorlift.{name}" in manual.prose(PYTHON_PAGE)
