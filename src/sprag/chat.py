"""`Chat`: a session for a program, in which each turn gives a result."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any, Self

from sprag.checks.people import Questions
from sprag.core.events import Asked, Event, Scope
from sprag.core.history import History
from sprag.core.messages import Message
from sprag.core.run import Listener
from sprag.core.runner import Output, Result
from sprag.errors import Conflict
from sprag.media import Content
from sprag.session import Session
from sprag.util.awaiting import block_on, streamed


class Chat(Session[Output]):
    """One run that goes on with each message. A turn returns a `Result`, or raises as `Agent.run` does.

    A chat takes one turn at a time. While one is under way, `send` steers it and `cancel` ends it.
    """

    _turn_taker: asyncio.Task[Any] | None = None

    async def ask(
        self, message: Content, *, plan: bool | None = None, on_event: Listener | None = None
    ) -> Result[Output]:
        """Send a message, and wait for the answer. `plan` starts or ends planning, in which nothing can be written."""
        return await self._turn(partial(self.send, message, plan=plan, may_steer=False), on_event)

    def ask_sync(self, message: Content, *, on_event: Listener | None = None) -> Result[Output]:
        return block_on(partial(self.ask, message, on_event=on_event))

    def stream(self, message: Content) -> AsyncGenerator[Event, None]:
        """Yield one turn's events as they happen. Its answer is then in `result`. Leaving early cancels the turn."""
        return streamed(lambda listen: self.ask(message, on_event=listen))

    async def answer(  # type: ignore[override]
        self,
        approve: bool,
        text: str = "",
        question: int | None = None,
        scope: Scope = "run",
        *,
        on_event: Listener | None = None,
    ) -> Result[Output]:
        """Allow or refuse the call in `question`, and wait for the rest of the turn."""
        return await self._turn(partial(super().answer, approve, text, question, scope), on_event)

    @property
    def question(self) -> Asked | None:
        """What the chat waits for, if it does."""
        return Questions.read(self.journal, self.id).pending

    @property
    def messages(self) -> list[Message]:
        """The conversation as the model now has it."""
        history = History()
        for event in self.journal.read(self.id):
            history.apply(event)
        return history.messages

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _turn(self, request: Callable[[], Awaitable[None]], listener: Listener | None) -> Result[Output]:
        if taker := self._turn_taker:
            await asyncio.sleep(0.01)  # A stream that has just been left is closed only now.
            if taker.cancelling():
                await asyncio.wait([taker])
        if self._turn_taker:
            raise Conflict(f"The run {self.id} is at work. Wait for its answer, or steer it with `send`.")
        self._turn_taker, self._listener = asyncio.current_task(), listener
        try:
            await request()
        finally:
            self._turn_taker = self._listener = None
        assert self.result
        return self.result
