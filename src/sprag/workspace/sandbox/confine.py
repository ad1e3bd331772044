"""Applies a Landlock ruleset and a seccomp filter to itself, drops its privileges, and becomes the command.

A program of its own, on the standard library alone. Arguments: the ruleset's descriptor (or -1); the filter in hex;
the command.
"""

import ctypes
import os
import signal
import sys

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1


class Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("filter", ctypes.c_char_p))


def check(result: int, what: str) -> None:
    if result != 0:
        sys.exit(f"The sandbox could not be set up: {what}: {os.strerror(ctypes.get_errno())}")


def main() -> None:
    ruleset, rules, command = int(sys.argv[1]), bytes.fromhex(sys.argv[2]), sys.argv[3:]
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
    check(libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), ctypes.byref(program)), "seccomp")

    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
