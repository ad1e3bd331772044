"""Server-sent events. Each client reads the journal from where it left off, so none can miss or repeat an event."""

import asyncio
import json
import threading
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from starlette.responses import StreamingResponse
from starlette.types import Send

from sprag.core.events import TextDelta
from sprag.journal import SqlJournal
from sprag.journal.sql import PAGE

STALLED_AFTER = 30
# Other processes' events in SQLite, and notifications lost while PostgreSQL restarts, are found by looking.
_LOOK_EVERY = 1.0
_PING_EVERY = 15
_MOST_DELTAS = 2000


@dataclass(eq=False)
class _Client:
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    deltas: deque[TextDelta] = field(default_factory=lambda: deque(maxlen=_MOST_DELTAS))


class Hub:
    def __init__(self, journal: SqlJournal) -> None:
        self._journal = journal
        self._clients: defaultdict[str, set[_Client]] = defaultdict(set)
        self._unwatch: Callable[[], None] | None = None

    def open(self) -> None:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()

        def hear(run_id: str, delta: TextDelta | None) -> None:
            if threading.get_ident() == thread:
                self._wake(run_id, delta)
            elif run_id in self._clients:
                loop.call_soon_threadsafe(self._wake, run_id, delta)

        self._unwatch = self._journal.watch(hear)

    def close(self) -> None:
        if self._unwatch:
            self._unwatch()
        self._unwatch = None
        for run_id in self._clients:
            self._wake(run_id, None)

    def __len__(self) -> int:
        return sum(map(len, self._clients.values()))

    def _wake(self, run_id: str, delta: TextDelta | None) -> None:
        for client in self._clients.get(run_id, ()):
            client.deltas.extend([delta] if delta else [])
            client.woken.set()

    async def follow(self, run_id: str, after: int) -> AsyncIterator[str]:
        """A run's events after a number, and its live text, until the run ends or the server stops."""
        self._clients[run_id].add(client := _Client())
        quiet, ended = 0.0, False
        try:
            yield ": open\n\n"
            while self._unwatch:
                client.woken.clear()
                rows = self._journal.rows(run_id, after=after)
                if text := _frames(rows, client.deltas, after):
                    after, quiet = rows[-1][0] if rows else after, 0.0
                    yield text
                    await asyncio.sleep(0)
                    # Only the end of a run, or silence, is a reason to look at its status.
                    if len(rows) >= PAGE or (rows and rows[-1][1] == "run_ended"):
                        ended = False
                        continue
                elif ended:
                    return
                elif ended := self._has_ended(run_id):
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_EVERY):
                        await client.woken.wait()
                if (quiet := quiet + _LOOK_EVERY) >= _PING_EVERY:
                    quiet = 0.0
                    yield ": still here\n\n"
        finally:
            self._clients[run_id].discard(client)
            if not self._clients[run_id]:
                del self._clients[run_id]

    def _has_ended(self, run_id: str) -> bool:
        """A run that waits for a person hasn't ended, nor has a queued one whose process died."""
        run = self._journal.summary(run_id)
        if run and run.status == "interrupted":
            top = self._journal.summary(run_id.partition("~")[0])
            return not (top and top.queue)
        return run is None or (run.status not in ("queued", "running", "waiting") and not self._journal.orders(run_id))


def _frames(rows: list[tuple[int, str, str]], deltas: deque[TextDelta], after: int) -> str:
    """Live text goes between the events that it came between. It has no id, since it is not stored."""
    frames = []
    for seq, kind, data in [*rows, (0, "", "")]:
        text = ""
        while deltas and deltas[0].seq <= after:
            delta = deltas.popleft()
            text += delta.text if delta.seq == after else ""
        if text:
            frames.append(f"event: text_delta\ndata: {json.dumps({'type': 'text_delta', 'text': text})}\n\n")
        if seq:
            after = seq
            frames.append(
                f"id: {seq}\nevent: {kind}\ndata: {data.translate(_LINE_ENDS) if not data.isascii() else data}\n\n"
            )
    return "".join(frames)


# Some clients take these for the end of a line.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class EventStream(StreamingResponse):
    """A client that stops reading is dropped. The run never waits for one."""

    media_type = "text/event-stream"

    async def stream_response(self, send: Send) -> None:
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [*self.raw_headers, (b"x-accel-buffering", b"no")],
            }
        )
        async with aclosing(self.body_iterator) as frames:  # type: ignore[type-var]
            async for frame in frames:
                try:
                    async with asyncio.timeout(STALLED_AFTER):
                        await send({"type": "http.response.body", "body": str(frame).encode(), "more_body": True})
                except TimeoutError:
                    return
        await send({"type": "http.response.body", "body": b""})
