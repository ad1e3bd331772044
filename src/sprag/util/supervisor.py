"""Runs one command, and ends every process that it started when it exits, or Sprag asks, or Sprag dies.

A program of its own, on the standard library alone. Arguments: the descriptor of a socket to Sprag (or -1, to watch
the parent process instead); the descriptors of namespaces to enter; a count; that many words of a command to run if
Sprag dies; the command.
"""

import ctypes
import os
import select
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def kill(pid: int) -> None:
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return


def end_all(shell: int) -> None:
    """Kill our children until there are none. As a subreaper, we inherit each orphan, whatever its session."""
    kill(-shell)
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in children():
                    kill(pid)
                select.select([], [], [], 0.002)
    except ChildProcessError:
        return


def wait(shell: int, line: int, wakeup: int, parent: int) -> int:
    """The shell's exit code, or that of a kill if Sprag speaks or dies first."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == shell:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        ready = [] if pid else select.select([wakeup, line] if line >= 0 else [wakeup], [], [], 0.2)[0]
        if line in ready or os.getppid() != parent or (ready and signal.SIGTERM in os.read(wakeup, 512)):
            return 137


def dismissed(line: int, code: int) -> bool:
    try:
        os.write(line, b"%d" % code)
        while word := os.read(line, 16):
            if b"d" in word:
                return True
    except OSError:
        pass
    return False


def main() -> None:
    line, count = int(sys.argv[1]), int(sys.argv[3])
    if_orphaned, command = sys.argv[4 : 4 + count], sys.argv[4 + count :]
    for namespace in map(int, sys.argv[2].split()):
        if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
            sys.exit(f"The sandbox could not be set up: {os.strerror(ctypes.get_errno())}")
        os.close(namespace)
    parent = os.getppid()
    if line >= 0:
        os.set_inheritable(line, False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeup, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)

    shell = os.posix_spawn(command[0], command, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ])
    code = wait(shell, line, wakeup, parent)
    end_all(shell)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    if not dismissed(line, code) and if_orphaned:
        os.execv(if_orphaned[0], if_orphaned)
    sys.exit(code)


if __name__ == "__main__":
    main()
