"""Between steps, gives the model the messages that have come, and pauses the run if its process is stopping."""

from dataclasses import dataclass
from typing import Any

from sprag.core.errors import RunPaused
from sprag.core.events import Event, RunResumed
from sprag.core.layer import Layer, NextModel, NextRun, NextTool
from sprag.core.messages import Call, Reply, Request, ToolResult
from sprag.core.run import Run, Setup, View
from sprag.journal import SqlJournal


class _Delivered(View):
    sees = (RunResumed,)

    def __init__(self) -> None:
        self.orders: set[str | None] = set()

    def apply(self, event: Event) -> None:
        if isinstance(event, RunResumed):
            self.orders.add(event.order)


def deliver(journal: SqlJournal, run: Run) -> bool:
    """Move the messages that were left for a run into its conversation, each once."""
    messages = [] if run.parent else [order for order in journal.orders(run.id) if order.message]
    for order in messages:
        if order.id not in run.view(_Delivered).orders:
            run.record(RunResumed(message=order.message, order=order.id))
        journal.drop(run.id, order)
    return bool(messages)


@dataclass(frozen=True, eq=False)
class Inbox(Layer):
    """Sessions and workers put it around the agent's own layers."""

    inherited = True
    journal: SqlJournal

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        while True:
            output = await next(run, setup)
            if not deliver(self.journal, run):
                return output

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if run.top.pausing:
            raise RunPaused
        deliver(self.journal, run)
        return await next(run, request)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if run.top.pausing:
            raise RunPaused
        return await next(run, call)
