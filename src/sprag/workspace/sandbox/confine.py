"""Applies a Landlock ruleset and a seccomp filter to itself, drops its privileges, and becomes the command.

A program of its own, on the standard library alone. Arguments: the ruleset's descriptor (or -1); that of a socket
to send the filter's listener to (or -1); the filter in hex; the command.
"""

import _socket
import ctypes
import os
import signal
import sys

PR_SET_NO_NEW_PRIVS = 38
SECCOMP, SET_MODE_FILTER = {"x86_64": 317, "aarch64": 277}, 1
NEW_LISTENER, WAIT_KILLABLE_RECV = 1 << 3, 1 << 5
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1


class Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("filter", ctypes.c_char_p))


def check(result: int, what: str) -> None:
    if result < 0:
        sys.exit(f"The sandbox could not be set up: {what}: {os.strerror(ctypes.get_errno())}")


def main() -> None:
    ruleset, tracker, rules, command = int(sys.argv[1]), int(sys.argv[2]), bytes.fromhex(sys.argv[3]), sys.argv[4:]
    libc = ctypes.CDLL(None, use_errno=True)
    check(libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))), "no_new_privs")

    # Root keeps one capability, so that it can write a workspace that is mounted from another user.
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    check(libc.capget(header, sets), "capget")
    kept = sets[1] & CAP_DAC_OVERRIDE
    check(libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)), "capset")

    if ruleset >= 0:
        check(libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0), "Landlock")
        os.close(ruleset)
    program = Program(len(rules) // 8, rules)
    flags = NEW_LISTENER | WAIT_KILLABLE_RECV if tracker >= 0 else 0
    check(
        listener := libc.syscall(SECCOMP[os.uname().machine], SET_MODE_FILTER, flags, ctypes.byref(program)), "seccomp"
    )
    if tracker >= 0:
        line = _socket.socket(fileno=tracker)
        line.sendmsg([b"l"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))])
        line.close()

    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
