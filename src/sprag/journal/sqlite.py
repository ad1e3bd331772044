"""The journal in one SQLite file, shared by any number of processes."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sprag.core import state
from sprag.core.errors import RunBusy, UsageError
from sprag.core.events import Event, decode
from sprag.core.history import Summary

FORMAT = 1
_PAGE = 500
_SCHEMA = f"""
BEGIN;
CREATE TABLE runs (
    id TEXT PRIMARY KEY, owner INTEGER NOT NULL, project TEXT, parent TEXT, active REAL NOT NULL, summary TEXT NOT NULL
);
CREATE INDEX runs_by_time ON runs (parent, active);
CREATE INDEX runs_by_project ON runs (project, parent, active);
CREATE TABLE events (
    run TEXT NOT NULL, seq INTEGER NOT NULL, type TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (run, seq)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_summaries = TypeAdapter(Summary)


class SqliteJournal:
    """`events` is the truth. `runs` holds each run's owner number, and its summary so that listing is quick."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = Path(path).expanduser().resolve() if path else state.home() / "journal.db"
        self._locks = state.private_folder(self.path.with_name(f"{self.path.name}-locks"))
        self._mutex = threading.Lock()
        self._saved: dict[str, Summary] = {}
        try:
            # Two processes that switch a new file to WAL together would fail at once, whatever the busy timeout.
            with state.locked(self._locks / "open", wait=True):
                self._db = self._open()
        except (sqlite3.Error, OSError) as error:
            raise UsageError(f"Can't open the journal {self.path}: {error}. It has not been changed.") from None
        weakref.finalize(self, self._db.close)

    def _open(self) -> sqlite3.Connection:
        if not self.path.exists():
            os.close(os.open(self.path, os.O_CREAT, 0o600))
        db = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
        found = db.execute("PRAGMA user_version").fetchone()[0]
        if found > FORMAT:
            raise UsageError(f"{self.path} has format {found}, and this Sprag reads format {FORMAT}. Upgrade Sprag.")
        if found == 0:
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(_SCHEMA)
        db.execute("PRAGMA synchronous = NORMAL")
        return db

    @contextmanager
    def claim(self, run_id: str) -> Iterator[int]:
        lock = self._locks / state.key(run_id)
        with ExitStack() as held:
            # Readers test the run's lock to see whether it is alive. They take turns with us, so as not to look busy.
            with state.locked(self._locks / "open", wait=True):
                try:
                    held.enter_context(state.locked(lock))
                except BlockingIOError:
                    raise _busy(run_id, "another process is working on it") from None
            held.callback(lock.unlink, missing_ok=True)
            held.callback(self._saved.pop, run_id, None)
            rows = self._query("UPDATE runs SET owner = owner + 1 WHERE id = ? RETURNING owner", run_id)
            yield rows[0][0] if rows else 1

    def append(self, event: Event, owner: int, summary: Summary, *, durable: bool) -> None:
        with self._mutex:
            if durable:
                self._db.execute("PRAGMA synchronous = FULL")
            try:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    self._insert(event, owner, summary)
                self._saved[event.run] = summary
            finally:
                if durable:
                    self._db.execute("PRAGMA synchronous = NORMAL")

    def _insert(self, event: Event, owner: int, summary: Summary) -> None:
        current = self._db.execute("SELECT owner FROM runs WHERE id = ?", [event.run]).fetchone()
        if current and current[0] != owner:
            raise _busy(event.run, "another process has taken it over")
        if summary is not self._saved.get(event.run):
            text = _summaries.dump_json(summary).decode()
            row = [event.run, owner, summary.project, summary.parent, event.time.timestamp(), text]
            self._db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?)", row)
        self._db.execute(
            "INSERT INTO events VALUES (?, ?, ?, ?)", [event.run, event.seq, event.type, event.model_dump_json()]
        )

    def read(self, run_id: str, *, after: int = 0, only: Sequence[type[Event]] = ()) -> Iterator[Event]:
        types = [kind.type_name() for kind in only if kind is not Event]
        of_type = f"AND type IN ({', '.join('?' * len(types))})" if types else ""
        sql = f"SELECT seq, data FROM events WHERE run = ? AND seq > ? {of_type} ORDER BY seq LIMIT {_PAGE}"
        while rows := self._query(sql, run_id, after, *types):
            yield from (decode(data) for _, data in rows)
            after = rows[-1][0]

    def summary(self, run_id: str) -> Summary | None:
        rows = self._query("SELECT summary FROM runs WHERE id = ?", run_id)
        return self._current(rows[0][0]) if rows else None

    def runs(
        self, *, project: str | None = None, prefix: str = "", before: datetime | None = None, limit: int = 20
    ) -> list[Summary]:
        where, values = "parent IS NULL", list[object]()
        if project is not None:
            where, values = f"{where} AND project = ?", [project]
        if before:
            where, values = f"{where} AND active < ?", [*values, before.timestamp()]
        if prefix:
            # The plus sign keeps SQLite on the index of ids.
            where, values = f"+{where} AND id >= ? AND id < ?", [*values, prefix, prefix + "\x7f"]
        rows = self._query(f"SELECT summary FROM runs WHERE {where} ORDER BY active DESC LIMIT ?", *values, limit)
        return [self._current(text) for (text,) in rows]

    def delete(self, run_id: str) -> None:
        with self._mutex, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for table, column in (("events", "run"), ("runs", "id")):
                # A child's id is its parent's, a slash and more; the digit zero comes straight after the slash.
                where = f"{column} = ?1 OR ({column} > ?1 || '/' AND {column} < ?1 || '0')"
                self._db.execute(f"DELETE FROM {table} WHERE {where}", [run_id])

    def _current(self, text: str) -> Summary:
        """A run that says it is running, while no process holds it, was killed."""
        summary = _summaries.validate_json(text)
        if summary.status != "running":
            return summary
        try:
            with state.locked(self._locks / "open", wait=True), state.locked(self._locks / state.key(summary.id)):
                return replace(summary, status="interrupted", reason="Its process ended before the run did.")
        except BlockingIOError:
            return summary

    def _query(self, sql: str, *values: object) -> list[Any]:
        with self._mutex:
            return self._db.execute(sql, values).fetchall()


def _busy(run_id: str, why: str) -> RunBusy:
    error = RunBusy(f"The run {run_id} is busy: {why}.")
    error.run_id = run_id
    return error
