"""Landlock with seccomp: the tier that needs nothing installed and no namespaces."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sprag.core.paths import inside
from sprag.core.processes import script
from sprag.workspace.boundary import Policy
from sprag.workspace.sandbox.launch import Launch, Tier
from sprag.workspace.sandbox.seccomp import seccomp_filter

if TYPE_CHECKING:
    from landlockpy import AccessFS, Ruleset

_CONFINE = script(Path(__file__).with_name("confine.py"))
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx", "/dev/pts")
# The first versions that control truncation, and connections to Unix sockets.
_OLDEST_ABI, _UNIX_SOCKET_ABI = 3, 9


def abi() -> int:
    import landlockpy

    return landlockpy.abi_version() if landlockpy.supported() else 0


def confined(argv: Sequence[str], ruleset: "Ruleset | None", *, internet: bool) -> Launch:
    rules = seccomp_filter(internet=internet, unix=abi() >= _UNIX_SOCKET_ABI).hex()
    descriptors = [ruleset.fileno()] if ruleset else []
    return Launch([*_CONFINE, str(descriptors[0] if ruleset else -1), rules, *argv], descriptors)


@contextmanager
def own_unix_sockets_only(writable: Sequence[Path]) -> Iterator["Ruleset | None"]:
    """For bubblewrap, whose read-only mounts don't stop a connection. On older kernels seccomp refuses them all."""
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


class Landlock(Tier):
    name = "landlock"
    has_loopback = False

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
            yield confined(argv, ruleset, internet=policy.network)


def _allow_reading(ruleset: "Ruleset", path: Path, hidden: Sequence[Path]) -> None:
    """Landlock has no rule that denies, so a folder with something hidden in it is allowed entry by entry."""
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
