"""Where things are: a project's root and its files, the folders that hold no source, and Sprag's state folder."""

import fcntl
import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from sprag.errors import UsageError
from sprag.util.text import short_hash

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

HARNESS_FILES = (
    "sprag.toml",
    ".sprag",
    "AGENTS.md",
    "CLAUDE.md",
    "CLAUDE.local.md",
    "AGENTS.override.md",
    ".mcp.json",
    ".claude",
    ".agents",
)
# The one list of folders that hold no source. Build output has ordinary names, so it counts only if git ignores it.
CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
INSTALLED = {".venv", "venv", "node_modules"}
DEPENDENCIES = INSTALLED | {"site-packages", ".tox", ".nox", ".terraform", ".gradle"}
BUILD_OUTPUT = {"build", "dist", "target", "vendor", ".next", ".nuxt", ".cache", "Pods", "_build", "htmlcov"}
NOT_SOURCE = CACHES | DEPENDENCIES | BUILD_OUTPUT
MAX_SETTINGS_FILE = 1_000_000


class Disk:
    """Where settings are read from. This is the disk as it is; a subclass shows an earlier state of it."""

    def names_in(self, folder: Path) -> list[str]:
        """What is in a folder, if there is one."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(folder))
        return []

    def to_read(self, path: Path) -> Path:
        """The file that has this one's content, and its name."""
        return path

    def is_new(self, path: Path) -> bool:
        """Whether the path has been added since."""
        return False


DISK = Disk()


def child(folder: Path, name: str, disk: Disk = DISK) -> Path | None:
    """The entry with this name in any letter case, as a file system on macOS would find it."""
    if os.path.lexists(exact := folder / name):
        return exact
    try:
        return next((folder / other for other in disk.names_in(folder) if other.lower() == name.lower()), None)
    except OSError:
        return None


def place_for(folder: Path, name: str) -> Path:
    """A path below a folder, each part in the letter case that it already has, if it exists."""
    for part in name.split("/"):
        folder = child(folder, part) or folder / part
    return folder


def project_root(start: Path) -> Path:
    """The repository around a folder; without one, the highest folder that has Sprag's files; else the folder."""
    home = Path.home().resolve()
    # A shared folder such as /tmp may hold anyone's files, and the home folder is no project.
    above = [
        folder for folder in start.parents if not home.is_relative_to(folder) and not folder.stat().st_mode & 0o002
    ]
    folders = [start, *above]
    marked = [folder for folder in folders if any(child(folder, name) for name in ("sprag.toml", "AGENTS.md"))]
    return next((folder for folder in folders if (folder / ".git").exists()), marked[-1] if marked else start)


def from_root(root: Path, folder: Path) -> list[Path]:
    """The folders from the root down to this one."""
    return [step for step in (*reversed(folder.parents), folder) if step.is_relative_to(root)] or [root, folder]


def claude_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()


def codex_folder() -> Path:
    return Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()


def is_dependency(path: str | PurePath) -> bool:
    return not DEPENDENCIES.isdisjoint(PurePath(path).parts)


def inside(path: Path, folders: Iterable[Path]) -> bool:
    return f"{path}/".startswith(prefixes(folders))


def prefixes(folders: Iterable[Path]) -> tuple[str, ...]:
    """For `startswith`, because `is_relative_to` is slow enough to show in the cost of every command."""
    return tuple(f"{folder}/".replace("//", "/") for folder in folders)


def matcher(globs: str | Iterable[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines([globs] if isinstance(globs, str) else globs)
    except (ValueError, re.error) as error:
        raise UsageError(f"{globs!r} is not a gitignore-style pattern: {error}") from None


def glob_for(path: Path, top: Path) -> str:
    """A gitignore-style pattern, from a folder, for just this path."""
    return "/" + re.sub(r"\s", "?", re.sub(r"[][*?\\]", r"\\\g<0>", os.path.relpath(path, top)))


def read_text(path: Path) -> str:
    """A file that a person wrote for Sprag, with or without a byte order mark and CRLF."""
    try:
        if path.stat().st_size > MAX_SETTINGS_FILE:
            raise UsageError(f"{path} is over the limit of {MAX_SETTINGS_FILE:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None


def read_document(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text.strip() or "{}") if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None


def replace_file(path: Path, data: bytes) -> None:
    """Write a file in one step, so that no reader and no crash finds a part of it. Its mode and any symlink stay."""
    real = path.resolve()
    draft = real.with_name(f".{real.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(real, draft)
            file.write(data)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def state_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("SPRAG_HOME") or platformdirs.user_state_dir("sprag")).expanduser().resolve()


def run_folder(run_id: str) -> Path:
    """The folder of what a run keeps besides its events."""
    return state_folder() / "runs" / short_hash(run_id)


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


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Hold a lock that the kernel releases if this process dies. Without `wait`, raise `BlockingIOError`."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def workspace_state(root: Path) -> Path:
    """The folder of a workspace's checkpoints and caches."""
    return state_folder() / "workspaces" / short_hash(root)


def with_each_choice(glob: str) -> list[str]:
    """A glob for each choice in a `{a,b}`."""
    if not (choice := re.search(r"\{([^{}]*,[^{}]*)\}", glob)):
        return [glob]
    return [it for option in choice[1].split(",") for it in with_each_choice(glob.replace(choice[0], option, 1))][:100]
