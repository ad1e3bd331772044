"""A seccomp filter: it stops what neither mounts nor Landlock do, and reports the calls that change files.

It is built here because libseccomp isn't on PyPI.
"""

import errno
import os
import platform
import socket
import struct
from functools import cache
from typing import Literal, NamedTuple

# The architecture's audit number, then socket, socketpair, and the kernel keyring's three calls.
_MACHINES = {"x86_64": (0xC000003E, 41, 53, (248, 249, 250)), "aarch64": (0xC00000B7, 198, 199, (217, 218, 219))}
_IO_URING_SETUP, _X32_CALLS, _AF_NETLINK = 425, 0x40000000, 16
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


_NOTIFY, _IF_ANY_BIT = 0x7FC00000, 0x45
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
Tracked = Literal["nothing", "writes", "reads too"]
UnixSockets = Literal["none", "tracked", "any"]


class PathCall(NamedTuple):
    """A system call that takes paths. Each of `paths` is what it does there, then where its folder and name are.

    The places count the call's arguments from 0. `flags` is the place of the flags of an `open`.
    """

    numbers: tuple[int | None, int | None]  # on x86-64 and ARM64
    paths: tuple[tuple[str, int | None, int | None], ...]
    flags: int | None = None


_PATH_CALLS = {
    "open": PathCall((2, None), (("write", None, 0),), flags=1),
    "openat": PathCall((257, 56), (("write", 0, 1),), flags=2),
    "creat": PathCall((85, None), (("write", None, 0),)),
    "truncate": PathCall((76, 45), (("write", None, 0),)),
    "rename": PathCall((82, None), (("move", None, 0), ("replace", None, 1))),
    "renameat": PathCall((264, 38), (("move", 0, 1), ("replace", 2, 3))),
    "renameat2": PathCall((316, 276), (("move", 0, 1), ("replace", 2, 3))),
    "unlink": PathCall((87, None), (("remove", None, 0),)),
    "unlinkat": PathCall((263, 35), (("remove", 0, 1),)),
    "rmdir": PathCall((84, None), (("remove", None, 0),)),
    "mkdir": PathCall((83, None), (("mkdir", None, 0),)),
    "mkdirat": PathCall((258, 34), (("mkdir", 0, 1),)),
    "mknod": PathCall((133, None), (("create", None, 0),)),
    "mknodat": PathCall((259, 33), (("create", 0, 1),)),
    "link": PathCall((86, None), (("link", None, 0), ("create", None, 1))),
    "linkat": PathCall((265, 37), (("link", 0, 1), ("create", 2, 3))),
    "symlink": PathCall((88, None), (("create", None, 1),)),
    "symlinkat": PathCall((266, 36), (("create", 1, 2),)),
    "chmod": PathCall((90, None), (("mode", None, 0),)),
    "fchmod": PathCall((91, 52), (("mode", 0, None),)),
    "fchmodat": PathCall((268, 53), (("mode", 0, 1),)),
    "fchmodat2": PathCall((452, 452), (("mode", 0, 1),)),
    "utime": PathCall((132, None), (("time", None, 0),)),
    "utimes": PathCall((235, None), (("time", None, 0),)),
    "utimensat": PathCall((280, 88), (("time", 0, 1),)),
}
PATH_CALLS = {
    number: call for call in _PATH_CALLS.values() if (number := call.numbers[platform.machine() == "aarch64"])
}
BIND, CONNECT = (200, 203) if platform.machine() == "aarch64" else (49, 42)
# Its flags are out of the filter's sight. Programs fall back to `openat` when it is missing.
_OPENAT2 = 437


def _op(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _when(value: int, *body: bytes) -> bytes:
    joined = b"".join(body)
    return _op(_IF_EQUAL, value, 0, len(joined) // 8) + joined


@cache
def seccomp_filter(*, internet: bool, unix: UnixSockets, tracked: Tracked) -> bytes:
    """Allow sockets of the chosen families only, and report what is `tracked`. io_uring could evade both."""
    if platform.machine() not in _MACHINES:
        raise OSError(f"there is no seccomp filter for {platform.machine()}")
    architecture, open_socket, open_pair, keyring = _MACHINES[platform.machine()]
    allow, deny, absent = _op(_RETURN, _ALLOW), _op(_RETURN, _FAIL | errno.EACCES), _op(_RETURN, _FAIL | errno.ENOSYS)
    wanted = {_AF_NETLINK: True, socket.AF_INET: internet, socket.AF_INET6: internet, socket.AF_UNIX: unix == "any"}
    families = [family for family, allowed in wanted.items() if allowed]
    # A datagram socket from a pair can still send to any other, by its path.
    connected_only = [_op(_LOAD, _SECOND_ARGUMENT), _op(_AND, 0xF), _when(socket.SOCK_STREAM, allow)]
    connected_only += [_when(socket.SOCK_SEQPACKET, allow), deny]
    opening = [_when(family, allow) for family in families]
    opening += [_when(socket.AF_UNIX, *connected_only)] if unix == "tracked" else []
    return b"".join(
        [
            _op(_LOAD, _ARCHITECTURE) + _op(_IF_EQUAL, architecture, 1, 0) + absent,
            _op(_LOAD, _CALL) + _op(_IF_AT_LEAST, _X32_CALLS, 0, 1) + absent,
            *(_when(call, absent) for call in (_IO_URING_SETUP, *keyring)),
            _when(open_socket, _op(_LOAD, _FIRST_ARGUMENT), *opening, deny),
            b"" if unix == "any" else _when(open_pair, *connected_only),
            *(_when(call, _op(_RETURN, _NOTIFY)) for call in (BIND, CONNECT) if unix == "tracked"),
            b"" if tracked == "nothing" else _when(_OPENAT2, absent) + _reports(reads=tracked == "reads too"),
            allow,
        ]
    )


def _reports(*, reads: bool) -> bytes:
    notify, rules = _op(_RETURN, _NOTIFY), []
    for number, call in PATH_CALLS.items():
        if call.flags is None or reads:
            rules.append(_when(number, notify))
        else:
            writes = _op(_LOAD, _FIRST_ARGUMENT + 8 * call.flags) + _op(_IF_ANY_BIT, WRITING, 0, 1)
            rules.append(_when(number, writes, notify, _op(_RETURN, _ALLOW)))
    return b"".join(rules)
