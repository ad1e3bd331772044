"""Telling the agent's changes from everyone else's, between two checkpoints.

Each path is noted just before the agent writes it, with what it holds then. Once the write is over, the path is
settled: if it changes again unannounced, someone else has changed it. The notes are logged, to outlast a crash.
"""

import fcntl
import json
import os
import signal
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from pydantic import TypeAdapter

from sprag.core.effects import Change, Entry, GitChange
from sprag.shell.line import Command
from sprag.workspace.boundary import Access
from sprag.workspace.git_state import GitWrites
from sprag.workspace.tree import Tree

if TYPE_CHECKING:
    from sprag.workspace.checkpoints import CheckpointStore

# Mode, size, time of modification and inode; empty where there is no file.
Mark = tuple[int, ...]
_SETTLE_AFTER = 0.02
_MOST_REMEMBERED = 20_000_000
SOMEONE_ELSES = "changed by someone else"


@dataclass
class _Written:
    before: Entry | None
    mark_before: Mark
    by_git: bool
    last_by_git: bool
    settled: Mark | None = None
    # Kept in case someone else saves over it: the file's inode while the agent has it open, and then its bytes.
    inode: int = 0
    content: bytes | None = None


class Authorship:
    """The notes on one call or hook, or on a run's jobs. If it is `guessed`, the writer of some change is unknown."""

    def __init__(self, store: "CheckpointStore", *, recovering: bool = False, of_jobs: bool = False) -> None:
        self.of_jobs = of_jobs
        # Jobs write at any time, each heard by a thread of its own.
        self.turn = threading.RLock()
        self.guessed = self.git_ran = False
        self.git: list[GitChange] = []
        # A file outside the workspace that git had to write, and couldn't.
        self.out_of_reach = ""
        self.repository_root = store.repository.root
        self._store, self._root = store, f"{store.root}/"
        self._written: dict[str, _Written] = {}
        self._unsettled: dict[str, tuple[int, float]] = {}
        self._git_writes: GitWrites | None = None
        self._looked, self._room = 0.0, _MOST_REMEMBERED
        self._saved_over: list[Change] = []
        self._work_done: dict[int, tuple[int, float]] = {}
        self._log = store.folder / ("written-by-jobs.jsonl" if of_jobs else "written.jsonl")
        if recovering:
            self._recover()
        else:
            self._log.write_bytes(b"")

    @property
    def is_unsettled(self) -> bool:
        return bool(self._unsettled)

    @property
    def names(self) -> list[str]:
        """The files that the agent wrote, of those that were there before."""
        return [name for name, written in self._written.items() if written.before and written.before.blob]

    @property
    def paths(self) -> list[str]:
        return list(self._written)

    def is_settled(self, name: str) -> bool:
        return not self.guessed and name in self._written and self._written[name].settled is not None

    def lose_track(self, *, git_ran: bool = False) -> None:
        """From here on, whatever changes counts as the agent's."""
        self.guessed, self.git_ran = True, self.git_ran or git_ran
        self._append(["guessed", self.git_ran])

    def note_git(self, changes: Sequence[GitChange]) -> None:
        self.git += changes
        self._append(["git", [asdict(change) for change in changes]])

    def note(self, accesses: Sequence[Access], pid: int, git: Command | None, *, may_destroy: bool) -> str | None:
        """Note what a process is about to do. If that would destroy something for good, name it instead."""
        with self.turn:
            return self._note_all(accesses, pid, git, may_destroy)

    def _note_all(self, accesses: Sequence[Access], pid: int, git: Command | None, may_destroy: bool) -> str | None:
        by_git = git is not None and git.brings_files
        for access in accesses:
            if git:
                self._git_writes = self._git_writes or GitWrites(self.repository_root)
                if self._git_writes.begin(access, git):
                    self._unsettled[""] = (pid, time.monotonic())
            for path in _with_all_below(access, self._store.is_left_out):
                if not path.startswith(self._root):
                    continue
                name = path.removeprefix(self._root)
                destroys = access.kind in ("write", "remove", "move", "replace")
                entry = self._store.entry_for(name)
                names = [entry, name] if destroys and entry != name and self._store.rescues(name, entry) else [entry]
                if not all(self._note(each, pid, by_git, destroys, may_destroy) for each in names):
                    return name
        return None

    def _note(self, name: str, pid: int, by_git: bool, destroys: bool, may_destroy: bool) -> bool:
        written = self._written.get(name)
        if written and self._is_saved_over(name, written):
            self._saved_over += (overtaken := self._as_it_was_left(name, written))
            self._append(["saved over", [asdict(change) for change in overtaken]])
            written = None
        if written is None:
            written = _Written(self._store.entry_now(name), self._mark(name), by_git, by_git)
        elif written.last_by_git == by_git and written.settled is None and not _needs_a_copy(written.before):
            self._unsettled[name], written.inode = (pid, time.monotonic()), 0
            return True

        if destroys and _needs_a_copy(written.before) and self._mark(name)[1:3] == written.mark_before[1:3]:
            assert written.before
            written.before = self._store.with_copy(name, written.before)
            if not (written.before.copy or may_destroy):
                return False
        written.by_git, written.last_by_git, written.settled = written.by_git or by_git, by_git, None
        written.inode, written.content = 0, None
        self._written[name], self._unsettled[name] = written, (pid, time.monotonic())
        self._log_written(name, written)
        return True

    def _log_written(self, name: str, written: _Written) -> None:
        before = written.before and vars(written.before)
        self._append(["written", name, before, written.mark_before, written.by_git, written.last_by_git])

    def settle(self, *, everything: bool = False) -> None:
        """Settle the paths whose writes are over, or `everything`."""
        with self.turn:
            self._settle(everything)

    def command_ended(self) -> None:
        """Settle what a command wrote. Other jobs may still be writing."""
        if self.of_jobs:
            time.sleep(_SETTLE_AFTER)
        self.settle(everything=not self.of_jobs)

    @property
    def has_news(self) -> bool:
        with self.turn:
            written = (self._mark(name) != it.mark_before for name, it in self._written.items())
            return self.guessed or bool(self.git or self._saved_over) or any(written)

    def start_afresh(self, now: Tree) -> None:
        """Forget what has been recorded, and go on following the files that a job still has open."""
        open_files = {name: it for name, it in self._written.items() if name in self._unsettled}
        self._written, self._saved_over, self.git, self._room = open_files, [], [], _MOST_REMEMBERED
        self._log.write_bytes(b"")
        if self.guessed:
            self.lose_track()
        for name, written in open_files.items():
            if not self._is_growing(name, now):
                written.before, written.mark_before = now.get(name), self._mark(name)
            self._log_written(name, written)

    def _is_growing(self, name: str, now: Tree) -> bool:
        """Whether a job is still writing a large file. Each state of it would have to be copied, so it waits."""
        return self.of_jobs and name in self._unsettled and _needs_a_copy(now.get(name))

    def _settle(self, everything: bool) -> None:
        now = time.monotonic()
        if not everything and now - self._looked < _SETTLE_AFTER:
            return
        status, marks = cache(_status), {}
        for name, (pid, since) in list(self._unsettled.items()):
            if not everything and (now - since < _SETTLE_AFTER or not self._has_moved_on(pid, status(pid), since)):
                continue
            if name == "" and self._git_writes:
                self.note_git(self._git_writes.end())
            elif (mark := self._settled(name, self._written[name], at_the_end=everything)) is None:
                continue
            else:
                self._written[name].settled = marks[name] = mark
            del self._unsettled[name]
        if marks:
            self._append(["settled", marks])
        self._looked = time.monotonic()

    def _settled(self, name: str, written: _Written, *, at_the_end: bool) -> Mark | None:
        """The path's mark as the agent left it, or None if it is still being written."""
        now = self._mark(name)
        if written.inode and now[3:] != (written.inode,):
            return (stat.S_IFREG, -1, 0, written.inode)
        mark = now if at_the_end else self._mark_if_closed(name)
        if mark is None:
            written.inode = now[3] if now else 0
        elif not at_the_end and mark and stat.S_ISREG(mark[0]) and mark[1] <= min(self._room, 1_000_000):
            with suppress(OSError), open(self._root + name, "rb") as file:
                written.content, self._room = file.read(mark[1]), self._room - mark[1]
        return mark

    def _has_moved_on(self, pid: int, status: tuple[bytes, int], since: float) -> bool:
        """Whether a process has finished the call that it was let go on with: it has ended, waits, or computes."""
        state, ticks = status
        ticks_then, then = self._work_done.get(pid, (0, 0.0))
        if then < since:
            self._work_done[pid] = ticks, time.monotonic()
        return state in (b"S", b"T", b"Z") or (then >= since and ticks > ticks_then)

    def _is_saved_over(self, name: str, written: _Written) -> bool:
        if written.settled is None:
            return bool(written.inode) and self._mark(name)[3:] != (written.inode,)
        return written.settled != self._mark(name)

    def _as_it_was_left(self, name: str, written: _Written) -> list[Change]:
        """The agent's change to a file that someone else has changed since."""
        if written.settled == written.mark_before:
            return []
        mode = written.settled[0] if written.settled else stat.S_IFREG
        after = Entry(mode, skipped=SOMEONE_ELSES) if written.settled != () else None
        if written.content is not None:
            after = Entry(mode, self._store.keep(written.content))
        elif stat.S_ISDIR(mode):
            after = Entry(mode)
        return (
            [replace(Change.of(name, written.before, after), by_git=written.by_git)] if after != written.before else []
        )

    def own(self, changes: Sequence[Change], now: Tree) -> list[Change]:
        """The agent's part of the changes that a scan found. Here `by_git` only says that git had a hand in one."""
        own = {}
        inodes = {written.mark_before[3] for written in self._written.values() if written.mark_before}
        for change in changes:
            # A file that has a second name changes with it.
            if change.name not in self._written and (self.guessed or self._is_linked(change, inodes)):
                own[change.name] = replace(change, by_git=self.git_ran)
        for name, written in self._written.items():
            after = self._store.entry_now(name) if name in self._store.rescued else now.get(name)
            if not self.guessed and self._is_saved_over(name, written):
                own |= {change.name: change for change in self._as_it_was_left(name, written)}
            elif written.before != after and not self._is_growing(name, now):
                by_git = written.by_git if after else written.last_by_git
                own[name] = replace(Change.of(name, written.before, after), by_git=by_git)
        return [*self._saved_over, *(own[name] for name in sorted(own))]

    def _is_linked(self, change: Change, inodes: set[int]) -> bool:
        with suppress(OSError):
            status = os.lstat(self._root + change.name)
            return stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and status.st_ino in inodes
        return False

    def _mark(self, name: str) -> Mark:
        try:
            status = os.lstat(self._root + name)
        except OSError:
            return ()
        if stat.S_ISDIR(status.st_mode):
            return (status.st_mode, 0, 0, 0)
        return (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino)

    def _mark_if_closed(self, name: str) -> Mark | None:
        """The path's mark, unless it is open for writing: the kernel grants no read lease then."""
        mark = self._mark(name)
        if not (mark and stat.S_ISREG(mark[0])):
            return mark
        with suppress(OSError), open(os.open(self._root + name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            # A lease that is broken sends a signal, and this one is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return self._mark(name)
        return None

    def _append(self, record: Sequence[Any]) -> None:
        self._open_log.write(f"{json.dumps(record)}\n".encode())

    @cached_property
    def _open_log(self) -> IO[bytes]:
        log = self._log.open("ab", buffering=0)
        weakref.finalize(self, log.close)
        return log

    def _recover(self) -> None:
        if not self._log.exists():  # Release 0.1.0 kept none.
            self.guessed = True
            return
        for line in self._log.read_text().split("\n")[:-1]:
            match json.loads(line):
                case ["guessed", git_ran]:
                    self.guessed, self.git_ran = True, git_ran
                case ["git", changes]:
                    self.git += TypeAdapter(list[GitChange]).validate_python(changes)
                case ["written", name, before, mark, by_git, last_by_git]:
                    self._written[name] = _Written(before and Entry(**before), tuple(mark), by_git, last_by_git)
                case ["saved over", changes]:
                    self._saved_over += TypeAdapter(list[Change]).validate_python(changes)
                case ["settled", marks]:
                    for name, mark in marks.items():
                        self._written[name].settled = tuple(mark)


def _needs_a_copy(entry: Entry | None) -> bool:
    return entry is not None and not entry.is_held and not entry.is_folder


def _with_all_below(access: Access, is_left_out: Callable[[str], bool]) -> Iterator[str]:
    """The path, and if a folder is moved from or to it, all that the folder holds."""
    yield access.path
    moved = access.path if access.kind == "move" else access.source
    if moved and os.path.isdir(moved) and not (os.path.islink(moved) or is_left_out(access.path)):
        for folder, folders, files in os.walk(moved):
            there = access.path + folder.removeprefix(moved)
            yield from (f"{there}/{name}" for name in (*folders, *files))
            folders[:] = [name for name in folders if not is_left_out(f"{there}/{name}")]


def _status(pid: int) -> tuple[bytes, int]:
    """A thread's state, and the time that it has spent outside the kernel."""
    try:
        fields = Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return b"Z", 0
    return fields[0], int(fields[11])
