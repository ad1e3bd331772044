"""Asking a person. With nobody there, the run waits, and the answer can come days later."""

import asyncio
from dataclasses import replace
from typing import Literal

from sprag.core.events import Answered, Asked, Event, RunResumed
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run, View
from sprag.core.tool import call_function
from sprag.errors import Conflict, RunWaiting
from sprag.util.text import clean, map_strings

DENIED = "The user did not allow this call, so it did not run. Don't try to do the same thing another way."


class Questions(View):
    """The question that a run waits on, and those that have been answered."""

    sees = (Asked, Answered, RunResumed)

    def __init__(self) -> None:
        self.pending: Asked | None = None
        self.answered: list[tuple[Asked, Answered]] = []
        self.turn = asyncio.Lock()

    def apply(self, event: Event) -> None:
        if isinstance(event, Answered) and self.pending:
            self.answered.append((self.pending, event))
        self.pending = event if isinstance(event, Asked) else None


async def ask(
    run: Run, call: Call, kind: Literal["approval", "question"], text: str, *, call_key: str = ""
) -> Answered:
    """Ask the person, or raise `RunWaiting`. An answer holds for one call, with exactly the arguments shown."""
    top, call_key = run.top, call_key or run.call_key(call)
    questions = top.view(Questions)
    input, text = map_strings([call.input, text], top.secrets.scrub)
    async with questions.turn:
        for asked, answered in questions.answered:
            if (asked.call_key, asked.input, asked.text) == (call_key, input, text):
                return answered
        # One question at a time, so that there is no doubt which one an answer is for.
        if questions.pending is None:
            top.record(Asked(kind=kind, text=text, tool=call.name, input=input, call_key=call_key))
            answer = await call_function(top.person, questions.pending) if top.person else None
            if answer is not None:
                top.record(Answered(approved=answer is True, text=clean(answer) if isinstance(answer, str) else ""))
                return questions.answered[-1][1]
        assert questions.pending
        raise RunWaiting(questions.pending.describe())


def with_answer(result: ToolResult, answer: Answered) -> ToolResult:
    if not answer.text.strip():
        return result
    return replace(result.adding(f"The user says: {answer.text}"), from_user=answer.text)


def record_answer(run: Run, message: str | None, approve: bool | None, question: int | None = None) -> str | None:
    """Answer what the run waits on, or with `question`, only the event of that number. Return any message left."""
    pending = run.view(Questions).pending
    if approve is not None:
        if pending is None or question not in (None, pending.seq):
            raise Conflict(f"The run {run.id} is not waiting for {'that ' if pending else ''}approval.")
        if approve and pending.kind != "approval":
            raise Conflict(f"The run {run.id} is not waiting for approval. Give your answer as a message.")
    if pending and (approve is not None or message):
        run.record(Answered(approved=bool(approve), text=message or ""))
        return None
    return message
