"""Reads the manual's pages, and runs the terminal sessions that they show.

An example is a `python` block whose first line names its file, as in `# fill.py`. A `console` block
holds commands, each after `$ `, with what each prints. There, `...` is any text within a line.
"""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
_TIMEOUT_SECONDS = 300  # A first run also builds the test device, or downloads a model.


@dataclasses.dataclass(frozen=True)
class Block:
    heading: str
    language: str
    text: str


@dataclasses.dataclass(frozen=True)
class Command:
    arguments: list[str]
    output: str


def prose(page):
    """The page without its code blocks."""
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def headings(page):
    return _HEADING.findall(prose(page))


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(_HEADING.findall(_FENCED.sub("", text[: found.start()]))[-1], *found.groups())
        for found in _FENCED.finditer(text)
    ]


def file_name(block):
    """That of an example, or None for any other block."""
    found = re.match(r"# (\w+\.py)\n", block.text)
    return found[1] if found and block.language == "python" else None


def commands(block):
    parts = re.split(r"^\$ (.*)\n", block.text, flags=re.MULTILINE)[1:]
    return [
        Command(shlex.split(line), output)
        for line, output in zip(parts[::2], parts[1::2], strict=True)
    ]


def _find(program):
    """The test's own Python, and the commands of its environment before any others."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    found = sys.executable if program == "python" else shutil.which(program, path=path)
    assert found, f"the command {program!r} is not installed"
    return found


def follow(page, heading, folder, environment=os.environ):
    """Does what a reader of the section does: saves its examples, and types its commands."""
    saved, typed = set(), set()
    for block in blocks(page):
        if block.heading != heading:
            continue
        if block.language != "console":
            assert file_name(block), f"this block names no file, so it cannot run:\n{block.text}"
            (folder / file_name(block)).write_text(block.text, encoding="utf-8")
            saved.add(file_name(block))
            continue
        for command in commands(block):
            program, *arguments = command.arguments
            result = subprocess.run(
                [_find(program), *arguments],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_SECONDS,
            )
            assert result.returncode == 0, result.stderr
            pattern = ".*".join(map(re.escape, command.output.split("...")))
            assert re.fullmatch(pattern, result.stdout), (
                f"{shlex.join(command.arguments)} printed:\n{result.stdout}"
                f"but {page.name} shows:\n{command.output}"
            )
            typed.update(arguments)
    assert saved, f"{page.name} has no example under {heading!r}"
    assert saved <= typed, f"no command runs {saved - typed}"
