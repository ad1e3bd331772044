"""Hearing from the kernel, before it happens, of each change that a command makes to a file, and deciding on it.

The command waits while Sprag looks. A program could change a path after it has been read, so this is a record of an
agent's work and a stop for a careless one. It is no boundary: that is the sandbox's job.
"""

import asyncio
import ctypes
import errno
import fcntl
import os
import re
import select
import socket
import struct
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sprag.errors import SpragError
from sprag.shell.line import Command
from sprag.util.paths import prefixes
from sprag.util.text import some
from sprag.workspace import git_rules
from sprag.workspace.boundary import DESTROY, Access, Policy, Tier
from sprag.workspace.sandbox.seccomp import BIND, CONNECT, PATH_CALLS, WRITING, PathCall
from sprag.workspace.unix_sockets import OwnSockets

if TYPE_CHECKING:
    from sprag.workspace.authorship import Authorship

# From <linux/seccomp.h>.
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE, _SYNC_WAKE_UP = 1, 1
_AT_FDCWD, _LONGEST_PATH, _MOST_LINKS = -100, 4096, 8
_OWN_PROC = re.compile(r"/proc/(thread-)?self/|/dev/(?=fd/)")

GO_AHEAD, ALREADY_DONE = 0, -1
READ_ONLY = "The sandbox kept the command from changing {paths}: read-only to you. Tell the user if that must change."


class Tracker:
    """Follows one command. `refused` gets the protected paths that it was kept from; `spared`, what needs approval.

    `written` gets the paths that it wrote, and `unread` the hidden ones that it tried to read.
    """

    def __init__(self, policy: Policy, tier: Tier, authorship: "Authorship | None" = None) -> None:
        self.refused: dict[str, None] = {}
        self.spared: dict[str, None] = {}
        self.written: set[str] = set()
        self.unread: set[Path] = set()
        self._policy, self._tier, self._authorship = policy, tier, authorship
        self._sockets: OwnSockets | None = None
        self._writable, self._unreadable = prefixes(policy.writable), prefixes(policy.unreadable)
        # Letter case is ignored, as it is by the file systems that a teammate may check the project out on.
        self._protected = tuple(map(str.lower, prefixes(policy.protected)))
        self._lent = tuple(map(str.lower, prefixes(policy.lent)))
        self._repositories = prefixes(policy.repositories)
        self._git_lines: dict[int, Command] = {}
        self._new_in_git: set[str] = set()

    @asynccontextmanager
    async def observing(self) -> AsyncIterator[tuple[int, list[str], dict[str, str]]]:
        """Follow the command that runs in the block. `Untracked.observing` explains what is given."""
        # Git would follow such a file to another repository's settings. No one else ever makes one.
        absent = [path for path in self._policy.protected if path.name == "commondir" and not os.path.lexists(path)]
        try:
            with self.listening() as descriptor:
                yield descriptor, [], {}
        finally:
            for path in filter(os.path.lexists, absent):
                path.unlink()
            if self._authorship:
                await asyncio.to_thread(self._authorship.command_ended)

    def notes(self, root: Path) -> list[str]:
        names = [os.path.relpath(path, root) for path in self.refused]
        return [READ_ONLY.format(paths=some(names))] if names else []

    @contextmanager
    def listening(self) -> Iterator[int]:
        """Give the descriptor that the command is to send its listener to, and answer that until the block ends."""
        ours, theirs = socket.socketpair()
        thread = threading.Thread(target=self._serve, args=[ours], daemon=True)
        with ours, theirs:
            thread.start()
            try:
                yield theirs.fileno()
            finally:
                ours.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _serve(self, line: socket.socket) -> None:
        for listener in socket.recv_fds(line, 1, 1)[1]:
            with open(listener, "rb", buffering=0):
                with suppress(OSError):
                    fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
                poll = select.poll()
                poll.register(listener, select.POLLIN)
                poll.register(line, select.POLLIN)
                while True:
                    ready = poll.poll(20 if self._authorship and self._authorship.is_unsettled else None)
                    if ready and ready != [(listener, select.POLLIN)]:
                        return
                    if ready:
                        self._answer(listener)
                    if self._authorship:
                        self._authorship.settle()

    def _answer(self, listener: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        with suppress(FileNotFoundError):  # the process has been killed meanwhile
            fcntl.ioctl(listener, _RECEIVE, notification)
            id, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            try:
                if number in (BIND, CONNECT):
                    verdict = self._decide_on_socket(pid, number, arguments)
                else:
                    verdict = self._decide(
                        pid, self._redirected(partial(_accesses, pid, PATH_CALLS[number], arguments))
                    )
            except PermissionError:
                verdict = GO_AHEAD
                if self._authorship:
                    self._authorship.lose_track()
            except (OSError, SpragError) as error:
                verdict = getattr(error, "errno", None) or errno.EIO
            flags = _CONTINUE if verdict == GO_AHEAD else 0
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(id, 0, -max(verdict, 0), flags))

    def _redirected(self, look: Callable[[], list[Access]]) -> list[Access]:
        """What a call does, once the links on its way to the user's caches have become copies."""
        accesses, redirect = look(), self._policy.before_writing
        outward = [it.path for it in accesses if it.kind != "read" and not it.path.startswith(self._writable)]
        return look() if redirect and [path for path in outward if redirect(path)] else accesses

    def _decide_on_socket(self, pid: int, number: int, arguments: Sequence[int]) -> int:
        def resolve(pid: int, name: str) -> str:
            return _resolve(pid, f"/proc/{pid}/cwd", name, follow=True)

        self._sockets = self._sockets or OwnSockets(
            resolve, has_internet=self._policy.network or self._tier.has_loopback
        )
        try:
            if number == CONNECT:
                return ALREADY_DONE if self._sockets.connect(pid, arguments) else GO_AHEAD
            self._sockets.note_bind(pid, arguments)
        except OSError as error:
            return error.errno or errno.EACCES
        return GO_AHEAD

    def _decide(self, pid: int, accesses: Sequence[Access]) -> int:
        """Return an error number for the call, or `GO_AHEAD`, or `ALREADY_DONE`."""
        for access in accesses:
            if verdict := self._objection(pid, access):
                return verdict
        writes = [access for access in accesses if access.kind != "read" and access.path.startswith(self._writable)]
        if self._authorship and writes:
            git = self._git_line(pid)
            self.written.update(access.path for access in writes)
            if doomed := self._authorship.note(writes, pid, git, may_destroy=DESTROY in self._policy.permits):
                self.spared[f"checkpoints can hold no copy of {doomed}"] = None
                return errno.EPERM
        return GO_AHEAD

    def _objection(self, pid: int, access: Access) -> int:
        path = f"{access.path}/"
        if access.kind == "read":
            # git compares a tracked file with its index. Its attributes keep it from printing one.
            if not path.startswith(self._unreadable) or (path.lower().startswith(self._lent) and self._git_line(pid)):
                return GO_AHEAD
            self.unread.add(Path(access.path))
            return GO_AHEAD if _is_covered(pid, access.path) else errno.EACCES
        if not path.startswith(self._writable):
            if self._authorship and path.startswith(f"{self._authorship.repository_root}/"):
                self._note_out_of_reach(pid, access, self._authorship)
            # Landlock lets a command change the mode and times of any file of the user's.
            unconfined = access.kind in ("mode", "time") and not self._tier.hides_in_the_workspace
            return errno.EPERM if unconfined and path.startswith("/") and not path.startswith("/dev/") else GO_AHEAD

        if self._is_protected(pid, access):
            if (
                access.source
                and self._git_line(pid)
                and git_rules.replace_config(access, approved=DESTROY in self._policy.permits)
            ):
                return ALREADY_DONE
            # This is how `git init` finds out whether the file system keeps modes.
            if access.kind == "mode" and access.path.endswith("/.git/config") and self._git_line(pid):
                return GO_AHEAD
            if asking := next((it for it in self._policy.rules if it.asks and it.matches(access.path)), None):
                self.spared[asking.reason] = None
            else:
                self.refused[access.path] = None
            return errno.EROFS
        is_in_git = path.startswith(self._repositories) or (
            access.kind == "move" and any(folder.startswith(path) for folder in self._repositories)
        )
        if not is_in_git or DESTROY in self._policy.permits:
            return GO_AHEAD
        if reason := git_rules.what_it_destroys(access, self._git_line(pid), self._new_in_git):
            self.spared[reason] = None
        return errno.EPERM if reason else GO_AHEAD

    def _note_out_of_reach(self, pid: int, access: Access, authorship: "Authorship") -> None:
        if access.kind in ("write", "remove") and (git := self._git_line(pid)) and git.brings_files:
            authorship.out_of_reach = access.path

    def _is_protected(self, pid: int, access: Access) -> bool:
        path = f"{access.path}/".lower()
        if access.kind == "mkdir" and os.path.lexists(access.path):
            return False
        # A folder above a protected path can't be swapped for another, or for a link.
        swaps = access.kind in ("move", "replace", "create")
        if path.startswith(self._protected) or (swaps and any(it.startswith(path) for it in self._protected)):
            return True
        is_lent = path.startswith(self._lent) or (swaps and any(it.startswith(path) for it in self._lent))
        is_ruled = any(rule.matches(access.path) for rule in self._policy.rules)
        return (is_lent or is_ruled) and not (self._policy.lent and self._git_line(pid))

    def _git_line(self, pid: int) -> Command | None:
        """If the process is git, the outermost git command that it is a part of."""
        if not _is_git(pid):
            return None
        if pid not in self._git_lines:
            lines, above = [], pid
            while above not in (0, 1, os.getpid()):
                if _is_git(above):
                    words = os.fsdecode(Path(f"/proc/{above}/cmdline").read_bytes()).split("\0")[:-1]
                    lines.append(Command(tuple(words or ["git"]), (".",)))
                above = parent_of(above)
            # git runs what an alias stands for as a command of its own.
            real = [line for line in lines if self._policy.aliases.isdisjoint(line.plain.split()[1:2])]
            self._git_lines[pid] = (real or lines or [Command(("git",), (".",))])[-1]
        return self._git_lines[pid]


def _is_covered(pid: int, path: str) -> bool:
    """Whether a mount still hides a file from a process. One is lost when an editor saves the file by renaming."""
    with suppress(OSError):
        return not os.path.samefile(f"/proc/{pid}/root{path}", path)
    return False


def parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _is_git(pid: int) -> bool:
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).partition("-")[0] == "git"
    return False


def _accesses(pid: int, call: PathCall, arguments: Sequence[int]) -> list[Access]:
    """What a system call is about to do. A path that leads nowhere is left out, since the call will fail."""
    found: list[Access] = []
    for kind, folder, name in call.paths:
        if call.flags is not None and not arguments[call.flags] & WRITING:
            kind = "read"
        descriptor = _AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
        start = f"/proc/{pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{pid}/fd/{descriptor}"
        try:
            text = _read_string(pid, arguments[name]) if name is not None and arguments[name] else ""
            follow = kind in ("read", "write", "mode", "link")
            path = _resolve(pid, start, text, follow=follow) if text else os.readlink(start)
        except OSError as error:
            if isinstance(error, PermissionError) and error.filename == f"/proc/{pid}/mem":
                raise
            return []
        found.append(Access(kind, path, found[0].path if kind == "replace" else ""))
    return found


def _read_string(pid: int, address: int) -> str:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0])
    finally:
        os.close(memory)


def _resolve(pid: int, start: str, name: str, *, follow: bool) -> str:
    """The real path that a name has for a process, which has its own mounts and its own /proc/self."""
    for _ in range(_MOST_LINKS):
        if own := _OWN_PROC.match(name):
            seen = f"/proc/{pid}/{name[own.end() :]}"
        else:
            seen = f"/proc/{pid}/root/.{name}" if name.startswith("/") else f"{start}/{name}"
        folder, last = os.path.split(seen.rstrip("/"))
        if last in (".", ".."):
            folder, last = seen, ""
        if not (follow and last and os.path.islink(seen)):
            break
        start, name = folder, os.readlink(seen)
    descriptor = os.open(folder, os.O_PATH)
    try:
        return os.path.join(os.readlink(f"/proc/self/fd/{descriptor}"), last).rstrip("/")
    finally:
        os.close(descriptor)
