"""The journal in PostgreSQL, shared by any number of machines."""

import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import Json
from psycopg_pool import ConnectionPool
from pydantic_core import to_json

from sprag.core.events import TextDelta
from sprag.errors import SpragError, UsageError
from sprag.journal.batches import Write, busy
from sprag.journal.notifications import ORDERS, Notifications, channel_of
from sprag.journal.sql import FORMAT, SCHEMA, JournalListener, SqlJournal, latest_columns
from sprag.util.text import Secrets, passwords_in, valid

LEASE = 10
PATIENCE = 60
_NOW = "extract(epoch FROM clock_timestamp())"
_LONGEST_DELTA = 1000  # characters; a notification holds 8,000 bytes
_MOST_CONNECTIONS = 4
_CONNECTION: dict[str, Any] = {
    "autocommit": True,
    "connect_timeout": 10,
    "tcp_user_timeout": 30_000,
    "client_encoding": "utf8",
}
# One statement, so that a process that freezes can't be holding a run's row. Every commit is durable.
# Rows are locked in order, here and when leases are renewed, so that the two can't wait for each other.
_WRITE = """
WITH new AS (SELECT * FROM json_to_recordset(?::json) AS it (id text, owner int, seq int, type text, data text)),
own AS (
    SELECT id, owner FROM runs WHERE id = ANY (ARRAY(SELECT id FROM new)) AND (id, owner) IN (SELECT id, owner FROM new)
    ORDER BY id FOR UPDATE
),
added AS (INSERT INTO events SELECT id, seq, type, data FROM new JOIN own USING (id, owner) ON CONFLICT DO NOTHING),
changed AS (
    UPDATE runs SET (project, parent, queue, status, words, started, active, summary)
        = (it.project, it.parent, it.queue, it.status, it.words, it.started, it.active, it.summary)
    FROM json_populate_recordset(NULL::runs, ?::json) AS it JOIN own USING (id, owner)
    WHERE runs.id = ANY (ARRAY(SELECT id FROM own)) AND runs.id = own.id
)
SELECT id, owner, pg_notify('sprag_' || md5(id), '') FROM own
"""


class _Pool:
    """The connections to one database. All of a process's journals there share them, until the last is gone."""

    def __init__(self, url: str) -> None:
        # After an outage, a statement that waits should prompt a new attempt, and not sit out a long back-off.
        pool: ConnectionPool[Any] = ConnectionPool(
            url,
            kwargs=_CONNECTION,
            min_size=1,
            max_size=_MOST_CONNECTIONS,
            configure=_use_the_schema,
            reconnect_timeout=0.5,
            open=True,
        )
        weakref.finalize(self, pool.close)
        self.connection = pool.connection


_pools: weakref.WeakValueDictionary[tuple[int, str], _Pool] = weakref.WeakValueDictionary()


class PostgresJournal(SqlJournal):
    """A journal in the schema `sprag`. A run is held by a lease, which a thread renews while its process lives.

    Every statement can be repeated safely, so one that loses its connection is sent again until the server is back.
    """

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._leases: dict[tuple[str, int], None] = {}
        try:
            given = conninfo_to_dict(url)
            self.location = f"PostgreSQL database {given.get('dbname', '')} at {given.get('host', 'localhost')}"
            with psycopg.connect(url, **_CONNECTION) as db:
                self._prepare(db)
        except psycopg.Error as error:
            reason = Secrets(passwords_in(url)).mask(str(error).replace(url, "the URL"), {})
            raise UsageError(f"Can't open the PostgreSQL journal: {reason.strip()}") from None
        self._pool = _pools[os.getpid(), url] = _pools.get((os.getpid(), url)) or _Pool(url)
        threading.Thread(target=_renew, args=[weakref.ref(self)], daemon=True).start()

    def _prepare(self, db: psycopg.Connection[Any]) -> None:
        with db.transaction():
            db.execute("SELECT pg_advisory_xact_lock(hashtext('sprag'))")
            if db.execute("SELECT to_regclass('sprag.format')").fetchone() == (None,):
                version = f"CREATE TABLE format AS SELECT {FORMAT} AS version"
                tables = SCHEMA.format(name='TEXT COLLATE "C"', bytes="BYTEA")
                db.execute(f"CREATE SCHEMA IF NOT EXISTS sprag; {tables} {version}".encode())
            [(found,)] = db.execute("SELECT version FROM format").fetchall()
        if found > FORMAT:
            raise UsageError(
                f"The {self.location} has format {found}, and this Sprag reads format {FORMAT}. Upgrade Sprag."
            )

    def _query(self, sql: str, *values: object) -> list[Any]:
        deadline = time.monotonic() + PATIENCE
        while True:
            db = None
            try:
                with self._pool.connection(timeout=1) as db:
                    cursor = db.execute(sql.replace("?", "%s").encode(), values)
                    rows: list[Any] = cursor.fetchall() if cursor.description else []
                    return rows
            except psycopg.OperationalError as error:
                if (db and not db.closed) or time.monotonic() > deadline:
                    raise SpragError(f"The {self.location} failed: {error}") from None

    @contextmanager
    def _claim(self, run_id: str, force: bool) -> Iterator[int]:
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
            self._query("UPDATE runs SET lease = 0 WHERE id = ? AND owner = ?", *held)

    def renew(self) -> None:
        if held := list(self._leases):
            ours = "(id, owner) IN (SELECT * FROM unnest(?::text[], ?::int[]))"
            ids, owners = map(list, zip(*held, strict=True))
            locked = f"SELECT id FROM runs WHERE lease > 0 AND {ours} ORDER BY id FOR UPDATE"
            self._query(f"UPDATE runs SET lease = {_NOW} + {LEASE} WHERE id IN ({locked})", ids, owners)

    def _is_held(self, run_id: str) -> bool:
        return bool(self._query(f"SELECT 1 FROM runs WHERE id = ? AND lease >= {_NOW}", run_id))

    def _write(self, writes: Sequence[Write]) -> set[tuple[str, int]]:
        events = [{"id": it.run, "owner": it.owner, "seq": it.seq, "type": it.type, "data": it.data} for it in writes]
        rows = self._query(_WRITE, to_json(events).decode(), to_json(latest_columns(writes)).decode())
        return {(id, owner) for id, owner, _ in rows}

    def _tell_of_an_order(self, run_id: str) -> None:
        self._query("SELECT pg_notify(?, ?)", ORDERS, f"!{run_id}")

    def _pass_on(self, deltas: Sequence[TextDelta]) -> None:
        texts: defaultdict[tuple[str, int], str] = defaultdict(str)
        for delta in deltas:
            texts[delta.run, delta.seq] += valid(delta.text)
        # PostgreSQL drops a notification that is the same as an earlier one, so each has its place in it.
        notes = [
            (channel_of(run), to_json([seq, at, text[at : at + _LONGEST_DELTA]]).decode())
            for (run, seq), text in texts.items()
            for at in range(0, len(text), _LONGEST_DELTA)
        ]
        if notes:
            self._query("SELECT pg_notify(it ->> 0, it ->> 1) FROM json_array_elements(?) it", Json(notes))

    def listen(self, listener: JournalListener) -> Callable[[], None]:
        stop, held = super().listen(listener), ExitStack()
        held.callback(stop)
        held.enter_context(self._notifications.of(None))
        return held.close

    def following(self, run_id: str) -> AbstractContextManager[None]:
        return self._notifications.of(run_id)

    @cached_property
    def _notifications(self) -> Notifications:
        return Notifications(partial(psycopg.connect, self._url, **_CONNECTION), self._wake)


def _use_the_schema(db: psycopg.Connection[Any]) -> None:
    db.execute("SET search_path TO sprag")


def _renew(reference: "weakref.ref[PostgresJournal]") -> None:
    while journal := reference():
        with suppress(SpragError):
            journal.renew()
        del journal
        time.sleep(LEASE / 4)
