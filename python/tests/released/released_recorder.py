"""The second half of scripts/record-release: records the package that is first on the path.

Its arguments are the prefix where the same build is installed, and the folder to make.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import released_headers as headers
import released_interface as interface
import torch
from released_samples import SAMPLES

import tensorlift


def _write_files(command, folder, scratch):
    folder.mkdir(parents=True)
    for name, sample in SAMPLES.items():
        if isinstance(sample.options, dict):
            tensorlift.save(sample.given(), folder / name, **sample.options)
        else:
            torch.save(sample.given(), scratch / "given.pt")
            output = folder / name.removesuffix(".index.json")
            interface.run(command, "convert", scratch / "given.pt", output, *sample.options)
    return {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in sorted(folder.iterdir())
    }


def _one_name_to_a_line(record):
    sections = []
    for title, section in record.items():
        rows = (f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in section.items())
        sections.append(f'  "{title}": {{\n' + ",\n".join(rows) + "\n  }")
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main(prefix, folder, scratch):
    assert prefix.parent in Path(tensorlift.__file__).parents, "this is not the released package"
    command, include = prefix / "bin/tensorlift", prefix / "include"
    record = {
        "python": interface.describe_python(scratch),
        "flags": interface.describe_flags(command),
        "json": interface.describe_json(command, scratch),
        "symbols": interface.describe_symbols(prefix),
        "umbrella": interface.describe_umbrella(include),
        "files": _write_files(command, folder / "files", scratch),
    }
    (folder / "interface.json").write_text(_one_name_to_a_line(record))
    for language, make in (("c", headers.c_claims), ("cpp", headers.cpp_claims)):
        claims = make(include, scratch)
        _, said = headers.false_claims(language, claims, include, scratch)
        assert not said, said
        (folder / f"{language}.txt").write_text("\n".join(claims) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(temporary))
