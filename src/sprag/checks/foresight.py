"""Foreseeing, from a call's arguments alone, what it would do to files."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from sprag.checks.patterns import Files
from sprag.core.effects import Effect, FileEffect
from sprag.errors import ToolError
from sprag.shell.files import written_files
from sprag.util.edits import replace_text
from sprag.util.text import as_text

Reader = Callable[[str], str | None]


def foreseen(effect: Effect, workspace: Path, read: Reader | None = None) -> Effect:
    """Add the files that the call would change. `read` gives a file's present text, where there is one to read."""
    files = []
    for name, before, after in _written(effect, workspace, read):
        path = os.path.relpath(os.path.realpath(workspace / name.replace("\0", "")), workspace)
        files.append(FileEffect(path, before, after))
    return replace(effect, files=files, paths=[file.path for file in files] or effect.paths)


def _written(effect: Effect, workspace: Path, read: Reader | None) -> Iterator[tuple[str, str | None, str | None]]:
    edit = effect.edit
    if edit is None:
        for name, before, after in dict.fromkeys(written_files(effect.command)):
            names = _files_at(workspace, name.replace("\0", "")) if read and after is None else []
            yield from ((each, before, after) for each in names or [name])
    elif read is None:
        yield edit.path, edit.old, edit.new
    elif edit.old is None:
        yield edit.path, read(edit.path), edit.new
    else:
        before = read(edit.path)
        with suppress(ToolError):
            yield edit.path, before, replace_text(before or "", edit.old, edit.new, everywhere=edit.everywhere)[0]


def _files_at(workspace: Path, pattern: str) -> list[str]:
    """What `rm -r` would find there today."""
    names = glob.iglob(pattern + "/**", root_dir=workspace, recursive=True)
    inside = chain(glob.iglob(pattern, root_dir=workspace, recursive=True), names)
    return [
        name for name in dict.fromkeys(map(os.path.normpath, islice(inside, 5000))) if not (workspace / name).is_dir()
    ]


def reader(workspace: Path) -> Reader:
    def read(path: str) -> str | None:
        return as_text((workspace / path).read_bytes()) if os.path.isfile(workspace / path) else None

    return read


def rebased(effect: Effect, prefix: str) -> Effect:
    """The effect as seen from a folder above the workspace, less what is outside it. `prefix` leads back down."""

    def seen(path: str) -> str:
        return path if prefix == "." else os.path.normpath(f"{prefix}/{path}")

    def inner() -> list[FileEffect]:
        files = [replace(file, path=seen(file.path)) for file in effect.files] if prefix != "." else effect.files
        return [file for file in files if not file.path.startswith("../")]

    paths = effect.paths if prefix == "." else [seen(path) for path in effect.paths]
    return replace(effect, files=Files.of(effect.files).derived(prefix, inner), paths=paths)
