"""A tree: a set of files by path. Finding out what is on disk and what has changed, before anything is read."""

import ctypes
import hashlib
import os
import stat
import struct
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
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
# From <sys/inotify.h>.
READ, CHANGED = 0x1, 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
_UNMOUNTED, _OVERFLOW, _DONT_FOLLOW = 0x2000, 0x4000, 0x2000000
_EVENT = struct.Struct("iIII")
# On any other, such as NFS or a folder shared with a virtual machine, a file can change without this kernel's knowing.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "overlay", "zfs", "f2fs", "bcachefs"}


class Blobs(Protocol):
    """Where the contents of a tree's entries can be read."""

    def contents(self, entries: Sequence[Entry | None]) -> Iterator[bytes]:
        """Each entry's bytes, read as they are asked for; none for a folder, or for what is absent or wasn't copied."""


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_mode, status.st_size, status.st_ctime_ns, status.st_ino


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


class Inotify:
    """Hears from Linux of what happens to files. It `is_whole` as long as it has every watch that it was asked for."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor: int = (
            self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        )
        self._labels: dict[int, str] = {}

    @property
    def is_whole(self) -> bool:
        return self._descriptor >= 0

    def watch(self, path: str | Path, label: str, events: int) -> None:
        if not self.is_whole:
            return
        if (number := self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), events | _DONT_FOLLOW)) >= 0:
            self._labels[number] = label
        else:
            self.close()

    def news(self) -> set[str] | None:
        """The label of each watch that has heard something since the last time, with any file's name after it.

        None means that something may have been missed.
        """
        heard, is_complete = set(), self.is_whole
        for number, mask, name in self._events():
            is_complete &= not mask & (_OVERFLOW | _UNMOUNTED)
            if number in self._labels and mask & (READ | CHANGED):
                heard.add(self._labels[number] + os.fsdecode(name))
        return heard if is_complete else None

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        with suppress(OSError):
            while data := os.read(self._descriptor, 1 << 16):
                at = 0
                while at < len(data):
                    number, mask, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    yield number, mask, data[at - length : at].rstrip(b"\0")

    def close(self) -> None:
        if self.is_whole:
            # The kernel takes some milliseconds to let go of the watches.
            threading.Thread(target=os.close, args=[self._descriptor], daemon=True).start()
        self._descriptor = -1


def can_be_watched(folder: Path) -> bool:
    """Whether a folder and all that is mounted in it are on this machine's own disks."""
    with suppress(OSError):
        rows = [line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
        kinds = {Path(row[1].replace(r"\040", " ")): row[2] for row in rows}
        own = max((point for point in kinds if folder.is_relative_to(point)), key=lambda point: len(point.parts))
        return all(kind in _LOCAL for point, kind in kinds.items() if point == own or point.is_relative_to(folder))
    return False


class Scanner:
    """Lists a folder. `is_left_out(path, only_if_ignored)` says whether a dependency or build folder may be skipped.

    `skipped` holds the folders that were not entered. With `inotify`, `changes` looks only where that has heard one.
    """

    def __init__(self, root: Path, is_left_out: Callable[[str, bool], bool], inotify: Inotify | None = None) -> None:
        self._root = root
        self._is_left_out = is_left_out
        self._inotify = inotify
        # Decisions last for the run, so that a change to .gitignore can't make old files look new.
        self._decided: dict[str, bool] = {}
        # What can change unheard: a file through another of its names, and a .git by what is put in it.
        self._unheard: set[str] = set()
        self._scanned_for: object = None
        self.skipped: set[str] = set()
        self.oversized: set[str] = set()
        self.pinned: set[str] = set()
        # Names of dependency and build folders that are entered all the same.
        self.wanted: set[str] = set()

    def scan(self, known: Mapping[str, Stamp]) -> dict[str, Stamp]:
        """Each path's stamp."""
        stamps: dict[str, Stamp] = {}
        self.skipped, self._unheard, self._scanned_for = set(), set(), (set(self.wanted), self._root_inode())
        self._walk([""], stamps)
        self._add_pinned(self.pinned - stamps.keys(), stamps)
        if biggest := self._too_much(stamps, known):
            self.oversized.add(biggest)
            return self.scan(known)
        return stamps

    def changes(self, known: Mapping[str, Stamp], suspects: Iterable[str]) -> dict[str, Stamp | None]:
        """The stamp of each path that differs from `known`, or None if it is gone. `suspects` are looked at anyway."""
        heard = self._inotify.news() if self._inotify else None
        if heard is not None and self._scanned_for == (self.wanted, self._root_inode()):
            unheard = len(self._unheard)
            stamps, looked_at = self._rescan({*heard, *suspects, *self._unheard, *self.pinned}, known)
            new = [stamp for name, stamp in stamps.items() if name not in known]
            is_too_much = len(known) + len(new) > MOST_FILES or sum(map(_weight, new)) > MOST_NEW_BYTES
            # A new link's other name hasn't been heard of, and only a whole scan finds it.
            if not is_too_much and len(self._unheard) == unheard:
                return {name: stamps.get(name) for name in {*looked_at, *stamps} if stamps.get(name) != known.get(name)}
        if (stamps := self.scan(known)) == known:
            return {}
        changed = {name: stamp for name, stamp in stamps.items() if known.get(name) != stamp}
        return {**dict.fromkeys(known.keys() - stamps.keys()), **changed}

    def _root_inode(self) -> int:
        with suppress(OSError):
            return self._root.stat().st_ino
        return 0

    def _rescan(self, names: set[str], known: Mapping[str, Stamp]) -> tuple[dict[str, Stamp], set[str]]:
        """The stamps at and below these paths, and all the paths for which that is the answer."""
        # A folder's own events have a name that ends with a slash. A pyvenv.cfg decides whether its folder is entered.
        names = {name.removesuffix("/pyvenv.cfg").rstrip("/") for name in names} - {""}
        stamps: dict[str, Stamp] = {}
        looked_at, folders, pending = set[str](), set[str](), list[str]()
        was_skipped, self.skipped = self.skipped, set(self.skipped)
        for name in sorted(names):
            above = os.path.dirname(name)
            is_entered = not above or (stat.S_ISDIR(known.get(above, (0,))[0]) and above not in was_skipped)
            if not is_entered or (folders and any(str(folder) in folders for folder in PurePath(name).parents)):
                continue
            looked_at.add(name)
            if stat.S_ISDIR(known.get(name, (0,))[0]) and name not in was_skipped:
                folders.add(name)
            self.skipped.discard(name)
            with suppress(OSError):
                self._take(name, os.path.basename(name), os.lstat(f"{self._root}/{name}"), stamps, pending)
        if below := tuple(f"{folder}/" for folder in folders):
            looked_at.update(name for name in known if name.startswith(below))
            self.skipped = {name for name in self.skipped if not name.startswith(below)}
        self._walk(pending, stamps)
        self._add_pinned(self.pinned - stamps.keys(), stamps)
        return stamps, looked_at | self.pinned

    def _walk(self, pending: list[str], stamps: dict[str, Stamp]) -> None:
        while pending:
            folder = pending.pop()
            try:
                self._list(folder, stamps, pending)
            except (PermissionError, FileNotFoundError, NotADirectoryError):
                self.skipped.add(folder.rstrip("/"))

    def _add_pinned(self, names: set[str], stamps: dict[str, Stamp]) -> None:
        for name in names:
            path = self._root / name
            if os.path.isfile(path) and path.resolve() == path and ".git" not in path.parts[len(self._root.parts) :]:
                stamps[name] = stamp_of(path.stat())

    def _list(self, prefix: str, stamps: dict[str, Stamp], pending: list[str]) -> None:
        folder = f"{self._root}/{prefix}".rstrip("/")
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if self._inotify:
                self._inotify.watch(folder, prefix, CHANGED)
            names = os.listdir(descriptor)
            if prefix and "pyvenv.cfg" in names and self._skips(prefix[:-1], "site-packages"):
                self.skipped.add(prefix[:-1])
                return
            # This loop is the cost of a scan, so all that is rare stays out of it.
            lstat = os.lstat
            for name in names:
                try:
                    status = lstat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    continue
                mode = status.st_mode
                if mode & 0o170000 == stat.S_IFREG and status.st_nlink == 1 and name != ".git":
                    stamps[prefix + name] = (mode, status.st_size, status.st_ctime_ns, status.st_ino)
                else:
                    self._take(prefix + name, name, status, stamps, pending)
        finally:
            os.close(descriptor)

    def _take(self, path: str, name: str, status: os.stat_result, stamps: dict[str, Stamp], pending: list[str]) -> None:
        mode = status.st_mode
        if name == ".git":
            self._unheard.add(path)
            if not stat.S_ISDIR(mode) or os.path.exists(self._root / path / "HEAD"):
                stamps[path] = (stat.S_IFDIR, 0, 0, 0)
                self.skipped.add(path)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            stamps[path] = stamp_of(status)
            if status.st_nlink > 1:
                self._unheard.add(path)
        elif stat.S_ISDIR(mode) and name not in CACHES:
            stamps[path] = (mode, 0, 0, 0)
            if path in self.oversized or (name in NOT_SOURCE and self._skips(path, name)):
                self.skipped.add(path)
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
                weights[path.partition("/")[0]] += _weight(stamps[path])
            if weights.total() <= MOST_NEW_BYTES:
                return None
        return weights.most_common(1)[0][0] if weights else None


def _weight(stamp: Stamp) -> int:
    return stamp[1] if stamp[1] <= LARGEST_COPY else 0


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
