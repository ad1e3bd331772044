"""The journal in one SQLite file, shared by any number of processes on one machine."""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sprag.errors import UsageError
from sprag.journal.batches import Write, busy
from sprag.journal.sql import FORMAT, SCHEMA, SqlJournal, latest_columns, marks
from sprag.util.paths import locked, private_folder, state_folder
from sprag.util.text import short_hash


class SqliteJournal(SqlJournal):
    """A journal in one file. A file lock holds each run. Listeners hear only of this process's events."""

    def __init__(self, path: str | Path | None = None) -> None:
        super().__init__()
        self.path = Path(path).expanduser().resolve() if path else state_folder() / "journal.db"
        self.location = str(self.path)
        self._locks = private_folder(self.path.with_name(f"{self.path.name}-locks"))
        self._writing, self._reading = threading.Lock(), threading.Lock()
        self._held: set[str] = set()
        try:
            # Two processes that switch a new file to WAL together would fail at once, whatever the busy timeout.
            with locked(self._locks / "open", wait=True):
                # A reader has a connection of its own, so that it never waits for a writer.
                self._db, self._reader = self._open(), self._open()
        except (sqlite3.Error, OSError) as error:
            raise UsageError(f"Can't open the journal {self.path}: {error}. It has not been changed.") from None
        weakref.finalize(self, self._db.close)
        weakref.finalize(self, self._reader.close)

    def _open(self) -> sqlite3.Connection:
        if not self.path.exists():
            os.close(os.open(self.path, os.O_CREAT, 0o600))
        db = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
        found = db.execute("PRAGMA user_version").fetchone()[0]
        if found > FORMAT:
            raise UsageError(f"{self.path} has format {found}, and this Sprag reads format {FORMAT}. Upgrade Sprag.")
        if found == 0:
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(
                f"BEGIN; {SCHEMA.format(name='TEXT', bytes='BLOB')} PRAGMA user_version = {FORMAT}; COMMIT;"
            )
        db.execute("PRAGMA synchronous = NORMAL")
        return db

    @contextmanager
    def _claim(self, run_id: str, force: bool) -> Iterator[int]:
        lock = self._locks / short_hash(run_id)
        with ExitStack() as held:
            # Readers test the run's lock to see whether it is alive. They take turns with us, so as not to look busy.
            with locked(self._locks / "open", wait=True):
                try:
                    held.enter_context(locked(lock))
                    held.callback(lock.unlink, missing_ok=True)
                except BlockingIOError:
                    if not force:
                        raise busy(run_id, "another process is working on it") from None
            self._held.add(run_id)
            held.callback(self._held.discard, run_id)
            take = (
                "INSERT INTO runs (id, owner) VALUES (?, 1) ON CONFLICT DO UPDATE SET owner = owner + 1 RETURNING owner"
            )
            yield self._query(take, run_id)[0][0]

    def _is_held(self, run_id: str) -> bool:
        lock = self._locks / short_hash(run_id)
        if run_id in self._held or not lock.exists():
            return run_id in self._held
        try:
            with locked(self._locks / "open", wait=True), locked(lock):
                return False
        except BlockingIOError:
            return True

    def _write(self, writes: Sequence[Write]) -> set[tuple[str, int]]:
        ids = list({write.run for write in writes})
        with self._writing, ExitStack() as after:
            if any(write.durable for write in writes):
                self._db.execute("PRAGMA synchronous = FULL")
                after.callback(self._db.execute, "PRAGMA synchronous = NORMAL")
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                owners = f"SELECT json_group_object(id, owner) FROM runs WHERE id IN ({marks(ids)})"
                owned = set(json.loads(self._db.execute(owners, ids).fetchone()[0]).items())
                writes = [write for write in writes if (write.run, write.owner) in owned]
                self._insert("events", [(it.run, it.seq, it.type, it.data) for it in writes])
                if changed := latest_columns(writes):
                    settings = ", ".join(f"{name} = excluded.{name}" for name in changed[0] if name != "id")
                    rows = [tuple(it.values()) for it in changed]
                    self._insert(f"runs ({', '.join(changed[0])})", rows, f"ON CONFLICT (id) DO UPDATE SET {settings}")
        for run_id in ids:
            self._wake(run_id, None)
        return {(write.run, write.owner) for write in writes}

    def _insert(self, table: str, rows: Sequence[Sequence[object]], conflict: str = "") -> None:
        """In one statement, since after each this thread must wait for its turn to run."""
        if rows:
            values = ", ".join([f"({marks(rows[0])})"] * len(rows))
            self._db.execute(f"INSERT INTO {table} VALUES {values} {conflict}", [it for row in rows for it in row])

    def _query(self, sql: str, *values: object) -> list[Any]:
        mutex, db = (self._reading, self._reader) if sql.startswith("SELECT") else (self._writing, self._db)
        with mutex:
            return db.execute(sql, values).fetchall()
