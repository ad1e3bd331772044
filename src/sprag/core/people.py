"""Asking a person. With nobody there, the run waits, and the answer can come days later."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

from sprag.core.errors import RunWaiting
from sprag.core.events import Answered, Asked, Event, RunResumed
from sprag.core.history import View
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run
from sprag.core.text import clean, map_strings
from sprag.core.tool import call_function

# True approves and False denies. Text answers a question, or denies with a reason. None leaves the run waiting.
Answer = bool | str | None
Person = Callable[[Asked], Answer | Awaitable[Answer]]

DENIED = "The user did not allow this call, so it did not run. Don't try to do the same thing another way."


class Questions(View):
    sees = (Asked, Answered, RunResumed)

    def __init__(self) -> None:
        self.pending: Asked | None = None
        self.answered: list[tuple[Asked, Answered]] = []
        self.turn = asyncio.Lock()

    def apply(self, event: Event) -> None:
        if isinstance(event, Answered) and self.pending:
            self.answered.append((self.pending, event))
        self.pending = event if isinstance(event, Asked) else None


async def ask(run: Run, call: Call, kind: Literal["approval", "question"], text: str, *, place: str = "") -> Answered:
    """An answer holds for one call, with exactly the arguments that were shown."""
    top, place = run.top, place or run.place(call)
    questions = top.view(Questions)
    input, text = map_strings([call.input, text], top.secrets.scrub)
    async with questions.turn:
        for asked, answered in questions.answered:
            if (asked.place, asked.input, asked.text) == (place, input, text):
                return answered
        # One question at a time, so that there is no doubt which one an answer is for.
        if questions.pending is None:
            top.record(Asked(kind=kind, text=text, tool=call.name, input=input, place=place))
            answer = await call_function(top.person, questions.pending) if top.person else None
            if answer is not None:
                top.record(Answered(approved=answer is True, text=clean(answer) if isinstance(answer, str) else ""))
                return questions.answered[-1][1]
        assert questions.pending
        raise RunWaiting(questions.pending.describe())


def with_answer(result: ToolResult, answer: Answered) -> ToolResult:
    return result.adding(f"The user says: {answer.text}", from_user=answer.text) if answer.text.strip() else result


def denial(answer: Answered) -> ToolResult:
    return with_answer(ToolResult(DENIED, is_error=True), answer)
