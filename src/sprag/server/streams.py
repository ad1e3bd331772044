"""A run's events as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from starlette.responses import StreamingResponse
from starlette.types import Send

from sprag.journal.feed import Row
from sprag.journal.sql import SqlJournal
from sprag.server.markdown import with_markdown

STALLED_AFTER = 30


# Some clients take these for the end of a line.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


async def frames(batches: AsyncGenerator[list[Row], None], *, markdown: bool) -> AsyncIterator[str]:
    async with aclosing(batches):
        async for batch in batches:
            rows = await asyncio.to_thread(list, map(with_markdown, batch)) if markdown and batch else batch
            yield "".join(map(_frame, rows)) or ": still here\n\n"


async def so_far(journal: SqlJournal, run_id: str, after: int) -> AsyncGenerator[list[Row], None]:
    """The events that there are now."""
    while rows := journal.rows(run_id, after=after):
        yield [Row(*row) for row in rows]
        after = rows[-1][0]


def _frame(row: Row) -> str:
    data = row.json if row.json.isascii() else row.json.translate(_LINE_ENDS)
    frame = f"event: {row.type}\ndata: {data}\n\n"
    return f"id: {row.seq}\n{frame}" if row.seq else frame


class EventStream(StreamingResponse):
    """A response that drops a client that stops reading, so that nothing waits for one."""

    media_type = "text/event-stream"

    async def stream_response(self, send: Send) -> None:
        headers = [*self.raw_headers, (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with aclosing(self.body_iterator) as body:  # type: ignore[type-var]
            async for frame in body:
                try:
                    async with asyncio.timeout(STALLED_AFTER):
                        await send({"type": "http.response.body", "body": str(frame).encode(), "more_body": True})
                except TimeoutError:
                    return
        await send({"type": "http.response.body", "body": b""})
