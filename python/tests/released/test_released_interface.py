"""Nothing that a release offered to programs is gone. scripts/record-release makes the records."""

import pytest
import released_interface as interface
from released_headers import false_claims
from released_interface import CHECKOUT, COMMAND, RELEASES, breaks, record_of
from support.system import needs

pytestmark = needs("linux")
INCLUDE = CHECKOUT / "include"
DESCRIBERS = {
    "python": interface.describe_python,
    "flags": lambda _scratch: interface.describe_flags(COMMAND),
    "json": lambda scratch: interface.describe_json(COMMAND, scratch),
    "symbols": lambda _scratch: interface.describe_symbols(CHECKOUT / "build/prefix"),
    "umbrella": lambda _scratch: interface.describe_umbrella(INCLUDE),
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def test_the_first_release_is_on_record():
    assert "4e5fb07" in [release.name for release in RELEASES]


@each_release
@pytest.mark.parametrize("section", DESCRIBERS)
def test_all_that_was_released_is_still_there(release, section, tmp_path):
    found = breaks(section, record_of(release)[section], DESCRIBERS[section](tmp_path))
    assert not found, "\n".join([f"this breaks programs written for {release.name}:", *found])


@each_release
@pytest.mark.parametrize("language", ["c", "cpp"])
def test_the_headers_still_serve_released_programs(release, language, tmp_path):
    claims = (release / f"{language}.txt").read_text().splitlines()
    false, said = false_claims(language, claims, INCLUDE, tmp_path)
    assert not said, "\n".join([f"this held in {release.name}:", *false, "", said])


@pytest.mark.parametrize(
    ("today", "complaint"),
    [
        ("(f, to=None, *, pin=False, **rest)", None),
        ("(f, to=None, new=1, *, newer=2, pin=False, **rest)", None),
        ("(f=None, to=None, pin=False, **rest)", None),
        ("(f, to=None, **rest)", "pin is gone"),
        ("(f, to=None, *, pin=False)", "** is gone"),
        ("(f, where=None, *, pin=False, **rest)", "to is gone"),
        ("(f, new=1, to=None, *, pin=False, **rest)", "to is no longer at position 1"),
        ("(f, *, to=None, pin=False, **rest)", "to is no longer at position 1"),
        ("(f, /, to=None, *, pin=False, **rest)", "f is no longer a keyword"),
        ("(f, to, *, pin=False, **rest)", "to is now required"),
        ("(f, to=None, *, pin=True, **rest)", "pin defaults to True, not False"),
        ("(f, to=None, *, pin=False, new, **rest)", "new is new and required"),
    ],
)
def test_a_signature_may_only_grow(today, complaint):
    found = breaks("python", {"move": "(f, to=None, *, pin=False, **rest)"}, {"move": today})
    assert found == ([f"move: {complaint}"] if complaint else [])


@pytest.mark.parametrize(
    ("section", "name", "doctored", "complaint"),
    [
        ("python", "unload", "()", "is gone"),
        ("python", "patch().undo", "attribute", "was attribute, is ()"),
        ("python", "LimitError", ["Error", "KeyError"], "has lost 'KeyError'"),
        ("flags", "tensorlift load --fast", ["optional"], "is gone"),
        ("flags", "tensorlift load --dtype", ["float32", "int3"], "has lost 'int3'"),
        ("flags", "tensorlift load --compare", ["takes a value"], "has lost 'takes a value'"),
        ("flags", "tensorlift convert", "(FILE)", "OUT is new and required"),
        ("json", "inspect.tensors[].colour", "string", "is gone"),
        ("json", "inspect.tensors[].storage", "integer", "was integer, is integer|null"),
        ("symbols", "libtensorlift_c.so.1", ["tl_load", "tl_unload"], "has lost 'tl_unload'"),
        ("umbrella", "tensorlift.h", ["absent.h"], "has lost 'absent.h'"),
    ],
)
def test_a_doctored_record_is_not_met(section, name, doctored, complaint, tmp_path):
    today = DESCRIBERS[section](tmp_path)
    assert breaks(section, {name: doctored}, today) == [f"{name}: {complaint}"]


@pytest.mark.parametrize(
    ("language", "header", "true", "false"),
    [
        (
            "c",
            "c_api.h",
            "static_assert(FIELD(tl_buffer, handle, 0, uint64_t));",
            [
                "static_assert(TL_IO == 2);",
                "static_assert(SAME(tl_unload, void (void)));",
                "static_assert(SAME(tl_version, int (void)));",
                "static_assert(FIELD(tl_buffer, handle, 8, uint64_t));",
                "static_assert(FIELD(tl_buffer, handle, 0, int64_t));",
            ],
        ),
        (
            "cpp",
            "device.h",
            "static_assert(sizeof(Buffer{.handle = 0, .size_bytes = 0}));",
            [
                "static_assert(sizeof(Buffer{.size_bytes = 0, .handle = 0}));",
                "static_assert(SAME(Buffer::handle, int));",
                "static_assert(SAME(open_device(), std::shared_ptr<Device>));",
                "struct Mine : Device { Caps caps() override; };",
            ],
        ),
        (
            "cpp",
            "device.h",
            "DEFAULT(Buffer, handle, {0});",
            ["DEFAULT(Caps, caller_thread, {true});"],
        ),
    ],
    ids=["c", "cpp", "cpp-default"],
)
def test_doctored_claims_are_named(language, header, true, false, tmp_path):
    claims = [f"#include <tensorlift/{header}>", true, *false]
    assert false_claims(language, claims, INCLUDE, tmp_path)[0] == false
