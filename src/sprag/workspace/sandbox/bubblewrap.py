"""bubblewrap: a file system that holds only what is allowed, and namespaces for the rest."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sprag.core.paths import inside
from sprag.workspace.boundary import Policy
from sprag.workspace.sandbox.landlock import confined, own_unix_sockets_only
from sprag.workspace.sandbox.launch import Launch, Tier

_ISOLATION = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]


class Bubblewrap(Tier):
    name = "bubblewrap"

    def __init__(self, program: str) -> None:
        self.program = program

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        options = [*_ISOLATION, *(["--share-net"] if policy.network else []), *_mounts(policy)]
        with own_unix_sockets_only(policy.writable) as ruleset:
            inner = confined(argv, ruleset, internet=True)
            yield Launch([self.program, *options, "--chdir", str(policy.folder), "--", *inner.argv], inner.descriptors)

    def cannot_protect(self, policy: Policy) -> list[Path]:
        return [path for path in policy.protected if not _can_mount(path)]


def _can_mount(path: Path) -> bool:
    """A mount on a missing path would create it, and one on a link would expose whatever it leads to."""
    return os.path.exists(path) and path.resolve() == path


def _mounts(policy: Policy) -> list[str]:
    mounts: dict[Path, list[str]] = {}
    for path in policy.readable:
        shown_already = inside(path.parent, [*policy.writable, *policy.readable]) and not inside(path, policy.hidden)
        if not shown_already:
            mounts[path] = ["--ro-bind-try", str(path)]
    read_only = [path for path in policy.protected if _can_mount(path)]
    # A mount point can't be renamed, so the folders above a protected file can't be swapped for copies.
    pinned = [folder for path in read_only for folder in path.parents if inside(folder, policy.writable)]
    mounts |= {path: ["--bind", str(path)] for path in (*policy.writable, *pinned) if not inside(path, read_only)}
    mounts |= {path: ["--ro-bind", str(path)] for path in read_only}
    mounts |= {path: ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull] for path in policy.hidden}
    # Mount points under /tmp get a folder of their own, or a write next to the workspace would seem to succeed.
    for path in [path for path in mounts if path.is_relative_to("/tmp") and len(path.parts) > 3]:
        mounts.setdefault(Path(*path.parts[:3]), ["--tmpfs"])

    options = ["--dev", "/dev", "--proc", "/proc", "--bind", str(policy.temporary), "/tmp"]
    for path in sorted(mounts):
        options += [*mounts[path], str(path)]
    for path in [*(path for path in mounts if mounts[path] == ["--tmpfs"]), Path("/")]:
        options += ["--remount-ro", str(path)]
    return options
