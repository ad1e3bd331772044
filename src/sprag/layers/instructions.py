"""Instructions that a function writes, for each run and each message of the user's."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from sprag.core.events import Event
from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup
from sprag.core.tool import call_function
from sprag.errors import UsageError
from sprag.util.functions import takes
from sprag.util.text import short_hash

Writer = Callable[[Run], str | Awaitable[str]] | Callable[[], str | Awaitable[str]]
CHANGED = "Your instructions have changed. They are now:\n{text}"


class Instructed(Event):
    """The hash of the instructions that the model has."""

    type: Literal["instructed"] = "instructed"
    agent: str
    hash: str


@dataclass(frozen=True)
class Instructions(Layer):
    """The text goes in the system prompt. That is frozen once the run starts, so a later change arrives as a note."""

    write: Writer

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.parent and self in run.parent.setup.layers:
            return await next(run, setup)  # A subagent starts with its parent's instructions.
        text = await call_function(self.write, *([run] if takes(self.write, 1) else []))
        if not isinstance(text, str):
            raise UsageError(f"The function for the instructions must return text, not {type(text).__name__}.")
        earlier = [(it.agent, it.hash) for it in run.events(Instructed)[-1:]]
        if earlier != [(setup.name, short_hash(text))]:
            if (earlier and earlier[0][0] == setup.name) or self.name in run.history.standing():
                run.tell(CHANGED.format(text=text), source=self.name, topic=self.name)
            run.record(Instructed(agent=setup.name, hash=short_hash(text)))
        return await next(run, setup.adding(text))
