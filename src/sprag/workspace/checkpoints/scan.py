"""Listing the workspace, and deciding what is too big to copy before anything is read."""

import os
import stat
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sprag.core.batches import batched
from sprag.core.files import LARGEST_COPY
from sprag.workspace.toolchains import trusted_program

# Mode, size, time of last change and inode. A file whose stamp is the same hasn't changed.
Stamp = tuple[int, int, int, int]

_CLOCK_TICK = 10_000_000
MOST_FILES = 300_000
MOST_NEW_BYTES = 1_000_000_000

CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
_DEPENDENCIES = {"node_modules", "site-packages", ".tox", ".nox", ".terraform", ".gradle"}
_IF_IGNORED = {"build", "dist", "target", "vendor", ".next", ".nuxt", ".cache", "Pods", "_build", "htmlcov"}
_SPECIAL = CACHES | _DEPENDENCIES | _IF_IGNORED | {".git"}


class Scanner:
    """`is_left_out(path, only_if_ignored)` says whether a dependency or build folder may be skipped."""

    def __init__(self, root: Path, is_left_out: Callable[[str, bool], bool]) -> None:
        self._root = root
        self._is_left_out = is_left_out
        # Decisions last for the run, so that a change to .gitignore can't make old files look new.
        self._decided: dict[str, bool] = {}
        self.oversized: set[str] = set()
        self.pinned: set[str] = set()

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
            if path in self.oversized or (name in _SPECIAL and self._skips(path, name)):
                skipped.add(path)
            else:
                pending.append(path + "/")

    def _skips(self, path: str, name: str) -> bool:
        if path not in self._decided:
            self._decided[path] = self._is_left_out(path, name in _IF_IGNORED)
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
            old += [name] if (root / name).lstat().st_mtime_ns < moment - _CLOCK_TICK else []
    # Unpacking an archive also gives old times of modification. Python can't read a time of birth on Linux.
    program, found = trusted_program("stat", root) or "stat", set[str]()
    for batch in batched(old, 500):
        command = [program, *(["-c", "%.9W"] if sys.platform == "linux" else ["-f", "%FB"]), "--", *batch]
        births = subprocess.run(command, cwd=root, capture_output=True, env={"LC_ALL": "C"}).stdout.split()
        births = births if len(births) == len(batch) else [b"0"] * len(batch)
        found |= {name for name, birth in zip(batch, births, strict=True) if float(birth) * 1e9 < moment - _CLOCK_TICK}
    return found
