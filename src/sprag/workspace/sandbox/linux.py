"""The Linux tiers. bubblewrap shows only what is allowed; Landlock with seccomp needs nothing installed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sprag.util.paths import inside
from sprag.util.programs import script
from sprag.workspace.boundary import Launch, Policy, Tier
from sprag.workspace.sandbox.seccomp import Tracked, seccomp_filter

if TYPE_CHECKING:
    from landlockpy import AccessFS, Ruleset

_ISOLATION = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
_CONFINE = script(Path(__file__).with_name("confine.py"))
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx", "/dev/pts")
# The first versions that control truncation, and connections to Unix sockets.
_OLDEST_ABI, _UNIX_SOCKET_ABI = 3, 9


@cache
def abi() -> int:
    import landlockpy

    return landlockpy.abi_version() if landlockpy.supported() else 0


def _confined(argv: Sequence[str], policy: Policy, ruleset: "Ruleset | None", *, internet: bool) -> Launch:
    tracked: Tracked = "nothing" if policy.tracker < 0 else "reads too" if policy.unreadable else "writes"
    rules = seccomp_filter(internet=internet, unix=abi() >= _UNIX_SOCKET_ABI, tracked=tracked).hex()
    descriptors = [ruleset.fileno() if ruleset else -1, policy.tracker]
    return Launch([*_CONFINE, *map(str, descriptors), rules, *argv], [it for it in descriptors if it >= 0])


@contextmanager
def _own_unix_sockets_only(writable: Sequence[Path]) -> Iterator["Ruleset | None"]:
    """A ruleset for bubblewrap, whose mounts don't stop a connection. On older kernels seccomp refuses them all."""
    from landlockpy import AccessFS, AccessNet, Ruleset, Scope

    if abi() < _UNIX_SOCKET_ABI:
        yield None
        return
    rights = AccessFS.RESOLVE_UNIX | AccessFS.REFER
    with Ruleset(handled_fs=rights, handled_net=AccessNet.NONE, scoped=Scope.ABSTRACT_UNIX_SOCKET) as ruleset:
        # Any ruleset forbids moves between folders, except where it allows them.
        for folder in writable:
            _allow(ruleset, folder, AccessFS.REFER)
        yield ruleset


class Bubblewrap(Tier):
    name = "bubblewrap"

    def __init__(self, program: str) -> None:
        self.program = program

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        options = [*_ISOLATION, *(["--share-net"] if policy.network else []), *_mounts(policy)]
        with _own_unix_sockets_only(policy.writable) as ruleset:
            inner = _confined(argv, policy, ruleset, internet=True)
            yield Launch([self.program, *options, "--chdir", str(policy.folder), "--", *inner.argv], inner.descriptors)

    def cannot_protect(self, policy: Policy) -> list[Path]:
        return [path for path in policy.protected if not _can_mount(path)]


def _can_mount(path: Path) -> bool:
    """Whether to mount on a path. That would create a missing one, and expose whatever a link leads to."""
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


class Landlock(Tier):
    name = "landlock"
    has_loopback = False
    hides_in_the_workspace = False

    @contextmanager
    def wrap(self, argv: Sequence[str], policy: Policy) -> Iterator[Launch]:
        from landlockpy import AccessFS, AccessNet, Ruleset, Scope

        if abi() < _OLDEST_ABI:
            raise OSError(f"this kernel has Landlock ABI {abi()}, and {_OLDEST_ABI} is needed")
        use_device = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
        everything = ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK | AccessFS.RESOLVE_UNIX)
        with Ruleset(handled_net=AccessNet.NONE, scoped=Scope.ABSTRACT_UNIX_SOCKET | Scope.SIGNAL) as ruleset:
            for folder in (*policy.readable, Path("/proc")):
                _allow_reading(ruleset, folder.resolve(), policy.hidden)
            for folder in policy.writable:
                _allow(ruleset, folder, everything)
            for device in _DEVICES:
                _allow(ruleset, Path(device), use_device)
            # Semaphores live here, and multiprocessing needs them.
            _allow(ruleset, Path("/dev/shm"), use_device | AccessFS.MAKE_REG | AccessFS.REMOVE_FILE)
            yield _confined(argv, policy, ruleset, internet=policy.network)


def _allow_reading(ruleset: "Ruleset", path: Path, hidden: Sequence[Path]) -> None:
    """Allow reading. Landlock can't deny, so a folder with something hidden in it is allowed entry by entry."""
    from landlockpy import AccessFS

    if path in hidden:
        return
    if not any(inside(secret, [path]) for secret in hidden):
        _allow(ruleset, path, AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE)
        return
    _allow(ruleset, path, AccessFS.READ_DIR)
    below = [secret for secret in hidden if secret.is_relative_to(path)]
    with suppress(PermissionError):
        for entry in os.scandir(path):
            if not entry.is_symlink():
                _allow_reading(ruleset, Path(entry.path), below)


def _allow(ruleset: "Ruleset", path: Path, rights: "AccessFS") -> None:
    from landlockpy import AccessFS

    on_files = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.EXECUTE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
    with suppress(FileNotFoundError, PermissionError):
        ruleset.allow_path(path, rights if path.is_dir() else rights & on_files)
