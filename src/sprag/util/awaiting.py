"""Between code that is async and code that blocks."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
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


@asynccontextmanager
async def entered_in_a_thread(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """For a context manager that blocks as it is entered or left. It isn't told of exceptions."""
    held = ExitStack()
    try:
        yield await to_its_end(lambda: held.enter_context(manager))
    finally:
        await to_its_end(held.close)


async def to_its_end(function: Callable[[], T]) -> T:
    """Call a function in a thread. That can't be stopped, so a cancellation waits for it."""
    running = asyncio.get_running_loop().run_in_executor(None, function)
    try:
        return await asyncio.shield(running)
    finally:
        while not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
