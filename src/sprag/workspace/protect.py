"""Putting back protected files where neither the sandbox nor the tracker could stop a change to them.

It uses the standard library alone, because a command's supervisor runs this source if Sprag is killed meanwhile.
"""

import filecmp
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# What `git init` and `git config user.name` write. None of it can make git run a program.
_HARMLESS_GIT_CONFIG = re.compile(
    r"\[(core|user|extensions)\]|(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks"
    r"|precomposeunicode|objectformat|refstorage|name|email) ?=[^\\]*|"
)


def _walk(path: Path) -> Iterator[Path]:
    yield path
    # Claude Code keeps whole checkouts there, which are not settings.
    if path.is_dir() and not path.is_symlink() and path.parts[-2:] != (".claude", "worktrees"):
        if not os.access(path, os.R_OK | os.X_OK):
            return
        for name in sorted(os.listdir(path)):
            yield from _walk(path / name)


def _present(roots: list[str]) -> Iterator[Path]:
    """Everything at or under these paths, in any letter case, and never behind a link."""
    for root in map(Path, roots):
        if root.parent.is_dir() and root.parent.resolve() == root.parent:
            for name in os.listdir(root.parent):
                if name.lower() == root.name.lower():
                    yield from _walk(root.parent / name)


def _signature(status: os.stat_result) -> list[int]:
    return [status.st_mode, status.st_size, status.st_ino, status.st_ctime_ns]


def remember(manifest: Path, roots: list[Path], tops: list[Path], displaced: Path) -> None:
    """Copy what is at `roots` now. `tops` are the writable folders that hold them."""
    known = json.loads(manifest.read_text())["entries"] if manifest.exists() else {}
    entries: dict[str, Any] = {}
    for path in _present(list(map(str, roots))):
        entry = entries[str(path)] = {"signature": _signature(path.lstat())}
        if known.get(str(path), {}).get("signature") == entry["signature"]:
            entry |= known[str(path)]
        elif path.is_symlink():
            entry["link"] = os.readlink(path)
        elif path.is_file() and os.access(path, os.R_OK):
            descriptor, entry["copy"] = tempfile.mkstemp(dir=manifest.parent)
            os.close(descriptor)
            shutil.copyfile(path, entry["copy"])
    above = {folder for root in roots for folder in root.parents if any(folder.is_relative_to(top) for top in tops)}
    folders = sorted(str(folder) for folder in above if folder.resolve() == folder and not folder.is_file())
    plan = {"roots": list(map(str, roots)), "folders": folders, "entries": entries, "displaced": str(displaced)}
    manifest.write_text(json.dumps(plan))


def put_back(manifest: Path) -> list[Path]:
    """Undo every change since `remember`, and name the paths. What was found there is kept in `displaced`."""
    plan = json.loads(manifest.read_text())
    entries, changed = plan["entries"], []
    for folder in map(Path, plan["folders"]):
        # A link in place of a folder would redirect the files below it, and a locked one would hide them.
        if folder.is_symlink() or folder.is_file():
            changed.append(_displace(folder, plan))
        elif folder.is_dir():
            _unlock(folder)
    for path in _present(plan["roots"]):
        if path.is_dir() and not path.is_symlink():
            _unlock(path)
        if os.path.lexists(path) and not _is_acceptable(path, entries.get(str(path))):
            changed.append(_displace(path, plan))
    for name, entry in entries.items():
        path = Path(name)
        repository_gone = any(folder.name == ".git" and not folder.exists() for folder in path.parents)
        if not os.path.lexists(path) and not repository_gone:
            _restore(path, entry)
            changed.append(path)
    return [path for path in dict.fromkeys(changed) if not any(parent in changed for parent in path.parents)]


def _unlock(folder: Path) -> None:
    if folder.stat().st_uid == os.getuid() and folder.stat().st_mode & 0o700 != 0o700:
        folder.chmod(folder.stat().st_mode | 0o700)


def _is_acceptable(path: Path, entry: dict[str, Any] | None) -> bool:
    status = path.lstat()
    if entry is None:
        if path.parts[-2:] == (".git", "config") and stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
            lines = path.read_text(errors="replace").splitlines()
            return all(_HARMLESS_GIT_CONFIG.fullmatch(line.strip()) for line in lines)
        return path.parts[-2:] == (".git", "hooks") and stat.S_ISDIR(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        return stat.S_ISDIR(entry["signature"][0])
    if status.st_mode != entry["signature"][0]:
        return False
    if "link" in entry:
        return bool(os.readlink(path) == entry["link"])
    if "copy" not in entry or _signature(status) == entry["signature"]:
        return True
    filecmp.clear_cache()
    return filecmp.cmp(path, entry["copy"], shallow=False)


def _displace(path: Path, plan: dict[str, Any]) -> Path:
    os.makedirs(plan["displaced"], exist_ok=True)
    if path.is_symlink() or path.is_dir() or (path.is_file() and os.access(path, os.R_OK)):
        shutil.move(path, Path(tempfile.mkdtemp(dir=plan["displaced"]), path.name))
    else:
        path.unlink()
    return path


def _restore(path: Path, entry: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = entry["signature"][0]
    if "link" in entry:
        path.symlink_to(entry["link"])
    elif stat.S_ISDIR(mode):
        path.mkdir(stat.S_IMODE(mode) | 0o700)
    elif "copy" in entry:
        shutil.copyfile(entry["copy"], path)
        path.chmod(stat.S_IMODE(mode))


if __name__ == "__main__":
    put_back(Path(sys.argv[1]))
