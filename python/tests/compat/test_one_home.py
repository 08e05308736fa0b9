"""No private name of torch is used outside `_compat`."""

import ast
import re
from pathlib import Path

import pytest

import tensorlift

PACKAGE = Path(tensorlift.__file__).parent
# The standard library's, s3fs's, and one that a subclass inherits from the package itself.
NOT_TORCHS = {
    "_getframe",
    "_inverted_registry",
    "_bootstrap_inner",
    "_compat_pickle",
    "_thread",
    "_is_owned",
    "_replace",
    "_call_s3",
    "_open_reader",
}


def private_names(source):
    """Those that the code reaches for, and does not itself define."""
    tree, used, defined = ast.parse(source), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if is_own and isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for path in (getattr(node, "module", ""), *(alias.name for alias in node.names)):
                used.update(path.split("."))
        elif isinstance(node, ast.Call) and re.search(r"attr$|wrap$|set$", ast.unparse(node.func)):
            used.update(arg.value for arg in node.args if isinstance(arg, ast.Constant))
    return {name for name in used - defined - NOT_TORCHS if re.fullmatch(r"_[^_].*", str(name))}


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.thing()",
        "from torch.jit._C import thing",
        "from torch import _C",
        "getattr(torch, '_C', None)",
        "edits.wrap(torch, '_C', wrapper)",
        "tensor._C = 1",
    ],
)
def test_the_search_finds_each_way_to_use_one(line):
    assert private_names(line) == {"_C"}


def test_the_rest_of_the_package_uses_none():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_compat"]
    found = {path.name: names for path in paths if (names := private_names(path.read_text()))}
    assert len(paths) > 50
    assert found == {}
