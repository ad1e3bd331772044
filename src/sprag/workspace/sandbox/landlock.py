"""The Landlock tier, which needs nothing installed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sprag.util.paths import inside
from sprag.workspace.boundary import Launch, Policy, Tier
from sprag.workspace.sandbox.linux import abi, allow, confined

if TYPE_CHECKING:
    from landlockpy import Ruleset

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx", "/dev/pts")
# The first version that controls truncation.
_OLDEST_ABI = 3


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
                allow(ruleset, folder, everything)
            for device in _DEVICES:
                allow(ruleset, Path(device), use_device)
            # Semaphores live here, and multiprocessing needs them.
            allow(ruleset, Path("/dev/shm"), use_device | AccessFS.MAKE_REG | AccessFS.REMOVE_FILE)
            yield confined(argv, policy, ruleset, internet=policy.network)


def _allow_reading(ruleset: "Ruleset", path: Path, hidden: Sequence[Path]) -> None:
    """Allow reading. Landlock can't deny, so a folder with something hidden in it is allowed entry by entry."""
    from landlockpy import AccessFS

    if path in hidden:
        return
    if not any(inside(secret, [path]) for secret in hidden):
        allow(ruleset, path, AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE)
        return
    allow(ruleset, path, AccessFS.READ_DIR)
    below = [secret for secret in hidden if secret.is_relative_to(path)]
    with suppress(PermissionError):
        for entry in os.scandir(path):
            if not entry.is_symlink():
                _allow_reading(ruleset, Path(entry.path), below)
