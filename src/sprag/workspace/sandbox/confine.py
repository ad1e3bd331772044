"""Applies a Landlock ruleset and a seccomp filter to itself, drops its privileges, and becomes the command.

A program of its own, on the standard library alone. Arguments: the ruleset's descriptor (or -1); that of a socket
to send the filter's listener to (or -1); the filter in hex; the command.

With only the descriptor of a socket to Sprag, it is the first process of a sandbox that is kept. It then does the same
in a child for each command that Sprag sends, one at a time, and ends all that the command started.
"""

import _socket
import ctypes
import fcntl
import marshal
import os
import select
import signal
import sys

PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_NO_NEW_PRIVS = 4, 15, 38
SECCOMP, SET_MODE_FILTER = {"x86_64": 317, "aarch64": 277}, 1
NEW_LISTENER, WAIT_KILLABLE_RECV = 1 << 3, 1 << 5
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
libc = ctypes.CDLL(None, use_errno=True)


class Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("filter", ctypes.c_char_p))


def check(result: int, what: str) -> None:
    if result < 0:
        sys.exit(f"The sandbox could not be set up: {what}: {os.strerror(ctypes.get_errno())}")


def become(words: list[str], environment: dict[str, str]) -> None:
    ruleset, tracker, rules, command = int(words[0]), int(words[1]), bytes.fromhex(words[2]), words[3:]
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
    os.execve(command[0], command, environment)


def start(request: int, given: list[int]) -> int:
    """Start a command in a child, which gets the descriptors under the numbers that the request has for them."""
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        numbers, folder, environment, words = marshal.loads(os.pread(request, os.fstat(request).st_size, 0))
        moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for descriptor in given]
        for descriptor, number in zip(moved, numbers, strict=True):
            os.dup2(descriptor, number)
        os.setsid()
        os.chdir(folder)
        become(words, environment)
    except BaseException as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    os._exit(126)


def wait(shell: int, line: int, wakeup: int) -> int:
    """The shell's exit code, or that of a kill if Sprag speaks or dies first."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == shell:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if not pid and line in select.select([wakeup, line], [], [])[0]:
            return 137
        if not pid:
            os.read(wakeup, 512)


def end_all() -> None:
    try:
        while True:
            os.kill(-1, signal.SIGKILL)
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        return


def serve(control: _socket.socket) -> None:
    """A command can't kill the first process of its namespace, nor look into one that isn't dumpable."""
    if os.getpid() != 1:
        sys.exit("The sandbox could not be set up: it has no processes of its own.")
    check(libc.prctl(PR_SET_DUMPABLE, ctypes.c_ulong(0)), "dumpable")
    libc.prctl(PR_SET_NAME, b"init")
    os.set_inheritable(control.fileno(), False)
    wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    control.send(b"ready")
    while rights := control.recvmsg(1, 256, _socket.MSG_CMSG_CLOEXEC)[1]:
        line, request, *given = memoryview(rights[0][2]).cast("i")
        shell = start(request, given)
        for descriptor in (request, *given):
            os.close(descriptor)
        code = wait(shell, line, wakeup)
        end_all()
        os.write(line, b"%d" % code)
        os.close(line)


if __name__ == "__main__":
    if sys.argv[2:]:
        become(sys.argv[1:], dict(os.environ))
    else:
        serve(_socket.socket(fileno=int(sys.argv[1])))
