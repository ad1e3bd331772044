"""Letting a command connect to its own Unix sockets and no others, on kernels whose Landlock can't tell them apart.

Sprag makes each connection itself, on the command's socket, so the address can't change after it has been judged.
"""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

_PIDFD_GETFD = 438
_LONGEST_ADDRESS = 128


class OwnSockets:
    """`resolve` gives the real path that a name has for a process."""

    def __init__(self, resolve: Callable[[int, str], str], *, has_internet: bool) -> None:
        self._resolve, self._has_internet = resolve, has_internet
        self._bound: set[str] = set()

    def note_bind(self, pid: int, arguments: Sequence[int]) -> None:
        """Remember a name that the command is about to take, unless someone has it already."""
        if (name := _name(pid, arguments)) is None:
            return
        if name.startswith("\0"):
            in_use = Path(f"/proc/{pid}/net/unix").read_text(errors="surrogateescape")
            self._bound.update([] if f" {name.replace(chr(0), '@')}\n" in in_use else [name])
        elif name and not os.path.lexists(f"/proc/{pid}/root{(path := self._resolve(pid, name))}"):
            self._bound.add(path)

    def connect(self, pid: int, arguments: Sequence[int]) -> bool:
        """Connect the command's socket or raise `OSError`. Return False to leave a connection to the internet to it."""
        if (name := _name(pid, arguments)) is None:
            if self._has_internet:
                return False
            raise OSError(errno.EACCES, "no network")
        with ExitStack() as held:
            if not name.startswith("\0"):
                name = self._resolve(pid, name)
                held.callback(os.close, target := os.open(f"/proc/{pid}/root{name}", os.O_PATH | os.O_NOFOLLOW))
            if name not in self._bound:
                raise OSError(errno.EACCES, "not the command's own")
            held.callback(os.close, theirs := _descriptor_of(pid, arguments[0]))
            address = os.fsencode(name if name.startswith("\0") else f"/proc/self/fd/{target}")
            packed = struct.pack("H", socket.AF_UNIX) + address
            # Python's own sockets would change whether it blocks.
            _checked(ctypes.CDLL(None, use_errno=True).connect(theirs, packed, len(packed)))
        return True


def _name(pid: int, arguments: Sequence[int]) -> str | None:
    """The path or abstract name in a call's address, or None if it is of another family."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        address = os.pread(memory.fileno(), min(ctypes.c_uint(arguments[2]).value, _LONGEST_ADDRESS), arguments[1])
    if address[:2] != struct.pack("H", socket.AF_UNIX):
        return None
    return os.fsdecode(address[2:] if address[2:3] == b"\0" else address[2:].partition(b"\0")[0])


def _descriptor_of(thread: int, number: int) -> int:
    process = os.pidfd_open(int(Path(f"/proc/{thread}/status").read_bytes().partition(b"\nTgid:")[2].split()[0]))
    try:
        return _checked(ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, process, ctypes.c_int(number), 0))
    finally:
        os.close(process)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
