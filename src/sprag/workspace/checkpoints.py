"""Checkpoints: copies of the workspace in a git directory of Sprag's own, and what changed between two of them."""

import asyncio
import marshal
import os
import shutil
import sqlite3
import stat
import threading
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter

from sprag.core.effects import Change, Entry, GitChange, merged
from sprag.core.events import CheckpointTaken, FilesChanged
from sprag.core.messages import Call
from sprag.core.run import Run
from sprag.errors import RunBusy
from sprag.util.git import Repository
from sprag.util.paths import BUILD_OUTPUT, CACHES, locked, private_folder, state_folder, workspace_state
from sprag.util.programs import trusted_program
from sprag.util.text import short_hash, some
from sprag.workspace.authorship import Authorship
from sprag.workspace.boundary import Boundary
from sprag.workspace.objects import Import, Objects
from sprag.workspace.provenance import Provenance
from sprag.workspace.tree import (
    LARGEST_COPY,
    Inotify,
    Scanner,
    Stamp,
    Tree,
    advance,
    born_before,
    can_be_watched,
    large_entry,
    read_entry,
    stamp_of,
)

FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS seen (path BLOB PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
"""
_UNSURE: Stamp = (0, 0, 0, 0)
_GRACE_NS = 400_000_000
_MOST_COPIES = 1000
_REPACK_AFTER = 16_000_000
_findings = TypeAdapter(tuple[list[Change], list[GitChange], bool])


def store_folder(root: Path) -> Path:
    return workspace_state(root) / f"checkpoints-{FORMAT}"


def objects_of(root: Path) -> Objects:
    """A workspace's checkpoints for reading, which needs neither the workspace nor its lock."""
    return Objects(store_folder(root) / "git", trusted_program("git", root))


def run_ref(run_id: str) -> str:
    return f"refs/runs/{short_hash(run_id)}"


def kept_refs(run_id: str) -> str:
    """The folder of the refs to what was copied between a run's checkpoints."""
    return f"refs/kept/{short_hash(run_id)}"


def hold_workspace(root: Path, held: ExitStack) -> None:
    """Lock this folder for writing. Shared locks on those above it keep out a run in any of them."""
    locks = private_folder(state_folder() / "locks")
    try:
        for folder in (root, *root.parents):
            held.enter_context(locked(locks / short_hash(folder), shared=folder != root))
    except BlockingIOError:
        held.close()
        raise RunBusy(
            f"The workspace {root} is busy: another run is writing to it. Wait, or work on a branch."
        ) from None


class CheckpointStore:
    """One workspace's checkpoints. Its methods block, so call them in a thread.

    `seen.db` remembers the last checkpoint, and which run's call is under way, so that a crash loses neither.
    """

    def __init__(self, root: Path, run_id: str, boundary: Boundary) -> None:
        self.root = root
        self.folder = store_folder(root)
        self.repository = boundary.repository
        self.objects = Objects(self.folder / "git", self.repository.program)
        # While a checkpoint is open, this takes the notes on who writes what.
        self.authorship: Authorship | None = None
        # From the start of the first job, this takes the notes on what jobs write. Each snapshot sets those aside.
        self.by_jobs: Authorship | None = None
        # The large files in left-out folders that the call under way has changed.
        self.rescued: set[str] = set()
        self._opened = time.time_ns()
        self._run_id = run_id
        self.boundary = boundary
        self._held = ExitStack()
        self._inotify = Inotify() if can_be_watched(root) else None
        self._scanner = Scanner(root, self._may_leave_out, self._inotify)
        # The files whose stamps are too fresh to be trusted.
        self._unsure: set[str] = set()
        self._mutex = threading.Lock()
        self._stamps: dict[str, Stamp] = {}
        self._entries: Tree = {}
        self._skipped: set[str] = set()
        self._copies: dict[tuple[str, str], str] = {}
        self._copies_made = self._rewritten = 0
        self._has_ref: bool | None = None

    def close(self) -> None:
        with self._mutex:
            self._held.close()
            if self._inotify:
                self._inotify.close()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        hold_workspace(self.root, self._held)
        private_folder(self.folder)
        self.objects.git.run("init", "--quiet", "--bare", "--template=", "--object-format=sha1")
        # Left by a kill. Nobody else can hold it, since we hold the workspace.
        (self.objects.folder / f"{run_ref(self._run_id)}.lock").unlink(missing_ok=True)
        db = sqlite3.connect(self.folder / "seen.db", check_same_thread=False)
        self._held.callback(db.close)
        db.executescript(_SCHEMA)
        tree = db.execute("SELECT value FROM facts WHERE name = 'tree'").fetchone()
        if tree and tree[0] and not self.objects.has(tree[0]):
            db.executescript("DELETE FROM seen; DELETE FROM facts;")
        for path, data in db.execute("SELECT path, data FROM seen"):
            self._stamps[name := os.fsdecode(path)], fields = marshal.loads(data)
            self._entries[name] = Entry(*fields)
        self._skipped = {name for name, entry in self._entries.items() if entry.skipped and entry.is_folder}
        return db

    def _fact(self, name: str) -> str:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return str(row[0]) if row else ""

    def _set(self, name: str, value: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", [name, value])

    def enter_also(self, names: Iterable[str]) -> None:
        """From now on, copy the dependency and build folders that have these names."""
        self._scanner.wanted.update(names)

    def pin(self, names: Iterable[str]) -> None:
        """From now on, copy these files even if they lie in a folder that is left out. Only the workspace's count."""
        self._scanner.pinned.update(name for name in names if name.partition("/")[0] not in (".", ".."))

    def begin(self, token: str) -> tuple[str, tuple[str, ...], list[str]]:
        """Take a checkpoint. Return its tree, the user's commits the first time, and what is too big to copy."""
        with self._mutex, self._db:
            first = self._has_ref is None
            self._snapshot(commit_anyway=first)
            self._set("under way", f"{token} {self._run_id}")
            self._set("begun", str(time.time_ns()))
            self.authorship, self._copies_made, self.rescued = Authorship(self), 0, set()
            self.beat()
            too_big = set(self._scanner.oversized)
            if first:
                too_big |= {name for name, entry in self._entries.items() if not (entry.is_folder or entry.can_be_held)}
            return self._fact("tree"), self.repository.tips() if first else (), sorted(too_big)

    def end(self, token: str) -> tuple[list[Change], list[GitChange], bool]:
        """What the agent has changed since `begin`, in files and in git, and whether that is a guess.

        It is found even if a crash came between.
        """
        with self._mutex, self._db:
            if self._fact("under way"):
                self._snapshot(commit_anyway=False)
            found_for, _, text = self._fact(f"findings {self._run_id}").partition(" ")
            return _findings.validate_json(text) if found_for == token else ([], [], False)

    def follow_jobs(self) -> None:
        with self._mutex, self._db:
            if self.by_jobs is None:
                self._set("jobs of", f"{time.time_ns()} {self._run_id}")
                self.by_jobs = Authorship(self, of_jobs=True)

    def has_news_of_jobs(self) -> bool:
        with self._mutex:
            is_left_by_a_crash = self.by_jobs is None and self._fact("jobs of").endswith(f" {self._run_id}")
            return is_left_by_a_crash or bool(
                self._fact(f"jobs {self._run_id}") or (self.by_jobs and self.by_jobs.has_news)
            )

    def changed_by_jobs(self) -> tuple[str, list[Change], list[GitChange], bool]:
        """The workspace's tree, and as `end` gives it, what jobs have changed since `forget_jobs`."""
        with self._mutex, self._db:
            self._snapshot(commit_anyway=self._has_ref is None)
            return self._fact("tree"), *self._set_aside(self._run_id)

    def forget_jobs(self, *, all_have_ended: bool) -> None:
        with self._mutex, self._db:
            self._set(f"jobs {self._run_id}", "")
            if all_have_ended:
                self._set("jobs of", "")
                self.by_jobs = None

    def _set_aside(self, run_id: str) -> tuple[list[Change], list[GitChange], bool]:
        return _findings.validate_json(self._fact(f"jobs {run_id}") or "[[], [], false]")

    def is_left_out(self, path: str) -> bool:
        """Whether checkpoints will never look at what is in this folder."""
        name = path.removeprefix(f"{self.root}/")
        return name == path or self.entry_for(f"{name}/*") != f"{name}/*"

    def entry_for(self, name: str) -> str:
        """The name itself, or the left-out folder that it is in. Files in a folder that is merely too big count."""
        if name in self._scanner.pinned or name.partition("/")[0] in self._scanner.oversized:
            return name
        parts = name.split("/")
        for depth, part in enumerate(parts[:-1], start=1):
            if part in CACHES or part == ".git" or "/".join(parts[:depth]) in self._skipped:
                return "/".join(parts[:depth])
        return name

    def rescues(self, name: str, folder: str) -> bool:
        """Whether a file in a left-out folder is copied after all. A large, old one may be no product of the build."""
        with suppress(OSError):
            if (
                os.path.basename(folder) in BUILD_OUTPUT
                and (status := (self.root / name).lstat()).st_size > LARGEST_COPY
            ):
                self.rescued.update([name] if status.st_mtime_ns < self._opened else [])
        return name in self.rescued

    def entry_now(self, name: str) -> Entry | None:
        """What is at a path at this moment. If the last checkpoint doesn't hold that, it is stored now."""
        path, known = self.root / name, self._entries.get(name)
        is_unscanned = "/" in name and name.partition("/")[0] in self._scanner.oversized
        if is_unscanned and not path.is_dir():
            self.pin([name])
        try:
            status = path.lstat()
        except OSError:
            return None
        mode = status.st_mode
        if stat.S_ISDIR(mode) or path.name == ".git":
            return None if is_unscanned or path.name in CACHES else known if known and known.skipped else Entry(mode)
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            return None
        if status.st_size > LARGEST_COPY or not os.access(path, os.R_OK, follow_symlinks=False):
            return large_entry(status)
        if self._stamps.get(name) == stamp_of(status):
            return known
        entry, data = read_entry(path, mode)
        if entry != known and not self._keep(data):
            return large_entry(status)
        return entry

    def with_copy(self, name: str, entry: Entry) -> Entry:
        """A large file's entry with a copy of the file, if there is room for one."""
        path = self.root / name
        if (name, entry.skipped) not in self._copies and entry.can_be_held and os.access(path, os.R_OK):
            size = path.stat().st_size
            if shutil.disk_usage(self.folder).free > 3 * size and (blob := self._keep(path)):
                self._copies[name, entry.skipped] = blob
                self._rewritten += size
        return replace(entry, copy=self._copies.get((name, entry.skipped), ""))

    def keep(self, content: Path | bytes) -> str:
        return self.objects.keep(content, kept_refs(self._run_id))

    def _keep(self, content: Path | bytes) -> str | None:
        self._copies_made += 1
        return self.keep(content) if self._copies_made <= _MOST_COPIES else None

    def beat(self) -> None:
        """Mark this process as alive, so that what changes after a crash isn't taken for the agent's work."""
        (self.folder / "alive").touch()

    def _snapshot(self, *, commit_anyway: bool) -> None:
        jobs = self.by_jobs or (Authorship(self, recovering=True, of_jobs=True) if self._fact("jobs of") else None)
        # A job's next write waits until this is over.
        with jobs.turn if jobs else nullcontext():
            self._compare(jobs, commit_anyway)

    def _compare(self, jobs: Authorship | None, commit_anyway: bool) -> None:
        under_way, after_a_crash = self._fact("under way"), self._has_ref is None
        began = time.time_ns()
        authorship = self.authorship or (Authorship(self, recovering=True) if under_way else None)
        if self.authorship:
            self.authorship.settle(everything=True)
        elif authorship:
            self.pin(authorship.names)
        if self.by_jobs:
            self.by_jobs.settle()
        elif jobs:
            self.pin(jobs.names)
        # A write through a memory map is not heard of, nor is a new link's other name.
        written = [name for notes in (authorship, jobs) if notes for name in notes.paths]
        found, skipped = self._scanner.changes(self._stamps, [*self._unsure, *written]), self._scanner.skipped
        found = {name: self._stamps.get(name) for name in (skipped ^ self._skipped) - {""}} | found
        self._unsure |= found.keys()  # If this checkpoint fails, the next looks at them again.
        stamps = {name: stamp for name, stamp in found.items() if stamp}
        changes = self._commit(sorted(found), stamps, skipped, commit_anyway)

        advance(self._entries, changes)

        made_by = partial(self._made_by, changes=changes, stamps=stamps, skipped=skipped, after_a_crash=after_a_crash)
        own = made_by(authorship, int(self._fact("begun"))) if authorship else []
        by_jobs = []
        if jobs:
            by_jobs = made_by(jobs, int(self._fact("jobs of").partition(" ")[0]))
            own = self._set_jobs_aside(jobs, by_jobs, own, changes)
        if authorship:
            token, _, run_id = under_way.partition(" ")
            findings = _findings.dump_json((own, authorship.git, authorship.guessed)).decode()
            self._set(f"findings {run_id}", f"{token} {findings}")
            self._set("under way", "")
        self._remember(found, began)
        self._skipped, self.authorship = skipped, None
        if not after_a_crash:
            names = {change.name for change in (*own, *by_jobs)}
            self.boundary.note_changes(sorted(names), by_others=False)
            self.boundary.note_changes([it.name for it in changes if it.name not in names], by_others=True)
        if self._rewritten > _REPACK_AFTER:
            # Packed together, the versions of a file that changes a little at a time are stored as differences.
            self.objects.git.ask("-c", "pack.threads=1", "repack", "--geometric=2", "-d", "-q", "--window=4")
            self._rewritten = 0

    def _set_jobs_aside(
        self, jobs: Authorship, by_jobs: Sequence[Change], by_the_call: Sequence[Change], found: Sequence[Change]
    ) -> list[Change]:
        """Keep the jobs' changes until they are recorded. Return the call's, with each file that both changed."""
        run_id = self._fact("jobs of").partition(" ")[2]
        earlier, git, _ = self._set_aside(run_id)
        shared = {it.name for it in by_the_call} & {it.name for it in (*earlier, *by_jobs)}
        firsts = {it.name: it.before for it in reversed([*earlier, *found, *by_jobs]) if it.name in shared}
        both = [
            replace(it, before=firsts[it.name], after=self._entries.get(it.name))
            for it in by_the_call
            if it.name in shared
        ]
        rest = [change for change in (*earlier, *by_jobs) if change.name not in shared]
        findings = _findings.dump_json((rest, [*git, *jobs.git], jobs.guessed)).decode()
        self._set(f"jobs {run_id}", findings if rest or git or jobs.git else "")
        if self.by_jobs:
            jobs.start_afresh(self._entries)
        else:
            self._set("jobs of", "")
        return [*(change for change in by_the_call if change.name not in shared), *merged(both)]

    def _made_by(
        self,
        authorship: Authorship,
        begun: int,
        changes: Sequence[Change],
        stamps: dict[str, Stamp],
        skipped: set[str],
        after_a_crash: bool,
    ) -> list[Change]:
        # Inside a folder that is skipped on one side, nothing is known to have changed.
        unseen = tuple(f"{folder}/" for folder in skipped | self._skipped)
        seen_anyway = self._scanner.pinned | self.rescued
        own = [change for change in authorship.own(changes, self._entries) if _is_real(change)]
        own = [change for change in own if change.name in seen_anyway or not change.name.startswith(unseen)]
        if after_a_crash:
            died = (self.folder / "alive").stat().st_mtime_ns + _GRACE_NS
            own = [
                it
                for it in own
                if authorship.is_settled(it.name)
                or (stamps.get(it.name) or self._stamps.get(it.name, _UNSURE))[2] <= died
            ]
        if not any(os.path.basename(folder) != ".git" for folder in self._skipped):
            return own
        copied = {change.before.blob for change in own if change.before}
        arrived = [
            change.name for change in own if change.after and change.after.is_file and change.after.blob not in copied
        ]
        moved = born_before(self.root, arrived, begun)
        return [replace(change, moved_in=True) if change.name in moved else change for change in own]

    def _commit(self, names: Sequence[str], stamps: dict[str, Stamp], skipped: set[str], anyway: bool) -> list[Change]:
        ref, changes = run_ref(self._run_id), []
        with self.objects.importing() as stream:
            for name in names:
                entry = self._entry(name, stamps[name], name in skipped, stream) if name in stamps else None
                if entry != self._entries.get(name):
                    changes.append(Change.of(name, self._entries.get(name), entry))
            if changes or anyway:
                has_ref = self.objects.has(ref) if self._has_ref is None else self._has_ref
                tree, self._has_ref = stream.commit(ref, has_ref, self._fact("tree"), changes), True
                self._set("tree", tree)
        return changes

    def _entry(self, name: str, stamp: Stamp, skipped: bool, stream: Import) -> Entry:
        mode, size, _, _ = stamp
        if stat.S_ISDIR(mode):
            return Entry(mode, skipped="folder" if skipped else "")
        if size <= LARGEST_COPY and name not in self._scanner.oversized:
            with suppress(PermissionError, FileNotFoundError):
                entry, data = read_entry(self.root / name, mode)
                known = self._entries.get(name)
                if not (known and known.blob == entry.blob):
                    stream.blob(data)
                    self._rewritten += len(data) if known else 0
                return entry
        with suppress(OSError):
            return large_entry((self.root / name).lstat())
        return Entry(mode, skipped="gone")

    def _remember(self, found: dict[str, Stamp | None], began: int) -> None:
        self._unsure, rows = set(), []
        for name, stamp in found.items():
            if stamp is None:
                self._stamps.pop(name, None)
                self._db.execute("DELETE FROM seen WHERE path = ?", [os.fsencode(name)])
                continue
            # A file written again within the clock's tick keeps its stamp, so a fresh one is read again next time.
            if stamp[2] > began - (20_000_000 if stamp[2] % 1_000_000_000 else 2_000_000_000):
                stamp = _UNSURE
                self._unsure.add(name)
            self._stamps[name], entry = stamp, self._entries[name]
            rows.append((os.fsencode(name), marshal.dumps((stamp, (entry.mode, entry.blob, entry.skipped)), 2)))
        self._db.executemany("INSERT OR REPLACE INTO seen VALUES (?, ?)", sorted(rows))

    def _may_leave_out(self, name: str, only_if_ignored: bool) -> bool:
        if self.repository.tracks([self.root / name]):
            return False
        if not only_if_ignored:
            return True
        if self.repository.folders:
            return bool(self.repository.ask("check-ignore", "--", f"{self.root / name}/"))
        check = ["-C", str(self.root), f"--work-tree={self.root}", "check-ignore", "--no-index", "--", f"{name}/"]
        return bool(self.objects.git.ask(*check))


def _is_real(change: Change) -> bool:
    """Whether anything changed. A folder that is skipped now and wasn't before, or the reverse, has not."""
    before, after = change.before, change.after
    return not (before and after and before.is_folder and before.mode == after.mode)


def store_of(run: Run) -> CheckpointStore:
    return cast(CheckpointStore, run.files.checkpoints)


def repository_of(run: Run) -> Repository:
    """The repository as it is now: the run may have made it."""
    return Repository.at(store_of(run).repository.root)


@asynccontextmanager
async def checkpoint(run: Run, call: Call | None, cause: str) -> AsyncIterator[Authorship | None]:
    """Take a checkpoint before and after the block. The events go to the top run, whose undo covers its children."""
    top, store = run.top, store_of(run)
    if _is_open(top):
        yield store.authorship
        return
    call_key = run.call_key(call) if call else None
    token, step = f"{top.seq}", top.summary.steps
    tree, commits, too_big = await asyncio.to_thread(store.begin, token)
    top.record(CheckpointTaken(token=token, tree=tree, commits=commits, step=step, call_key=call_key, cause=cause))
    await top.saved()
    if too_big:
        top.notify(f"Too big for checkpoints, so undo can't bring them back: {some(too_big)}")
    beating = asyncio.create_task(_beat(store))
    try:
        yield store.authorship
    finally:
        beating.cancel()
        await close_checkpoint(run)


def _is_open(top: Run) -> bool:
    taken, closed = top.events(CheckpointTaken), top.events(FilesChanged)
    return bool(taken) and (not closed or closed[-1].seq < taken[-1].seq)


async def _beat(store: CheckpointStore) -> None:
    while True:
        await asyncio.sleep(0.1)
        store.beat()


async def close_checkpoint(run: Run) -> None:
    """Close the open checkpoint, if there is one. After a crash, this finds what the interrupted call changed."""
    if not _is_open(top := run.top):
        return
    opened = top.events(CheckpointTaken)[-1]
    changes, git, guessed = await asyncio.to_thread(store_of(run).end, opened.token)
    where: dict[str, Any] = {"step": opened.step, "call_key": opened.call_key, "cause": opened.cause}
    event = FilesChanged(changes=tuple(changes), git=tuple(git), guessed=guessed, **where)
    if any(change.by_git for change in changes):
        confirmed = await asyncio.to_thread(lambda: provenance_of(run, event).confirmed(changes))
        event = event.model_copy(update={"changes": tuple(confirmed)})
    await _record_changes(top, event)
    if lost := [change.path for change in changes if change.is_lost]:
        top.notify(
            f"Step {opened.step} changed or deleted {some(lost)}, and checkpoints hold no copy to undo that with."
        )


async def record_jobs(run: Run, call: Call | None = None) -> bool:
    """Record what jobs have changed since the last time, as the work of `call`. Return whether there was any."""
    top, store = run.top, store_of(run)
    if _is_open(top) or not store.has_news_of_jobs():
        return False
    have_ended = all(job.task.done() for job in run.files.shell.jobs.values())
    tree, changes, git, guessed = await asyncio.to_thread(store.changed_by_jobs)
    if changes or git:
        where: dict[str, Any] = {"step": top.summary.steps, "call_key": call and run.call_key(call), "cause": "job"}
        top.record(CheckpointTaken(token=str(top.seq), tree=tree, **where))
        await _record_changes(top, FilesChanged(changes=tuple(changes), git=tuple(git), guessed=guessed, **where))
    store.forget_jobs(all_have_ended=have_ended)
    return bool(changes or git)


async def _record_changes(top: Run, event: FilesChanged) -> None:
    """The store forgets what it found as soon as it goes on, so the journal must have that first."""
    if event.changes:
        for prepare in top.before_changes:
            await asyncio.to_thread(prepare, event)
    top.record(event)
    await top.saved()


def recorded_for(run: Run, call: Call) -> list[FilesChanged]:
    """What the call that is being answered has changed, and what its hooks and any rollback have."""
    key = run.call_key(call)
    return list(takewhile(lambda event: event.call_key == key, reversed(run.top.events(FilesChanged))))[::-1]


def provenance_of(run: Run, *unrecorded: FilesChanged) -> Provenance:
    tips = dict.fromkeys(commit for event in run.top.events(CheckpointTaken) for commit in event.commits)
    return Provenance(store_of(run), [*run.top.events(FilesChanged), *unrecorded], list(tips))
