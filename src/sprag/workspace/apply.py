"""Making changes to a folder: all of them or none, and never over something unexpected."""

import os
import secrets
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path, PurePath

from sprag.core.effects import Change, Entry
from sprag.errors import SpragError
from sprag.util.text import some
from sprag.workspace.objects import Objects, missing
from sprag.workspace.tree import LARGEST_COPY, Blobs, Tree, blob_id, large_entry, read_entry, with_contents


class ChangedMeanwhile(SpragError):
    """Nothing was applied, because these `paths` are not as the changes expect."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(f"Nothing was changed, because these files were also changed outside the run: {some(paths)}.")
        self.paths = list(paths)


def apply(root: Path, changes: Sequence[Change], blobs: Blobs, *, skip_conflicts: bool = False) -> list[Change]:
    """Bring each path from its `before` to its `after`, and return the changes that are now in place."""
    wanted = {change.name: change for change in changes}
    above = {str(folder) for name in wanted for folder in PurePath(name).parents[:-1]}
    now = _read(root, wanted.keys() | above)
    conflicts = {change.path for change in changes if _conflicts(root, change, wanted, now)}
    if conflicts and not skip_conflicts:
        raise ChangedMeanwhile(sorted(conflicts))
    possible = [change for change in changes if change.path not in conflicts]
    needed = [replace(change, before=now.get(change.name)) for change in possible]
    needed = [change for change in needed if change.before != change.after]
    try:
        _write(root, [change for change in needed if not _of_the_mode(change)], blobs)
        for change in sorted(needed, key=lambda change: PurePath(change.name), reverse=True):
            if change.after and (change.after.is_folder or _of_the_mode(change)):
                (root / change.name).chmod(stat.S_IMODE(change.after.mode))
    except OSError as error:
        raise SpragError(f"Nothing was changed, because a file in {root} couldn't be written: {error}") from None
    return possible


def _of_the_mode(change: Change) -> bool:
    """Whether a large file differs in its mode alone."""
    before, after = change.before, change.after
    return bool(before and after and after.skipped and before.skipped == after.skipped)


def _read(root: Path, names: Iterable[str]) -> Tree:
    """What is at these paths now, without following any link."""
    found: Tree = {}
    for name in sorted(names, key=len):
        parent = os.path.dirname(name)
        if parent and not (parent in found and found[parent].is_folder):
            continue
        with suppress(FileNotFoundError, PermissionError):
            status = (root / name).lstat()
            found[name] = Entry(status.st_mode, skipped="" if stat.S_ISDIR(status.st_mode) else "unread")
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and status.st_size <= LARGEST_COPY:
                found[name] = read_entry(root / name, status.st_mode)[0]
            elif stat.S_ISREG(status.st_mode):
                found[name] = large_entry(status)
    return found


def _conflicts(root: Path, change: Change, wanted: Mapping[str, Change], now: Tree) -> bool:
    found = now.get(change.name)
    if found == change.after:
        return False
    if found != change.before:
        return not (change.of_a_folder and (found is None or found.is_folder))
    if change.after is None:
        return False
    if found and found.is_folder and not change.after.is_folder:
        return any(str(path.relative_to(root)) not in wanted for path in (root / change.name).rglob("*"))
    folders = map(str, PurePath(change.name).parents[:-1])
    above = [wanted[name].after if name in wanted else now.get(name) for name in folders]
    return any(entry and not entry.is_folder for entry in above)


def _write(root: Path, changes: Sequence[Change], blobs: Blobs) -> None:
    """Write every new file under a temporary name first. After that only renames are left, and those can be undone."""
    ordered = sorted(changes, key=lambda change: PurePath(change.name))
    changing = {root / change.name for change in ordered}
    arriving = [replace(change, before=None) for change in ordered if change.after and change.after.blob]

    with ExitStack() as cleanup:

        def temporary(name: str) -> Path:
            folder = next(it for it in (root / name).parents if it not in changing and it.is_dir())
            path = folder / f".sprag-{secrets.token_hex(8)}.tmp"
            cleanup.callback(path.unlink, missing_ok=True)
            return path

        for folder in sorted({parent for change in ordered for parent in PurePath(change.name).parents}):
            _unlock(root / folder, cleanup)
        drafts = {}
        for change, _, data in with_contents(arriving, blobs):
            assert change.after
            if blob_id(data) != change.after.blob:
                raise missing(change.after.blob)
            drafts[change.name] = _create(temporary(change.name), change.after, data)

        for change in ordered:
            if change.after and change.after.skipped and not change.after.is_folder:
                assert isinstance(blobs, Objects)
                drafts[change.name] = _create_large(temporary(change.name), change.after, blobs)

        with ExitStack() as rollback:
            for change in reversed(ordered):
                if change.before and not change.before.is_folder:
                    _rename(root / change.name, temporary(change.name), rollback)
                elif change.before and not (change.after and change.after.is_folder):
                    _remove_folder(root / change.name, change.before, rollback)
            for change in ordered:
                if change.name in drafts:
                    _make_folder((root / change.name).parent, rollback)
                    _rename(drafts[change.name], root / change.name, rollback)
                elif change.after:
                    _make_folder(root / change.name, rollback)
            rollback.pop_all()


def _unlock(folder: Path, relock: ExitStack) -> None:
    """Make a read-only folder writable for the moment."""
    if folder.is_dir() and folder.resolve() == folder and not os.access(folder, os.W_OK):
        mode = folder.stat().st_mode
        folder.chmod(mode | 0o700)
        relock.callback(lambda: folder.chmod(mode) if folder.is_dir() else None)


def _create(path: Path, entry: Entry, data: bytes) -> Path:
    if stat.S_ISLNK(entry.mode):
        path.symlink_to(os.fsdecode(data))
    else:
        path.touch(0o600)
        path.write_bytes(data)
        path.chmod(stat.S_IMODE(entry.mode))
    return path


def _create_large(path: Path, entry: Entry, objects: Objects) -> Path:
    """Write a large file with its old time of modification, by which it is known again."""
    path.touch(0o600)
    with path.open("wb") as file:
        objects.write_out(entry.copy, file)
    path.chmod(stat.S_IMODE(entry.mode))
    os.utime(path, ns=(time.time_ns(), int(entry.skipped.partition("@")[2])))
    return path


def _rename(source: Path, target: Path, rollback: ExitStack) -> None:
    source.rename(target)
    rollback.callback(target.rename, source)


def _remove_folder(path: Path, entry: Entry, rollback: ExitStack) -> None:
    # A folder that holds anything of the user's stays.
    with suppress(OSError):
        path.rmdir()
        rollback.callback(path.mkdir, stat.S_IMODE(entry.mode) | 0o700)


def _make_folder(path: Path, rollback: ExitStack) -> None:
    if not path.is_dir():
        _make_folder(path.parent, rollback)
        path.mkdir()
        rollback.callback(path.rmdir)
