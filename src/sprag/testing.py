"""A scripted model, so that an agent can be tested offline."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sprag.core.messages import Call, ModelError, Note, Reply, Request, Results, ToolResult, Usage
from sprag.layers.giving_up import PURPOSE

Step = str | Call | Sequence[str | Call] | Reply | Exception | Callable[[Request], "Step"]


def call(name: str, /, **input: Any) -> Call:
    """A call for a script. It gets its id when it is made."""
    return Call("", name, input)


class ScriptedModel:
    """Gives its steps as replies, in order: text, a `call`, a list of both, an error, or a function of the request.

    A run that outlasts the script fails. Used in a `with` block, the model also fails if steps are left over.
    Asked whether the task is done, it gives its `verdict`, which takes no step.
    """

    keys = ()
    cheaper = None

    def __init__(
        self, *steps: Step, name: str = "scripted", context_window: int | None = None, verdict: str = "DONE"
    ) -> None:
        self.name = name
        self.verdict = verdict
        self.steps = list(steps)
        self.requests: list[Request] = []
        self.context_window = context_window

    def __enter__(self) -> "ScriptedModel":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and self.steps:
            raise AssertionError(f"The script has {len(self.steps)} unused steps, the first being {self.steps[0]!r}.")

    @property
    def results(self) -> list[ToolResult]:
        """Every tool result in the latest request."""
        rounds = [message for message in self.requests[-1].messages if isinstance(message, Results)]
        return [result for message in rounds for _, result in message.answers]

    @property
    def notes(self) -> list[str]:
        """What the user and the layers have said, as of the latest request."""
        return [message.text for message in self.requests[-1].messages if isinstance(message, Note)]

    async def window(self) -> int | None:
        return self.context_window

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        await asyncio.sleep(0)
        if request.purpose == PURPOSE:
            return _as_reply([self.verdict])
        self.requests.append(request := replace(request, messages=tuple(request.messages)))
        if not self.steps:
            raise ModelError(f"The script has no reply for request {len(self.requests)}.", "bad_reply")
        step = self.steps.pop(0)
        while callable(step):
            step = step(request)
        if isinstance(step, Exception):
            raise step
        reply = step if isinstance(step, Reply) else _as_reply([step] if isinstance(step, str | Call) else step)
        on_text(reply.text)
        return reply


def _as_reply(parts: Sequence[str | Call]) -> Reply:
    text = "".join(part for part in parts if isinstance(part, str))
    return Reply(text, tuple(part for part in parts if isinstance(part, Call)), usage=Usage(), cost=0.0)
