"""Holds the namespaces that a run's commands share, and mounts and makes sockets in them when Sprag asks.

A program of its own, on the standard library alone. Its argument is the descriptor of a socket to Sprag, and it ends
when that closes. Each request is words with NUL between them; each answer is an error number, and any descriptors.
"""

import _socket
import ctypes
import os
import sys

MS_BIND = 4096


def answer(line: _socket.socket, number: int, descriptors: list[int]) -> None:
    rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    line.sendmsg([b"%d" % number], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if rights else [])
    for descriptor in descriptors:
        os.close(descriptor)


def carry_out(verb: bytes, words: list[bytes]) -> list[int]:
    if verb == b"socket":
        return [_socket.socket(int(words[0])).detach()]
    if verb == b"open":
        return [os.open(word, os.O_RDONLY) for word in words]
    # Folders are named by descriptor, so that no character of a path can be taken for an option.
    opened = [os.open(word, os.O_PATH | os.O_NOFOLLOW) for word in words]
    *sources, target = (b"/proc/self/fd/%d" % descriptor for descriptor in opened)
    mount = ctypes.CDLL(None, use_errno=True).mount
    if verb == b"bind":
        failed = mount(sources[0], target, None, ctypes.c_ulong(MS_BIND), None)
    else:
        options = b"lowerdir=%b,upperdir=%b,workdir=%b,userxattr" % tuple(sources)
        failed = mount(b"overlay", target, b"overlay", ctypes.c_ulong(0), options)
    for descriptor in opened:
        os.close(descriptor)
    if failed:
        raise OSError(ctypes.get_errno(), "mount")
    return []


def main() -> None:
    line = _socket.socket(fileno=int(sys.argv[1]))
    while request := line.recv(1 << 16):
        verb, *words = request.split(b"\0")
        try:
            answer(line, 0, carry_out(verb, words))
        except OSError as error:
            answer(line, error.errno or 1, [])


if __name__ == "__main__":
    main()
