"""Describes an interface, section by section, and says what a later one has broken.

A section maps a name to what callers may rely on. The same functions describe a release, for its
`interface.json`, and today's code.
"""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

import tensorlift

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
CHECKOUT = Path(__file__).resolve().parents[3]
COMMAND = Path(sysconfig.get_path("scripts")) / "tensorlift"

# Python calls these itself, so the names of their parameters are nobody's concern.
_PROTOCOLS = ("__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__contains__")
_JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}


def record_of(release):
    return json.loads((release / "interface.json").read_text())


def run(*command, **options):
    """What a command that must succeed prints."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, f"{' '.join(map(str, command))}: {done.stderr}"
    return done.stdout


def describe_python(scratch):
    """A function is its signature, and an error its bases."""
    found = _describe_module(tensorlift)
    torch.save({"w": torch.ones(2)}, scratch / "python.pt")
    with tensorlift.safe_open(scratch / "python.pt", "dlpack") as file, tensorlift.patch() as patch:
        found |= _describe_object("safe_open()", file)
        found |= _describe_object("safe_open().get_slice()", file.get_slice("w"))
        found |= _describe_object(
            "safe_open(framework='dlpack').get_tensor()", file.get_tensor("w")
        )
        found |= _describe_object("patch()", patch)
    return found


def _describe_module(module, prefix=""):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            found |= _describe_module(value, f"{prefix}{name}.")
        elif inspect.isclass(value) and issubclass(value, BaseException):
            bases = value.__mro__[1 : value.__mro__.index(Exception)]
            found[prefix + name] = [base.__name__ for base in bases if base.__name__[0] != "_"]
        elif value is tensorlift.Patch:  # Only `patch` makes one.
            found[prefix + name] = "class"
        else:
            found[prefix + name] = _signature(value) if callable(value) else "attribute"
    return found


def _describe_object(subject, value):
    found = {}
    for name in dir(value):
        if name in _PROTOCOLS:
            found[f"{subject}.{name}"] = "method"
        elif not name.startswith("_") or name.startswith("__dlpack"):
            member = getattr(value, name)
            found[f"{subject}.{name}"] = _signature(member) if callable(member) else "attribute"
    return found


def _signature(function):
    """Without annotations, and with a module that is a default given by its name."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r"<module '([\w.]+)'[^>]*>", r"\1", str(bare))


def describe_flags(command):
    """From the help texts. A subcommand is its operands, and a flag is a list of its traits."""
    module_help = run(sys.executable, "-m", "tensorlift", "--help")
    found = _flags_in("python -m tensorlift", module_help)
    main_help = run(command, "--help")
    found |= _flags_in("tensorlift", main_help)
    for name in re.findall(r"^  (\w[\w-]*)", re.split(r"(?i)subcommands:", main_help)[1], re.M):
        text = run(command, name, "--help")
        operands = re.findall(r"^  (\w+) [A-Z]+\b(\S* REQUIRED)?", text, re.M)
        spelled = (operand if required else f"{operand}=None" for operand, required in operands)
        found[f"tensorlift {name}"] = f"({', '.join(spelled)})"
        found |= _flags_in(f"tensorlift {name}", text)
    return found


def _flags_in(subject, text):
    found = {}
    for names, rest in re.findall(r"^ {2,10}(-[\w-]+(?:, *-[\w-]+)*)((?: \S+)*)", text, re.M):
        words = rest.split()
        traits = ["takes a value" if words else "takes no value"]
        traits += ["optional"] * ("REQUIRED" not in words) + ["repeatable"] * ("..." in words)
        traits += [choice for group in re.findall("{(.*)}", rest) for choice in group.split(",")]
        found |= {f"{subject} {name}": traits for name in re.split(", *", names)}
    return found


def describe_json(command, scratch):
    """Each field is the JSON types that it was seen with, such as "integer|null"."""
    file = scratch / "json.pt"
    torch.save({"model": {"w": torch.ones(2)}, "no_storage": torch.ones(2, device="meta")}, file)
    operands = {
        "inspect": [file],
        "load": [file],
        "verify": [file],
        "convert": [file, scratch / "json.safetensors", "--key", "model"],
        "devices": [],
    }
    no_cuda = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}  # So that one back end is unavailable.
    types = {}
    for name, words in operands.items():
        report = json.loads(run(command, name, *words, "--json", env=no_cuda))
        for path, kind in _fields(name, report):
            types.setdefault(path, set()).add(kind)
    return {path: "|".join(sorted(kinds)) for path, kinds in types.items()}


def _fields(path, value):
    yield path, _JSON_TYPES[type(value)]
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)


def describe_symbols(prefix):
    """The C library's name for the dynamic loader, and what it exports."""
    library = next(prefix.glob("lib*/libtensorlift_c.so"), None)
    assert library is not None, f"there is no C library in {prefix}; scripts/test installs it"
    (soname,) = re.findall(r"SONAME +(\S+)", run("objdump", "--private-headers", library))
    rows = run("nm", "--dynamic", "--defined-only", library).splitlines()
    return {soname: [row.split()[-1] for row in rows]}


def describe_umbrella(include):
    """The headers that come with the one that stands for all."""
    rule = run("c++", "-std=c++20", "-MM", f"-I{include}", include / "tensorlift/tensorlift.h")
    return {"tensorlift.h": sorted(set(re.findall(r"/tensorlift/(\w+\.h)\b", rule)))}


def breaks(section, released, today):
    """One line for each thing in a section that a program written for `released` would miss."""
    found = []
    for name, old in released.items():
        new = today.get(name)
        if new is None:
            problems = ["is gone"]
        elif section == "json":
            problems = [f"was {old}, is {new}"] * (not {*new.split("|")} <= {*old.split("|")})
        elif isinstance(old, list) and isinstance(new, list):
            problems = [f"has lost {item!r}" for item in old if item not in new]
        elif old[0] == new[0] == "(":
            problems = _signature_breaks(_parameters(old), _parameters(new))
        else:
            problems = [f"was {old}, is {new}"] * (old != new)
        found += [f"{name}: {problem}" for problem in problems]
    return found


class _Parameter(NamedTuple):
    position: int | None  # None if it is keyword-only.
    is_keyword: bool
    default: str | None  # None if it is required.


def _parameters(signature):
    """By name. `*args` and `**kwargs` are named by their stars alone."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = {}
    for position, (each, default) in enumerate(zip(positional, defaults, strict=True)):
        found[each.arg] = _Parameter(position, each in given.args, default and ast.unparse(default))
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found[each.arg] = _Parameter(None, True, default and ast.unparse(default))
    if given.vararg:
        found["*"] = _Parameter(len(positional), False, "()")
    if given.kwarg:
        found["**"] = _Parameter(None, False, "{}")
    return found


def _signature_breaks(released, today):
    for name, old in released.items():
        new = today.get(name)
        if new is None:
            yield f"{name} is gone"
        elif old.position not in (None, new.position):
            yield f"{name} is no longer at position {old.position}"
        elif old.is_keyword and not new.is_keyword:
            yield f"{name} is no longer a keyword"
        elif old.default is not None and new.default is None:
            yield f"{name} is now required"
        elif old.default not in (None, new.default):
            yield f"{name} defaults to {new.default}, not {old.default}"
    for name, new in today.items():
        if name not in released and new.default is None:
            yield f"{name} is new and required"
