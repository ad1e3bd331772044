"""Writing recorded changes back to the workspace."""

import os
import secrets
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from sprag.core.batches import batched
from sprag.core.files import Change, Contents, Entry

_BLOBS_AT_ONCE = 50


def conflicts(changes: Sequence[Change], now: Mapping[str, Entry]) -> list[str]:
    """The paths where applying the changes would overwrite something else."""
    wanted = {change.name: change for change in changes}
    return [change.path for change in changes if _in_the_way(change, wanted, now)]


def _in_the_way(change: Change, wanted: Mapping[str, Change], now: Mapping[str, Entry]) -> bool:
    found = now.get(change.name)
    if found == change.after:
        return False
    if found != change.before:
        return not (change.of_a_folder and (found is None or found.is_folder))
    if change.after is None:
        return False
    if found and found.is_folder and not change.after.is_folder:
        return any(name.startswith(f"{change.name}/") and name not in wanted for name in now)
    folders = map(str, PurePosixPath(change.name).parents[:-1])
    above = [wanted[name].after if name in wanted else now.get(name) for name in folders]
    return any(entry and not entry.is_folder for entry in above)


def restore(root: Path, changes: Sequence[Change], objects: Contents) -> None:
    ordered = sorted(changes, key=lambda change: PurePosixPath(change.name))
    if blobs := [change.after.blob for change in ordered if change.after and change.after.blob]:
        objects.require(blobs)
    with ExitStack() as relock:
        for folder in sorted({parent for change in ordered for parent in PurePosixPath(change.name).parents}):
            _unlock(root / folder, relock)
        for change in reversed(ordered):
            _clear(root / change.name, change.after)
        for change, data in _with_contents(ordered, objects):
            assert change.after
            _create(root / change.name, change.after, data)
    for change in reversed(ordered):
        if change.after and change.after.is_folder:
            (root / change.name).chmod(stat.S_IMODE(change.after.mode))


def _unlock(folder: Path, relock: ExitStack) -> None:
    """Make a read-only folder writable for the moment."""
    if folder.is_dir() and folder.resolve() == folder and not os.access(folder, os.W_OK):
        mode = folder.stat().st_mode
        folder.chmod(mode | 0o700)
        relock.callback(lambda: folder.chmod(mode) if folder.is_dir() else None)


def _clear(path: Path, wanted: Entry | None) -> None:
    if path.parent.resolve() != path.parent or not os.path.lexists(path):
        return
    if not stat.S_ISDIR(path.lstat().st_mode):
        if wanted is None or wanted.is_folder:
            path.unlink()
    elif wanted is None or not wanted.is_folder:
        # A folder that holds anything of the user's stays.
        with suppress(OSError):
            path.rmdir()


def _with_contents(changes: Sequence[Change], objects: Contents) -> Iterator[tuple[Change, bytes]]:
    present = [change for change in changes if change.after]
    for batch in batched(present, _BLOBS_AT_ONCE):
        yield from zip(batch, objects.contents([change.after for change in batch]), strict=True)


def _create(path: Path, entry: Entry, data: bytes) -> None:
    (path if entry.is_folder else path.parent).mkdir(parents=True, exist_ok=True)
    if entry.is_folder:
        return
    draft = path.with_name(f".sprag-{secrets.token_hex(4)}.tmp")
    if stat.S_ISLNK(entry.mode):
        draft.symlink_to(os.fsdecode(data))
    else:
        draft.touch(0o600)
        draft.write_bytes(data)
        draft.chmod(stat.S_IMODE(entry.mode))
    draft.replace(path)
