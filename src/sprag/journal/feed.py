"""Following runs live. Each follower reads the journal from where it left off, so none can miss or repeat an event."""

import asyncio
import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from sprag.core.events import TextDelta
from sprag.journal import SqlJournal
from sprag.journal.sql import PAGE

# Other processes' events in SQLite, and notifications lost while PostgreSQL restarts, are found by looking.
_LOOK_EVERY = 1.0
_MOST_DELTAS = 2000
_HEARTBEAT_EVERY = 15


class Row(NamedTuple):
    """An event as JSON. Live text is not stored, and has 0 as its `seq`."""

    seq: int
    type: str
    json: str


@dataclass(eq=False)
class _Follower:
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    deltas: deque[TextDelta] = field(default_factory=lambda: deque(maxlen=_MOST_DELTAS))


class Feed:
    def __init__(self, journal: SqlJournal) -> None:
        self._journal = journal
        self._followers: defaultdict[str, set[_Follower]] = defaultdict(set)
        self._stop_listening: Callable[[], None] | None = None
        # What other threads have announced, until the loop takes it.
        self._news: deque[tuple[str, TextDelta | None]] = deque()

    def open(self) -> None:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        is_due = threading.Lock()

        def hear(run_id: str, delta: TextDelta | None) -> None:
            if threading.get_ident() == thread:
                self._wake(run_id, delta)
            elif run_id in self._followers:
                self._news.append((run_id, delta))
                # To wake the loop costs the other thread its turn, so that is done once for many pieces of news.
                if is_due.acquire(blocking=False):
                    loop.call_soon_threadsafe(pass_on)

        def pass_on() -> None:
            is_due.release()
            self._take_news()

        self._stop_listening = self._journal.listen(hear)

    def close(self) -> None:
        if self._stop_listening:
            self._stop_listening()
        self._stop_listening = None
        for run_id in self._followers:
            self._wake(run_id, None)

    def __len__(self) -> int:
        return sum(map(len, self._followers.values()))

    def _take_news(self) -> None:
        while self._news:
            self._wake(*self._news.popleft())

    def _wake(self, run_id: str, delta: TextDelta | None) -> None:
        for follower in self._followers.get(run_id, ()):
            follower.deltas.extend([delta] if delta else [])
            follower.woken.set()

    async def follow(self, run_id: str, after: int) -> AsyncGenerator[list[Row], None]:
        """A run's events after a number, and its live text, until the run ends or the feed is closed.

        An empty batch comes first, and then whenever it has been quiet for a while.
        """
        self._followers[run_id].add(follower := _Follower())
        last, spoken, ended, held = "", time.monotonic(), False, ExitStack()
        try:
            held.enter_context(self._journal.following(run_id))
            yield []
            while self._stop_listening:
                follower.woken.clear()
                rows = self._journal.rows(run_id, after=after)
                self._take_news()  # Live text that came before these rows may still be waiting.
                if batch := _interleaved(rows, follower.deltas, after):
                    after, last = rows[-1][:2] if rows else (after, last)
                    spoken = time.monotonic()
                    yield batch
                    await asyncio.sleep(0)
                    # Only the end of a run, or silence, is a reason to look at its status.
                    if len(rows) >= PAGE or (rows and last == "run_ended"):
                        ended = False
                        continue
                elif ended:
                    return
                elif ended := self._has_ended(run_id, last):
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_EVERY if self._journal.serves(run_id) else _LOOK_EVERY):
                        await follower.woken.wait()
                if time.monotonic() - spoken >= _HEARTBEAT_EVERY:
                    spoken = time.monotonic()
                    yield []
        finally:
            held.close()
            self._followers[run_id].discard(follower)
            if not self._followers[run_id]:
                del self._followers[run_id]

    def _has_ended(self, run_id: str, last_type: str) -> bool:
        """Whether nothing more will come. A waiting run hasn't ended, nor has a queued one whose process died."""
        if last_type not in ("", "run_ended") and self._journal.serves(run_id):
            return False
        run = self._journal.summary(run_id)
        if run and run.status == "interrupted":
            top = self._journal.summary(run_id.partition("~")[0])
            return not (top and top.queue)
        return run is None or (run.status not in ("queued", "running", "waiting") and not self._journal.orders(run_id))


def _interleaved(rows: list[tuple[int, str, str]], deltas: deque[TextDelta], after: int) -> list[Row]:
    """Put live text between the events that it came between."""
    batch = []
    for row in [*rows, None]:
        text = ""
        while deltas and deltas[0].seq <= after:
            delta = deltas.popleft()
            if delta.seq == after:
                text += delta.text
        if text:
            batch.append(Row(0, "text_delta", json.dumps({"type": "text_delta", "text": text})))
        if row:
            batch.append(Row(*row))
            after = row[0]
    return batch
