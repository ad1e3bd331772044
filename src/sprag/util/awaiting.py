"""Two other ways to call an async function: from code that isn't async, and as a stream of what it reports."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from sprag.errors import UsageError

T = TypeVar("T")


def block_on(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise UsageError("An event loop is already running here, as in a notebook. Use `await agent.run(...)`.")
    return asyncio.run(start())


async def streamed(start: Callable[[Callable[[T], None]], Coroutine[Any, Any, Any]]) -> AsyncGenerator[T, None]:
    """Yield what the work gives to its listener, then raise what it raises. Leaving early cancels it."""
    reports: asyncio.Queue[T | None] = asyncio.Queue()
    running = asyncio.create_task(start(reports.put_nowait))
    running.add_done_callback(lambda _: reports.put_nowait(None))
    try:
        while (report := await reports.get()) is not None:
            yield report
        await running
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
