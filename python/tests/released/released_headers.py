"""Turns C and C++ headers into claims, and checks claims against other headers.

A claim is one line of code that compiles, and holds, as long as callers keep working. They are made
from clang's syntax tree. The compiler cannot tell two parameters of one type apart, or see the
value of a default argument: neither is claimed.
"""

import json
import re
import subprocess

from released_interface import run

_COMPILERS = {"c": ("cc", "-xc", "-std=c11"), "cpp": ("c++", "-xc++", "-std=c++20")}
_PRELUDES = {
    "c": """
        #include <stddef.h>
        #include <stdio.h>
        #define SAME(a, b) __builtin_types_compatible_p(__typeof__(a), b)
        #define FIELD(s, name, at, type) (offsetof(s, name) == at && SAME(((s*)0)->name, type))
        #define static_assert(claim) _Static_assert(claim, #claim)
    """,
    "cpp": """
        #include <cstdio>
        #include <type_traits>
        namespace tensorlift {}
        using namespace tensorlift;
        template <class T> T&& a();
        #define SAME(expression, ...) std::is_same_v<decltype(expression), __VA_ARGS__>
        #define JOIN(a, b) a##b
        #define NAME(line) JOIN(default_, line)
        #define DEFAULT(s, name, ...) bool NAME(__LINE__) = s{}.name == decltype(s::name) \\
            __VA_ARGS__ || !std::printf("claims:%d: error: another default\\n", __LINE__)
    """,
}
_TRAITS = (
    "is_default_constructible",
    "is_copy_constructible",
    "is_copy_assignable",
    "has_virtual_destructor",
)


def _build_and_run(language, lines, include, scratch):
    """What the compiler says if it fails, and else what the program prints."""
    source = "\n".join([_PRELUDES[language], '#line 1 "claims"', *lines, ""])
    # No function of the library is called, though a default may hold the address of one.
    unlinked = ("-no-pie", "-Wl,--unresolved-symbols=ignore-all")
    command = [*_COMPILERS[language], "-w", f"-I{include}", *unlinked, "-o", "claims.out", "-"]
    done = subprocess.run(
        command, input=source, cwd=scratch, capture_output=True, text=True, timeout=120
    )
    return done.stderr if done.returncode else run(scratch / "claims.out")


def false_claims(language, claims, include, scratch):
    """The claims that the headers in `include` do not bear out, and the compiler's words."""
    said = _build_and_run(language, [*claims, "int main(void) {}"], include, scratch)
    numbers = {int(number) for number in re.findall(r"^claims:(\d+):", said, re.M)}
    return [claim for number, claim in enumerate(claims, 1) if number in numbers], said


def _evaluate(language, includes, expressions, include, scratch):
    prints = [f'printf("%lld\\n", (long long)({each}));' for each in expressions]
    said = _build_and_run(language, [*includes, "int main(void) {", *prints, "}"], include, scratch)
    assert re.fullmatch(r"[-\d\n]*", said), said
    return said.split()


def _fill_in(language, claims, include, scratch):
    """Puts the value of each `expression` in its place, and drops the traits that are false."""
    includes = [claim for claim in claims if claim.startswith("#include")]
    expressions = re.findall("`(.*?)`", "\n".join(claims))
    values = _evaluate(language, includes, expressions, include, scratch)
    value_of = dict(zip(expressions, values, strict=True))
    filled = [re.sub("`(.*?)`", lambda match: value_of[match[1]], claim) for claim in claims]
    return [claim.removeprefix("if 1: ") for claim in filled if not claim.startswith("if 0: ")]


def _children(node, *kinds):
    return [child for child in node.get("inner", []) if child.get("kind") in kinds]


def _type(node):
    return node["type"]["qualType"].replace("tensorlift::", "")


def c_claims(include, scratch):
    header = include / "tensorlift/c_api.h"
    tree = json.loads(run("clang", "-fsyntax-only", "-Xclang", "-ast-dump=json", header))
    ours = [node for node in tree["inner"] if node.get("name", "").startswith("tl_")]
    embedded = {_type(field) for node in ours for field in _children(node, "FieldDecl")}
    claims = []
    for name in re.findall(r"^#define (TL_\w+) +\S", header.read_text(), re.M):
        claims.append(f"{name} {'>=' if name == 'TL_API_VERSION' else '=='} `{name}`")
    for enum in _children(tree, "EnumDecl"):
        names = [constant["name"] for constant in _children(enum, "EnumConstantDecl")]
        claims += [f"{name} == `{name}`" for name in names if name.startswith("TL_")]
    for node in ours:
        name = node["name"]
        if node["kind"] in ("FunctionDecl", "TypedefDecl"):
            claims.append(f"SAME({name}, {_type(node)})")
        elif fields := _children(node, "FieldDecl"):
            # A struct may grow at its end, unless another holds it.
            claims.append(f"sizeof({name}) {'==' if name in embedded else '>='} `sizeof({name})`")
            for field in fields:
                place = f"{name}, {field['name']}"
                claims.append(f"FIELD({place}, `offsetof({place})`, {_type(field)})")
    lines = ["#include <tensorlift/c_api.h>", *(f"static_assert({claim});" for claim in claims)]
    return _fill_in("c", lines, include, scratch)


def cpp_claims(include, scratch):
    """Each header comes after those it needs, and before the claims that it must bear out."""
    headers = sorted(path for path in include.glob("tensorlift/*.h") if path.name != "c_api.h")
    needs = {
        path: len(run("c++", "-std=c++20", "-MM", f"-I{include}", path).split(".h"))
        for path in headers
    }
    lines = []
    for header in sorted(headers, key=needs.get):
        lines.append(f"#include <tensorlift/{header.name}>")
        for node in _declared_in(header, include):
            lines += _declaration_claims(node, header.read_bytes())
    return _fill_in("cpp", lines, include, scratch)


def _declared_in(header, include):
    dump = ("-fsyntax-only", "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=tensorlift")
    text = run("clang++", "-xc++", "-std=c++20", f"-I{include}", *dump, header)
    for tree in map(json.loads, re.findall(r"^{$.*?^}$", text, re.M | re.S)):
        if tree["kind"] == "NamespaceDecl" and tree["loc"].get("file") == str(header):
            yield from tree["inner"]


def _declaration_claims(node, source):
    name = node["name"]
    match node["kind"]:
        case "FunctionDecl":
            return _call_claims(name, node)
        case "TypeAliasDecl":
            return [f"static_assert(std::is_same_v<{name}, {_type(node)}>);"]
        case "VarDecl":
            return [f"static_assert({name} == `{name}`);"]
        case "EnumDecl":
            values = [
                f"int({name}::{each['name']})" for each in _children(node, "EnumConstantDecl")
            ]
            return [f"static_assert({value} == `{value}`);" for value in values]
        case "CXXRecordDecl":
            return list(_class_claims(node, source)) if node.get("completeDefinition") else []
    raise NotImplementedError(f"no claims can be made yet of {name}, a {node['kind']}")


def _argument_lists(function):
    """The parameters' types: without those that have defaults, then with one more at a time."""
    parameters = _children(function, "ParmVarDecl")
    required = sum("init" not in parameter for parameter in parameters)
    return [list(map(_type, parameters[:count])) for count in range(required, len(parameters) + 1)]


def _values(types):
    return ", ".join(f"a<{each}>()" for each in types)


def _call_claims(callee, function):
    result = _type(function).partition("(")[0].strip()
    calls = [f"{callee}({_values(types)})" for types in _argument_lists(function)]
    return [f"static_assert(SAME({call}, {result}));" for call in calls]


def _public_members(node):
    is_public = node["tagUsed"] == "struct"
    for member in node["inner"]:
        if member["kind"] == "AccessSpecDecl":
            is_public = member["access"] == "public"
        elif is_public and not member.get("isImplicit") and not member.get("explicitlyDeleted"):
            yield member


def _class_claims(node, source):
    name, members = node["name"], {"inner": list(_public_members(node))}
    for trait in _TRAITS:
        yield f"if `std::{trait}_v<{name}>`: static_assert(std::{trait}_v<{name}>);"
    for base in node.get("bases", []):
        yield f"static_assert(std::is_convertible_v<{name}*, {_type(base)}*>);"

    fields = _children(members, "FieldDecl")
    for field in fields:
        yield f"static_assert(SAME({name}::{field['name']}, {_type(field)}));"
        yield from _default_claims(name, field, source)
    if fields and node["definitionData"].get("isAggregate"):
        designated = ", ".join(f".{field['name']} = a<{_type(field)}>()" for field in fields)
        yield f"static_assert(sizeof({name}{{{designated}}}));"
        yield f"static_assert(sizeof({name}{{{_values(map(_type, fields))}}}));"

    methods = _children(members, "CXXMethodDecl")
    for method in methods:
        const = "const " * (") const" in _type(method))
        owner = f"{name}::" if method.get("storageClass") == "static" else f"a<{const}{name}&>()."
        yield from _call_claims(owner + method["name"], method)

    made = name
    if virtual := [method for method in methods if method.get("virtual")]:
        made = f"Least{name}"
        pure = " ".join(_override(method) for method in virtual if method.get("pure"))
        yield f"struct {made} : {name} {{ using {name}::{name}; {pure} }};"
        yield f"static_assert(!std::is_abstract_v<{made}>);"
        for method in virtual:
            if not method.get("pure"):
                yield f"struct {name}_{method['name']} : {name} {{ {_override(method)} }};"
    for constructor in _children(members, "CXXConstructorDecl"):
        for types in _argument_lists(constructor):
            yield f"static_assert(std::is_constructible_v<{', '.join([made, *types])}>);"
            if len(types) == 1 and not virtual:
                implicit = f"std::is_convertible_v<{types[0]}, {made}>"
                yield f"if `{implicit}`: static_assert({implicit});"


def _override(method):
    return _type(method).replace("(", f"{method['name']}(", 1) + " override;"


def _default_claims(owner, field, source):
    """Functions, and the library's own structs, have no `==`."""
    plain = field["type"].get("desugaredQualType", field["type"]["qualType"])
    is_comparable = not re.match(r"std::function|tensorlift::(?!DType)", plain)
    if field.get("hasInClassInitializer") and is_comparable:
        start, end = field["loc"], field["range"]["end"]
        text = source[start["offset"] + start["tokLen"] : end["offset"] + end["tokLen"]].decode()
        yield f"DEFAULT({owner}, {field['name']}, {{{text.strip(' ={}')}}});"
