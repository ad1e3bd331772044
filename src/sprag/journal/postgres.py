"""The journal in PostgreSQL, shared by any number of machines."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from sprag.core.events import Event, TextDelta
from sprag.errors import SpragError, UsageError
from sprag.journal.sql import FORMAT, SCHEMA, JournalListener, SqlJournal, busy
from sprag.util.text import Secrets, passwords_in, valid

LEASE = 10
PATIENCE = 60
_NOW = "extract(epoch FROM clock_timestamp())"
_LONGEST_DELTA = 1000  # characters; a notification holds 8,000 bytes


class PostgresJournal(SqlJournal):
    """A journal in the schema `sprag`. A run is held by a lease, which a thread renews while its process lives.

    Every statement can be repeated safely, so one that loses its connection is sent again until the server is back.
    """

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._mutex = threading.Lock()
        self._leases: dict[tuple[str, int], None] = {}
        self._listening = False
        try:
            given = conninfo_to_dict(url)
            self.location = f"PostgreSQL database {given.get('dbname', '')} at {given.get('host', 'localhost')}"
            self._db = self._connect()
            self._prepare()
        except psycopg.Error as error:
            reason = Secrets(passwords_in(url)).mask(str(error).replace(url, "the URL"), {})
            raise UsageError(f"Can't open the PostgreSQL journal: {reason.strip()}") from None
        threading.Thread(target=_renew, args=[weakref.ref(self)], daemon=True).start()

    def __del__(self) -> None:
        if db := getattr(self, "_db", None):
            db.close()

    def _connect(self) -> psycopg.Connection[Any]:
        db = psycopg.connect(
            self._url, autocommit=True, connect_timeout=10, tcp_user_timeout=30_000, client_encoding="utf8"
        )
        db.execute("SET search_path TO sprag")
        return db

    def _prepare(self) -> None:
        with self._db.transaction():
            self._db.execute("SELECT pg_advisory_xact_lock(hashtext('sprag'))")
            if self._db.execute("SELECT to_regclass('sprag.format')").fetchone() == (None,):
                version = f"CREATE TABLE format AS SELECT {FORMAT} AS version"
                tables = SCHEMA.format(name='TEXT COLLATE "C"', bytes="BYTEA")
                self._db.execute(f"CREATE SCHEMA IF NOT EXISTS sprag; {tables} {version}".encode())
            [(found,)] = self._db.execute("SELECT version FROM format").fetchall()
        if found > FORMAT:
            raise UsageError(
                f"The {self.location} has format {found}, and this Sprag reads format {FORMAT}. Upgrade Sprag."
            )

    def _query(self, sql: str, *values: object) -> list[Any]:
        deadline = time.monotonic() + PATIENCE
        with self._mutex:
            while True:
                try:
                    if self._db.closed:
                        self._db = self._connect()
                    cursor = self._db.execute(sql.replace("?", "%s").encode(), values)
                    return cursor.fetchall() if cursor.description else []
                except psycopg.OperationalError as error:
                    if not self._db.closed or time.monotonic() > deadline:
                        raise SpragError(f"The {self.location} failed: {error}") from None
                    time.sleep(0.2)

    @contextmanager
    def claim(self, run_id: str, *, force: bool = False) -> Iterator[int]:
        take = (
            f"INSERT INTO runs (id, owner, lease) VALUES (?, 1, {_NOW} + {LEASE}) ON CONFLICT (id) DO UPDATE "
            f"SET owner = runs.owner + 1, lease = excluded.lease WHERE ? OR runs.lease < {_NOW} RETURNING owner"
        )
        if not (taken := self._query(take, run_id, force)):
            raise busy(run_id, f"another process is working on it, or died within the last {LEASE} s")
        self._leases[held := (run_id, taken[0][0])] = None
        try:
            yield held[1]
        finally:
            del self._leases[held]
            self._saved.pop(run_id, None)
            self._query("UPDATE runs SET lease = 0 WHERE id = ? AND owner = ?", *held)

    def renew(self) -> None:
        if held := list(self._leases):
            ours = "(id, owner) IN (SELECT * FROM unnest(?::text[], ?::int[]))"
            ids, owners = map(list, zip(*held, strict=True))
            self._query(f"UPDATE runs SET lease = {_NOW} + {LEASE} WHERE lease > 0 AND {ours}", ids, owners)

    def _is_held(self, run_id: str) -> bool:
        return bool(self._query(f"SELECT 1 FROM runs WHERE id = ? AND lease >= {_NOW}", run_id))

    def _write(self, event: Event, owner: int, columns: dict[str, Any], durable: bool) -> bool:
        # One statement, so that a process that freezes can't be holding the run's row. Every commit is durable.
        settings = ", ".join(f"{name} = ?" for name in columns)
        own = f"UPDATE runs SET {settings} WHERE id = ? AND owner = ? RETURNING id"
        sql = (
            f"WITH own AS ({own if columns else 'SELECT id FROM runs WHERE id = ? AND owner = ? FOR SHARE'}), "
            "added AS (INSERT INTO events SELECT id, ?, ?, ? FROM own ON CONFLICT DO NOTHING) "
            "SELECT pg_notify('sprag', id) FROM own"
        )
        return bool(
            self._query(sql, *columns.values(), event.run, owner, event.seq, event.type, event.model_dump_json())
        )

    def _publish(self, run_id: str, delta: TextDelta | None) -> None:
        if delta is None:
            self._query("SELECT pg_notify('sprag', ?)", run_id)
            return
        for start in range(0, len(delta.text), _LONGEST_DELTA):
            piece = delta.model_copy(update={"text": valid(delta.text[start : start + _LONGEST_DELTA])})
            self._query("SELECT pg_notify('sprag', ?)", piece.model_dump_json())

    def listen(self, listener: JournalListener) -> Callable[[], None]:
        stop = super().listen(listener)
        if not self._listening:
            self._listening, ready = True, threading.Event()
            threading.Thread(target=self._listen, args=[ready], daemon=True).start()
            ready.wait(10)
        return stop

    def _listen(self, ready: threading.Event) -> None:
        """Pass on notifications. Those sent while the connection is down are lost, so readers also poll."""
        while self._listeners:
            with suppress(psycopg.OperationalError), self._connect() as db:
                db.execute("LISTEN sprag")
                ready.set()
                while self._listeners:
                    for note in db.notifies(timeout=1):
                        delta = TextDelta.model_validate_json(note.payload) if note.payload.startswith("{") else None
                        self._wake(delta.run if delta else note.payload, delta)
            time.sleep(0.2)
        self._listening = False


def _renew(reference: "weakref.ref[PostgresJournal]") -> None:
    while journal := reference():
        with suppress(SpragError):
            journal.renew()
        del journal
        time.sleep(LEASE / 4)
