"""A tree: a set of files by path. Listing one on disk, and deciding what is left out before anything is read."""

import hashlib
import os
import stat
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from sprag.core.effects import Change, Entry
from sprag.util.paths import BUILD_OUTPUT, CACHES, NOT_SOURCE
from sprag.util.programs import trusted_program
from sprag.util.text import batched

Tree = dict[str, Entry]
# Mode, size, time of last change and inode. A file whose stamp is the same hasn't changed.
Stamp = tuple[int, int, int, int]

_CLOCK_TICK = 10_000_000
LARGEST_COPY = 20_000_000
MOST_FILES = 300_000
MOST_NEW_BYTES = 1_000_000_000


class Blobs(Protocol):
    """Where the contents of a tree's entries can be read."""

    def contents(self, entries: Sequence[Entry | None]) -> Iterator[bytes]:
        """Each entry's bytes, read as they are asked for; none for a folder, or for what is absent or wasn't copied."""


def blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def read_entry(path: Path, mode: int) -> tuple[Entry, bytes]:
    """A file or link as an entry, with its bytes."""
    data = os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else path.read_bytes()
    return Entry(mode, blob_id(data)), data


def advance(tree: Tree, changes: Iterable[Change], folder: str = ".") -> None:
    """Make changes to a tree in memory. `folder` is where in the tree their paths start."""
    for change in changes:
        name = os.path.normpath(os.path.join(folder, change.name))
        if change.after:
            tree[name] = change.after
        else:
            tree.pop(name, None)


def large_entry(status: os.stat_result) -> Entry:
    """A file that isn't copied with each checkpoint."""
    return Entry(status.st_mode, skipped=f"{status.st_size}@{status.st_mtime_ns}")


def within(tree: Tree, folder: str) -> Tree:
    """The part of a tree that is in a folder, with paths relative to it."""
    prefix = "" if folder == "." else f"{folder}/"
    return {name.removeprefix(prefix): entry for name, entry in tree.items() if name.startswith(prefix)}


def changes_between(before: Tree, after: Tree) -> list[Change]:
    names = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return [Change.of(name, before.get(name), after.get(name)) for name in names]


def with_contents(changes: Sequence[Change], blobs: Blobs) -> Iterator[tuple[Change, bytes, bytes]]:
    """Each change with its bytes before and after. Only one change's are in memory at a time."""
    contents = iter(blobs.contents([side for change in changes for side in (change.before, change.after)]))
    return zip(changes, contents, contents, strict=True)


class Scanner:
    """Lists a folder. `is_left_out(path, only_if_ignored)` says whether a dependency or build folder may be skipped."""

    def __init__(self, root: Path, is_left_out: Callable[[str, bool], bool]) -> None:
        self._root = root
        self._is_left_out = is_left_out
        # Decisions last for the run, so that a change to .gitignore can't make old files look new.
        self._decided: dict[str, bool] = {}
        self.oversized: set[str] = set()
        self.pinned: set[str] = set()
        # Names of dependency and build folders that are entered all the same.
        self.wanted: set[str] = set()

    def scan(self, known: Mapping[str, Stamp]) -> tuple[dict[str, Stamp], set[str]]:
        """Each path's stamp, and the folders among them that were not entered."""
        stamps: dict[str, Stamp] = {}
        skipped: set[str] = set()
        pending = [""]
        while pending:
            folder = pending.pop()
            try:
                self._list(folder, stamps, skipped, pending)
            except (PermissionError, FileNotFoundError, NotADirectoryError):
                skipped.add(folder.rstrip("/"))
        for name in self.pinned - stamps.keys():
            path = self._root / name
            if os.path.isfile(path) and path.resolve() == path and ".git" not in path.parts[len(self._root.parts) :]:
                status = path.stat()
                stamps[name] = (status.st_mode, status.st_size, status.st_ctime_ns, status.st_ino)
        if biggest := self._too_much(stamps, known):
            self.oversized.add(biggest)
            return self.scan(known)
        return stamps, skipped

    def _list(self, prefix: str, stamps: dict[str, Stamp], skipped: set[str], pending: list[str]) -> None:
        descriptor = os.open(f"{self._root}/{prefix}".rstrip("/"), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            names = os.listdir(descriptor)
            if prefix and "pyvenv.cfg" in names and self._skips(prefix[:-1], "site-packages"):
                skipped.add(prefix[:-1])
                return
            # This loop is the cost of a checkpoint, so all that is rare stays out of it.
            lstat = os.lstat
            for name in names:
                try:
                    status = lstat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    continue
                mode = status.st_mode
                if mode & 0o170000 == stat.S_IFREG and name != ".git":
                    stamps[prefix + name] = (mode, status.st_size, status.st_ctime_ns, status.st_ino)
                else:
                    self._other(prefix + name, name, status, stamps, skipped, pending)
        finally:
            os.close(descriptor)

    def _other(
        self,
        path: str,
        name: str,
        status: os.stat_result,
        stamps: dict[str, Stamp],
        skipped: set[str],
        pending: list[str],
    ) -> None:
        mode = status.st_mode
        if name == ".git":
            if not stat.S_ISDIR(mode) or os.path.exists(self._root / path / "HEAD"):
                stamps[path] = (stat.S_IFDIR, 0, 0, 0)
                skipped.add(path)
        elif stat.S_ISLNK(mode):
            stamps[path] = (mode, status.st_size, status.st_ctime_ns, status.st_ino)
        elif stat.S_ISDIR(mode) and name not in CACHES:
            stamps[path] = (mode, 0, 0, 0)
            if path in self.oversized or (name in NOT_SOURCE and self._skips(path, name)):
                skipped.add(path)
            else:
                pending.append(path + "/")

    def _skips(self, path: str, name: str) -> bool:
        if path.rpartition("/")[2] in self.wanted or (self.wanted & NOT_SOURCE).intersection(path.split("/")):
            return False
        if path not in self._decided:
            # A folder that is called venv but has no pyvenv.cfg may be a package.
            self._decided[path] = self._is_left_out(path, name in BUILD_OUTPUT or name == "venv")
        return self._decided[path]

    def _too_much(self, stamps: Mapping[str, Stamp], known: Mapping[str, Stamp]) -> str | None:
        """The top-level folder or file to leave out, if there are too many files or too many new bytes."""
        weights: Counter[str] = Counter()
        if len(stamps) > MOST_FILES:
            weights.update(path.partition("/")[0] for path in stamps.keys() - self.pinned if "/" in path)
        elif stamps.keys() != known.keys():
            for path in stamps.keys() - known.keys() - self.oversized - self.pinned:
                weights[path.partition("/")[0]] += stamps[path][1] if stamps[path][1] <= LARGEST_COPY else 0
            if weights.total() <= MOST_NEW_BYTES:
                return None
        return weights.most_common(1)[0][0] if weights else None


def born_before(root: Path, names: Sequence[str], moment: int) -> set[str]:
    """Those of the files that existed, under whatever name, before a time in nanoseconds."""
    old = []
    for name in names:
        with suppress(OSError):
            if (root / name).lstat().st_mtime_ns < moment - _CLOCK_TICK:
                old.append(name)
    # Unpacking an archive also gives old times of modification. Python can't read a time of birth on Linux.
    program, found = trusted_program("stat", root) or "stat", set[str]()
    for batch in batched(old, 500):
        command = [program, *(["-c", "%.9W"] if sys.platform == "linux" else ["-f", "%FB"]), "--", *batch]
        births = subprocess.run(command, cwd=root, capture_output=True, env={"LC_ALL": "C"}).stdout.split()
        births = births if len(births) == len(batch) else [b"0"] * len(batch)
        found |= {name for name, birth in zip(batch, births, strict=True) if float(birth) * 1e9 < moment - _CLOCK_TICK}
    return found
