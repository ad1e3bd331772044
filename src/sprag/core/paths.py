"""Finding a project's root and its files, and the rules for paths that more than one part needs."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from sprag.core.errors import UsageError

HARNESS_FILES = ("sprag.toml", ".sprag", "AGENTS.md", "CLAUDE.md", ".mcp.json", ".claude", ".agents")
DEPENDENCY_FOLDERS = (".venv", "venv", "node_modules")
MAX_SETTINGS_FILE = 1_000_000


def child(folder: Path, name: str) -> Path | None:
    """The entry with this name in any letter case, as a file system on macOS would find it."""
    if os.path.lexists(exact := folder / name):
        return exact
    try:
        return next((folder / other for other in sorted(os.listdir(folder)) if other.lower() == name.lower()), None)
    except OSError:
        return None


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


def inside(path: Path, folders: Iterable[Path]) -> bool:
    # As text, because `is_relative_to` is slow enough to show in the cost of every command.
    return f"{path}/".startswith(tuple(f"{folder}/".replace("//", "/") for folder in folders))


def matcher(globs: str | Iterable[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines([globs] if isinstance(globs, str) else globs)
    except (ValueError, re.error) as error:
        raise UsageError(f"{globs!r} is not a gitignore-style pattern: {error}") from None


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
