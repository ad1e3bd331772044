"""Hearing from PostgreSQL. Each run has a channel of its own, so a process hears only of those that it follows."""

import hashlib
import json
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from sprag.core.events import TextDelta
from sprag.journal.sql import JournalListener

ORDERS = "sprag"


def channel_of(run_id: str | None) -> str:
    return f"sprag_{hashlib.md5(run_id.encode(), usedforsecurity=False).hexdigest()}" if run_id else ORDERS


class Notifications:
    """Those that are sent while the connection is down are lost, so readers also poll."""

    def __init__(self, connect: Callable[[], psycopg.Connection[Any]], hear: JournalListener) -> None:
        self._connect, self._hear = connect, hear
        self._mutex = threading.Lock()
        self._wanted: Counter[str | None] = Counter()
        # While the thread lives, a byte sent here tells it that what is wanted has changed.
        self._line: socket.socket | None = None

    @contextmanager
    def of(self, run_id: str | None) -> Iterator[None]:
        """Hear of a run, or with None, of all orders."""
        self._want(run_id, 1)
        try:
            yield
        finally:
            self._want(run_id, -1)

    def _want(self, run_id: str | None, change: int) -> None:
        ready = threading.Event()
        with self._mutex:
            self._wanted[run_id] += change
            if not self._wanted[run_id]:
                del self._wanted[run_id]
            if self._line:
                with suppress(BlockingIOError):
                    self._line.send(b"!", socket.MSG_DONTWAIT)
                return
            self._line, theirs = socket.socketpair()
        threading.Thread(target=self._serve, args=[theirs, ready], daemon=True).start()
        ready.wait(10)

    def _still_wanted(self, line: socket.socket) -> dict[str, str | None]:
        """The runs by their channels. If there are none, the thread is to end."""
        with self._mutex:
            if not self._wanted and self._line:
                self._line.close()
                self._line = None
                line.close()
            wanted = list(self._wanted) if line.fileno() >= 0 else []
        return {channel_of(run_id): run_id for run_id in wanted}

    def _serve(self, line: socket.socket, ready: threading.Event) -> None:
        while self._still_wanted(line):
            with suppress(psycopg.OperationalError), self._connect() as db:
                self._listen(db, line, ready)
                return
            time.sleep(0.2)

    def _listen(self, db: psycopg.Connection[Any], line: socket.socket, ready: threading.Event) -> None:
        poll, heard = select.poll(), dict[str, str | None]()
        for source in (db.fileno(), line):
            poll.register(source, select.POLLIN)
        while wanted := self._still_wanted(line):
            new, old = wanted.keys() - heard.keys(), heard.keys() - wanted.keys()
            db.execute("; ".join([*(f"LISTEN {it}" for it in new), *(f"UNLISTEN {it}" for it in old)]).encode())
            heard = wanted
            ready.set()
            for run_id in filter(None, map(heard.get, new)):
                self._hear(run_id, None)  # of whatever came before the channel was open
            while True:
                for note in db.notifies(timeout=0):
                    self._pass_on(heard.get(note.channel), note)
                if line.fileno() in dict(poll.poll()):
                    line.recv(1 << 16)
                    break

    def _pass_on(self, run_id: str | None, note: psycopg.Notify) -> None:
        if note.channel == ORDERS:
            self._hear(note.payload, None)
        elif run_id and note.payload:
            seq, _, text = json.loads(note.payload)
            self._hear(run_id, TextDelta(run=run_id, seq=seq, text=text))
        elif run_id:
            self._hear(run_id, None)
