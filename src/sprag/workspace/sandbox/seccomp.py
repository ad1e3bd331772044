"""A seccomp filter for what neither mounts nor Landlock stop. It is built here because libseccomp isn't on PyPI."""

import errno
import platform
import socket
import struct
from functools import cache

# The architecture's audit number, then socket, socketpair, and the kernel keyring's three calls.
_MACHINES = {"x86_64": (0xC000003E, 41, 53, (248, 249, 250)), "aarch64": (0xC00000B7, 198, 199, (217, 218, 219))}
_IO_URING_SETUP, _X32_CALLS, _AF_NETLINK = 425, 0x40000000, 16
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def _op(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _when(value: int, *body: bytes) -> bytes:
    joined = b"".join(body)
    return _op(_IF_EQUAL, value, 0, len(joined) // 8) + joined


@cache
def seccomp_filter(*, internet: bool, unix: bool) -> bytes:
    """Allow sockets of the chosen families only. io_uring is refused, since it could open them unseen."""
    if platform.machine() not in _MACHINES:
        raise OSError(f"there is no seccomp filter for {platform.machine()}")
    architecture, open_socket, open_pair, keyring = _MACHINES[platform.machine()]
    allow, deny, absent = _op(_RETURN, _ALLOW), _op(_RETURN, _FAIL | errno.EACCES), _op(_RETURN, _FAIL | errno.ENOSYS)
    wanted = {_AF_NETLINK: True, socket.AF_INET: internet, socket.AF_INET6: internet, socket.AF_UNIX: unix}
    families = [family for family, allowed in wanted.items() if allowed]
    # A datagram socket from a pair can still send to any other, by its path.
    connected_only = [_op(_LOAD, _SECOND_ARGUMENT), _op(_AND, 0xF), _when(socket.SOCK_STREAM, allow)]
    connected_only += [_when(socket.SOCK_SEQPACKET, allow), deny]
    return b"".join(
        [
            _op(_LOAD, _ARCHITECTURE) + _op(_IF_EQUAL, architecture, 1, 0) + absent,
            _op(_LOAD, _CALL) + _op(_IF_AT_LEAST, _X32_CALLS, 0, 1) + absent,
            *(_when(call, absent) for call in (_IO_URING_SETUP, *keyring)),
            _when(open_socket, _op(_LOAD, _FIRST_ARGUMENT), *(_when(family, allow) for family in families), deny),
            b"" if unix else _when(open_pair, *connected_only),
            allow,
        ]
    )
