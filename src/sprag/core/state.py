"""Where Sprag keeps what it stores, and how processes take turns with it."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from sprag.core.errors import UsageError


def home() -> Path:
    return Path(os.environ.get("SPRAG_HOME") or platformdirs.user_state_dir("sprag")).expanduser().resolve()


def run_folder(run_id: str) -> Path:
    """What a run keeps besides its events."""
    return home() / "runs" / key(run_id)


def private_folder(path: Path) -> Path:
    """Make a folder, and any missing above it, that only the user can enter."""
    try:
        if not path.parent.is_dir():
            private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Can't create {path}: {error.strerror}. Set SPRAG_HOME to a folder you can write.") from None
    return path


def remove_folder(folder: Path) -> None:
    """Delete one of Sprag's own folders, even if a command has made parts of it read-only."""
    for above, folders, _ in os.walk(folder):
        for path in (Path(above, name) for name in folders):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def key(name: str | Path) -> str:
    """A short file name for any text, the same on file systems that ignore case."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Hold a lock that the kernel releases if this process dies. Without `wait`, raise `BlockingIOError`."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
