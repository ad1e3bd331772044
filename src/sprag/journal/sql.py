"""What the two stores share: the tables, and every query that reads them."""

import re
import secrets
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Self, cast

from pydantic import ConfigDict, TypeAdapter

from sprag.core.events import Event, RunResumed, TextDelta, decode
from sprag.core.history import Summary
from sprag.core.messages import Part
from sprag.core.protocols import E
from sprag.core.run import Listener
from sprag.errors import SpragError, UsageError
from sprag.journal.batches import Backlog, Batch, Batcher, Saving, Write, busy
from sprag.util.awaiting import entered_in_a_thread
from sprag.util.text import batched

FORMAT = 1
# `events` is the truth. `runs` holds each run's owner, and its summary so that listing is quick.
SCHEMA = """
CREATE TABLE runs (
    id {name} PRIMARY KEY, owner INTEGER NOT NULL, lease DOUBLE PRECISION NOT NULL DEFAULT 0,
    project TEXT, parent TEXT, queue TEXT, status TEXT, words TEXT,
    started DOUBLE PRECISION, active DOUBLE PRECISION, summary TEXT
);
CREATE INDEX runs_by_time ON runs (parent, active);
CREATE INDEX runs_by_project ON runs (project, parent, active);
CREATE INDEX runs_by_status ON runs (queue, status);
CREATE TABLE events (
    run {name} NOT NULL, seq INTEGER NOT NULL, type TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (run, seq)
);
CREATE INDEX events_by_type ON events (run, type, seq);
CREATE TABLE orders (run {name} NOT NULL, id TEXT NOT NULL, message TEXT, PRIMARY KEY (run, id));
CREATE TABLE blobs (id TEXT PRIMARY KEY, data {bytes} NOT NULL);
"""
PAGE = 500
_summaries = TypeAdapter(Summary)
_parts = TypeAdapter(tuple[Part, ...], config=ConfigDict(defer_build=True))
# Stands between an order's message and the JSON of its attachments.
_ATTACHED = "\x1e\x1fattached\x1e"


@dataclass(frozen=True)
class Order:
    """A request left for the process that holds a run: a message for the model or, with none, to cancel."""

    id: str
    message: str | None

    @classmethod
    def new(cls, message: str | None, attached: Sequence[Part] = (), key: str = "") -> Self:
        """An order whose id sorts after those of earlier ones."""
        if attached or _ATTACHED in (message or ""):
            message = f"{message}{_ATTACHED}{_parts.dump_json(tuple(attached)).decode()}"
        return cls(f"{time.time_ns():020}-{key or secrets.token_hex(8)}", message)

    @property
    def key(self) -> str:
        return self.id.partition("-")[2]

    def as_event(self) -> RunResumed:
        message, *attached = str(self.message).rsplit(_ATTACHED, 1)
        return RunResumed(
            message=message, attached=_parts.validate_json("".join(attached) or "[]"), order=self.id, key=self.key
        )


# Called, on any thread, with the id of a run that has news. For an order, "!" comes before the id.
JournalListener = Callable[[str, TextDelta | None], None]


class SqlJournal(ABC):
    location: str

    def __init__(self) -> None:
        self._listeners: list[JournalListener] = []
        self._saved: dict[str, Summary] = {}
        self._backlogs: dict[str, Backlog] = {}
        self._batcher = Batcher()

    @contextmanager
    def claim(self, run_id: str, *, force: bool = False, in_batches: bool = False) -> Iterator[int]:
        """For a run that is written `in_batches`, and its children, `append` doesn't wait. Letting go of it does."""
        with self._claim(run_id, force) as owner:
            backlog = Backlog(owner)
            if in_batches or run_id.rpartition("~")[0] in self._backlogs:
                self._backlogs[run_id] = backlog
            try:
                yield owner
            finally:
                if backlog.latest:
                    backlog.latest.done.result()
                if self._backlogs.get(run_id) is backlog:
                    del self._backlogs[run_id]
                    self._wake(run_id, None)
                self._saved.pop(run_id, None)
            backlog.check()

    def serves(self, run_id: str) -> bool:
        """Whether this process holds the run as a server. Then listeners hear of each event, and when it lets go."""
        return run_id in self._backlogs

    def claim_to_serve(self, run_id: str, *, force: bool = False) -> AbstractAsyncContextManager[int]:
        """A claim for a server, whose event loop must never wait for the database."""
        return entered_in_a_thread(self.claim(run_id, force=force, in_batches=True))

    @abstractmethod
    def _claim(self, run_id: str, force: bool) -> AbstractContextManager[int]: ...

    @abstractmethod
    def _write(self, writes: Sequence[Write]) -> set[tuple[str, int]]:
        """In one transaction, make the writes whose runs still have that owner. Return those runs and owners."""

    @abstractmethod
    def _query(self, sql: str, *values: object) -> list[Any]: ...

    @abstractmethod
    def _is_held(self, run_id: str) -> bool: ...

    def _tell_of_an_order(self, run_id: str) -> None:
        self._wake(f"!{run_id}", None)

    def _pass_on(self, deltas: Sequence[TextDelta]) -> None:
        for delta in deltas:
            self._wake(delta.run, delta)

    def following(self, run_id: str) -> AbstractContextManager[None]:
        """Within this block, listeners hear of the run's events and live text. Otherwise they may not."""
        return nullcontext()

    def _wake(self, run_id: str, delta: TextDelta | None) -> None:
        for listener in self._listeners:
            listener(run_id, delta)

    def listen(self, listener: JournalListener) -> Callable[[], None]:
        self._listeners = [*self._listeners, listener]
        return lambda: setattr(self, "_listeners", [other for other in self._listeners if other is not listener])

    def announce(self, delta: TextDelta) -> None:
        if delta.run in self._backlogs:
            self._batcher.add(lambda batch: batch.deltas.append(delta), self._commit)
        else:
            self._pass_on([delta])

    def announcing(self, listener: Listener | None) -> Listener:
        """A run's listener that also passes live text on to those who follow the run."""

        def hear(event: Event) -> None:
            if isinstance(event, TextDelta):
                self.announce(event)
            if listener:
                listener(event)

        return hear

    def append(self, event: Event, owner: int, summary: Summary, *, durable: bool) -> Saving | None:
        columns = {} if summary is self._saved.get(event.run) else _columns(summary, event.time)
        write = Write(event.run, owner, event.seq, event.type, event.model_dump_json(), columns, durable)
        backlog, saving = self._backlogs.get(event.run), None
        if backlog and backlog.owner == owner:
            backlog.check()
            backlog.writes.append(write)
            backlog.latest = self._batcher.add(lambda batch: batch.writes.append((backlog, write)), self._commit)
            saving = Saving(backlog, backlog.latest)
        elif backlog or not self._write([write]):
            raise busy(event.run)
        self._saved[event.run] = summary
        return saving

    def _commit(self, batch: Batch) -> None:
        with suppress(SpragError):  # Live text is not worth a run.
            self._pass_on(batch.deltas)
        batch.commit(self._write)

    def rows(self, run_id: str, *, after: int = 0, only: Sequence[type[Event]] = ()) -> list[tuple[int, str, str]]:
        types = _type_names(only)
        of_type = f"AND type IN ({marks(types)})" if types else ""
        sql = f"SELECT seq, type, data FROM events WHERE run = ? AND seq > ? {of_type} ORDER BY seq LIMIT {PAGE}"
        return self._query(sql, run_id, after, *types)

    def read(self, run_id: str, *, after: int = 0, only: Sequence[type[E]] = ()) -> Iterator[E]:
        """The events that this process has recorded, as well as those that are in the database."""
        unwritten = backlog.writes.copy() if (backlog := self._backlogs.get(run_id)) else ()
        while rows := self.rows(run_id, after=after, only=only):
            yield from (cast(E, decode(data)) for _, _, data in rows)
            after = rows[-1][0]
            if len(rows) < PAGE:
                break
        types = _type_names(only)
        yield from (cast(E, decode(it.data)) for it in unwritten if it.seq > after and (it.type in types or not types))

    def summary(self, run_id: str) -> Summary | None:
        rows = self._query("SELECT summary FROM runs WHERE id = ? AND summary IS NOT NULL", run_id)
        return self._current(rows[0][0]) if rows else None

    def runs(
        self,
        *,
        project: str | None = None,
        queue: str | None = None,
        prefix: str = "",
        search: str = "",
        statuses: Sequence[str] = (),
        before: datetime | None = None,
        since: datetime | None = None,
        older_than: Summary | None = None,
        by_start: bool = False,
        limit: int | None = 20,
    ) -> list[Summary]:
        scopes = {name: value for name, value in (("project", project), ("queue", queue)) if value is not None}
        words = re.sub(r"[\\%_]", r"\\\g<0>", search.lower().replace("\0", "")).split()
        # A short number would be in most ids and models' names by chance, so it must start a word.
        patterns = [f"% {word}%" if re.fullmatch(r"\d{1,3}", word) else f"%{word}%" for word in words]
        last = older_than and older_than.started and [older_than.started.timestamp(), older_than.id]
        conditions: dict[str, Any] = {
            f"({' OR '.join(f'{name} = ?' for name in scopes)})": list(scopes.values()),
            "id >= ? AND id < ?": prefix and [prefix, prefix + "\x7f"],
            " AND ".join([r"words LIKE ? ESCAPE '\'"] * len(words)): patterns,
            f"status IN ({marks(statuses)})": statuses,
            "active < ?": before and [before.timestamp()],
            "active >= ?": since and [since.timestamp()],
            "(started, id) < (?, ?)": last,
        }
        used = {sql: values for sql, values in conditions.items() if values}
        # With a prefix, the index of ids is the one to use.
        where = " AND ".join(["COALESCE(parent, '') = ''" if prefix else "parent = ''", "summary IS NOT NULL", *used])
        order = "started DESC, id DESC" if by_start else "active DESC"
        limited = "" if limit is None else f"LIMIT {limit:d}"
        sql = f"SELECT summary FROM runs WHERE {where} ORDER BY {order} {limited}"
        return [self._current(text) for (text,) in self._query(sql, *(v for vs in used.values() for v in vs))]

    def counts(self, queue: str) -> dict[str, int]:
        return dict(self._query("SELECT status, count(*) FROM runs WHERE queue = ? GROUP BY status", queue))

    def queued(self, queue: str) -> int:
        return int(self._query("SELECT count(*) FROM runs WHERE queue = ? AND status = 'queued'", queue)[0][0])

    def queued_ids(self, queue: str) -> set[str]:
        return {id for (id,) in self._query("SELECT id FROM runs WHERE queue = ? AND status = 'queued'", queue)}

    def _current(self, text: str) -> Summary:
        """Decode a summary. A run that says it is running, while no process holds it, was interrupted."""
        summary = _summaries.validate_json(text)
        if summary.status != "running" or self._is_held(summary.id):
            return summary
        # It may have ended between the two looks.
        [(text,)] = self._query("SELECT summary FROM runs WHERE id = ?", summary.id) or [(text,)]
        if (summary := _summaries.validate_json(text)).status != "running":
            return summary
        return replace(summary, status="interrupted", reason="Its process ended before the run did.")

    def delete(self, run_id: str) -> None:
        # A child's id is its parent's, a tilde and more. The run's own row stays for whoever holds it now.
        family = [run_id, f"{run_id}~", f"{run_id}\x7f"]
        where = "{0} = ? OR ({0} > ? AND {0} < ?)"
        self._query(f"UPDATE runs SET summary = NULL, status = NULL, words = NULL WHERE {where.format('id')}", *family)
        for table in ("events", "orders"):
            self._query(f"DELETE FROM {table} WHERE {where.format('run')}", *family)
        self._saved.pop(run_id, None)

    def post(self, run_id: str, order: Order) -> None:
        self._query("INSERT INTO orders VALUES (?, ?, ?) ON CONFLICT DO NOTHING", run_id, order.id, order.message)
        self._tell_of_an_order(run_id)

    def orders(self, run_id: str) -> list[Order]:
        return [Order(*row) for row in self._query("SELECT id, message FROM orders WHERE run = ? ORDER BY id", run_id)]

    def cancellations(self, run_id: str) -> list[Order]:
        return [order for order in self.orders(run_id) if order.message is None]

    def drop_cancellations(self, run_id: str) -> bool:
        """Return whether there were any."""
        found = self.cancellations(run_id)
        for order in found:
            self.drop(run_id, order)
        return bool(found)

    def with_orders(self, queue: str) -> list[str]:
        rows = self._query("SELECT DISTINCT run FROM orders JOIN runs ON runs.id = run WHERE queue = ?", queue)
        return [id for (id,) in rows]

    def drop(self, run_id: str, order: Order) -> None:
        """Delete an order, once all that its run has recorded so far is in the database."""
        delete = partial(self._query, "DELETE FROM orders WHERE run = ? AND id = ?", run_id, order.id)
        if backlog := self._backlogs.get(run_id):
            backlog.latest = self._batcher.add(lambda batch: batch.afterwards.append((backlog, delete)), self._commit)
        else:
            delete()

    def missing(self, ids: Sequence[str]) -> set[str]:
        return set(ids) - {id for (id,) in self._blob_rows("id", ids)}

    def store(self, blobs: Mapping[str, bytes]) -> None:
        for batch in batched(list(blobs), 50):
            values = [value for id in batch for value in (id, zlib.compress(blobs[id], 1))]
            self._query(
                f"INSERT INTO blobs VALUES {', '.join(['(?, ?)'] * len(batch))} ON CONFLICT DO NOTHING", *values
            )

    def load(self, ids: Sequence[str]) -> dict[str, bytes]:
        return {id: zlib.decompress(data) for id, data in self._blob_rows("id, data", ids)}

    def media_of(self, run_id: str) -> set[str]:
        """The blobs of the images and PDFs in a run and its children."""
        sql = "SELECT data FROM events WHERE (run = ? OR (run > ? AND run < ?)) AND data LIKE ?"
        rows = self._query(sql, run_id, f"{run_id}~", f"{run_id}\x7f", '%"type":"media"%')
        return {blob for (data,) in rows for blob in re.findall(r'"media_type":"[^"]+","blob":"(\w+)"', data)}

    def keep_only(self, wanted: set[str], among: Sequence[str]) -> None:
        for batch in batched([id for id in among if id not in wanted], PAGE):
            self._query(f"DELETE FROM blobs WHERE id IN ({marks(batch)})", *batch)

    def _blob_rows(self, columns: str, ids: Sequence[str]) -> Iterator[Any]:
        for batch in batched(ids, PAGE):
            yield from self._query(f"SELECT {columns} FROM blobs WHERE id IN ({marks(batch)})", *batch)

    def copy_to(self, other: "SqlJournal") -> int:
        """Copy what the other journal lacks, and count the events. It can be repeated, or resumed after a crash."""
        copied = 0
        for batch in batched([id for (id,) in self._query("SELECT id FROM blobs")], 50):
            other.store(self.load(sorted(other.missing(batch))))
        for (id,) in self._query("SELECT id FROM runs WHERE summary IS NOT NULL ORDER BY started"):
            with self.claim(id), other.claim(id) as owner:
                copied += self._copy_run(id, other, owner)
        return copied

    def _copy_run(self, id: str, other: "SqlJournal", owner: int) -> int:
        summary, theirs, copied = Summary(id), other.read(id), 0
        for event in self.read(id):
            summary, there = summary.after(event), next(theirs, None)
            if there is None:
                other.append(event, owner, summary, durable=False)
                copied += 1
            elif there.model_dump() != event.model_dump():
                raise UsageError(
                    f"The run {id} is in both journals and differs at event {event.seq}. It was left as it is."
                )
        for order in self.orders(id):
            other.post(id, order)
        return copied


def _columns(summary: Summary, moment: datetime) -> dict[str, Any]:
    return {
        "project": summary.project,
        "parent": summary.parent or "",
        "queue": summary.queue,
        "status": summary.status,
        "words": f"{summary.id} {summary.model} {summary.task[:2000]}".lower(),
        "started": (summary.started or moment).timestamp(),
        "active": moment.timestamp(),
        "summary": _summaries.dump_json(summary).decode(),
    }


def _type_names(kinds: Sequence[type[Event]]) -> list[str]:
    return [kind.type_name() for kind in kinds if kind is not Event]


def latest_columns(writes: Sequence[Write]) -> list[dict[str, Any]]:
    """For each run and owner whose columns change, their last values."""
    return list({it[:2]: {"id": it.run, "owner": it.owner, **it.columns} for it in writes if it.columns}.values())


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
