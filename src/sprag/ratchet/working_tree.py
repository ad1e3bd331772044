"""The files that some guards watch, as they are on disk and in commits. It asks git, so it needs no checkpoints."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path, PurePath

from sprag.checks.guard import Guard
from sprag.core.effects import FileEffect
from sprag.util.git import Repository
from sprag.util.paths import NOT_SOURCE, private_folder, project_root, replace_file
from sprag.util.text import as_text, short_hash

STATUS: tuple[str, ...] = ("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind")
STATUS += ("--untracked-files=all", "--no-renames", "--ignored=matching")
LARGEST_READ = 20_000_000
# For each path, the name of its copy, or None if there is no such file.
Copies = dict[str, str | None]


@dataclass(frozen=True)
class WorkingTree:
    """Paths are relative to `base`. A file's text is only a hash if it is binary, or if no guard reads it."""

    base: Path
    guards: Sequence[Guard]
    index: str = ""

    @cached_property
    def repository(self) -> Repository:
        return replace(Repository.at(project_root(self.base)), index=self.index)

    @cached_property
    def _named(self) -> set[str]:
        return {name for guard in self.guards for name in guard.folders}

    @cached_property
    def _prefix(self) -> str:
        return "" if self.base == self.repository.root else f"{self.base.relative_to(self.repository.root)}/"

    def watched(self, names: Iterable[str]) -> list[str]:
        """Those of these paths from the repository's root that a guard covers, as paths from the base."""
        paths = (name.removeprefix(self._prefix) for name in names if name and name.startswith(self._prefix))
        return [path for path in dict.fromkeys(paths) if any(guard.covers(path) for guard in self.guards)]

    def names_in(self, *arguments: str) -> list[str]:
        """The watched files of a git command that lists them."""
        return self.watched(os.fsdecode(self.repository.run(*arguments)).split("\0"))

    def status(self, listed: bytes | None = None, *, ignored: bool = True) -> tuple[str, list[str]]:
        """HEAD, and the files that may differ from it. An ignored file counts only if a guard names or protects it."""
        if not self.repository.folders:
            return "", self.watched(self._below(self._prefix))
        listed = listed or self.repository.run(*STATUS, *([] if ignored else ["--ignored=no"]))
        head, names = "", list[str]()
        for entry in filter(None, os.fsdecode(listed).split("\0")):
            if entry.startswith("# "):
                head = entry.split()[-1] if entry.startswith("# branch.oid ") and "(" not in entry else head
                continue
            name = entry.split(" ", {"1": 8, "u": 10}.get(entry[0], 1))[-1]
            if entry[0] != "!" or self._is_wanted(name):
                path = self.repository.root / name
                # A worktree has rules of its own. To git, no nested repository is part of the change.
                if not (os.path.isfile(path / ".git") or (not ignored and os.path.exists(path / ".git"))):
                    names += self._below(name) if path.is_dir() and not path.is_symlink() else [name]
        return head, self.watched(names)

    def _is_wanted(self, ignored: str) -> bool:
        path = ignored.removeprefix(self._prefix)
        is_protected = not path.endswith("/") and any(it.protects and it.covers(path) for it in self.guards)
        return is_protected or PurePath(path).name in self._named

    def _below(self, name: str) -> Iterator[str]:
        for folder, folders, files in os.walk(self.repository.root / name):
            folders[:] = [it for it in folders if it != ".git" and (it not in NOT_SOURCE or it in self._named)]
            yield from (os.path.relpath(f"{folder}/{it}", self.repository.root) for it in files if it != ".git")

    def _is_read(self, path: str) -> bool:
        return any(guard.looks_at == "texts" and guard.covers(path) for guard in self.guards)

    def _as_text(self, path: str, data: bytes) -> str:
        data = data.replace(b"\r\n", b"\n")
        return (
            as_text(data)
            if self._is_read(path) and b"\0" not in data[:8000]
            else f"\0{hashlib.sha256(data).hexdigest()}"
        )

    def _stat(self, path: str) -> os.stat_result | None:
        with suppress(OSError):
            found = (self.base / path).lstat()
            return found if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode) else None
        return None

    def on_disk(self, path: str) -> str | None:
        if (found := self._stat(path)) is None:
            return None
        if stat.S_ISLNK(found.st_mode):
            return self._as_text(path, os.fsencode(os.readlink(self.base / path)))
        if found.st_size > LARGEST_READ or not os.access(self.base / path, os.R_OK):
            return f"\0{found.st_size}@{found.st_mtime_ns}"
        return self._as_text(path, (self.base / path).read_bytes())

    def in_commit(self, commit: str, paths: Sequence[str]) -> dict[str, str | None]:
        """The texts that a commit has, or with an empty name, the index."""
        paths = [path for path in paths if "\n" not in path]
        names = "".join(f"{commit}:{self._prefix}{path}\n" for path in paths)
        found: dict[str, str | None] = dict.fromkeys(paths)
        headers = self.repository.ask("cat-file", "--batch-check", stdin=names).split("\n") if paths else []
        small: dict[str, list[str]] = {}
        for path, header in zip(paths, map(str.split, headers), strict=False):
            if header[1:2] == ["blob"] and header[-1].isdigit():
                found[path] = f"\0{header[0]}"
                small |= {path: header} if int(header[2]) <= LARGEST_READ else {}
        blobs = "".join(f"{header[0]}\n" for header in small.values()).encode()
        output = BytesIO(self.repository.run("cat-file", "--batch", stdin=blobs) if small else b"")
        for path, header in small.items():
            output.readline()
            found[path] = self._as_text(path, output.read(int(header[2]) + 1)[:-1])
        return found

    def copy(self, paths: Iterable[str], folder: Path) -> Copies:
        """Keep the files' texts in a folder. One that hasn't changed since its last copy isn't read again."""
        copies: Copies = {}
        for path in paths:
            found = self._stat(path)
            copies[path] = found and short_hash(
                repr((path, self._is_read(path), found.st_ino, found.st_size, found.st_ctime_ns))
            )
            if found and not (folder / str(copies[path])).exists():
                keep(self.on_disk(path) or "", folder, copies[path])
        return copies

    def changed(self, before: dict[str, str | None]) -> list[FileEffect]:
        """How the files on disk differ from these texts."""
        files = (FileEffect(path, text, self.on_disk(path)) for path, text in sorted(before.items()))
        return [file for file in files if file.before != file.after]

    def changed_since(
        self, commit: str, uncommitted: Iterable[str], earlier: dict[str, str | None] | None = None
    ) -> list[FileEffect]:
        """How the files on disk differ from a commit's, if there is one. `earlier` texts stand in for the commit's."""
        committed = self.names_in("diff", "--name-only", "-z", "--no-renames", commit, "--") if commit else []
        paths = list(dict.fromkeys([*committed, *uncommitted]))
        return self.changed((self.in_commit(commit, paths) if commit else dict.fromkeys(paths)) | (earlier or {}))


def keep(text: str | None, folder: Path, name: str | None = None) -> str | None:
    if text is None:
        return None
    name = name or short_hash(text)
    replace_file(private_folder(folder) / name, text.encode())
    return name


def texts_in(copies: Copies, folder: Path) -> dict[str, str | None]:
    return {path: name and (folder / name).read_bytes().decode() for path, name in copies.items()}
