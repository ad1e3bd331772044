"""Carrying out one queued run: its workspace, the orders left for it, and pausing it when the process must stop."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from sprag.agent import Agent
from sprag.core.errors import RunBusy, RunError, RunPaused
from sprag.core.events import Event, RunEnded, RunResumed, TextDelta, WorkspaceShipped
from sprag.core.history import Summary, View
from sprag.core.layer import Layer, NextModel, NextRun, NextTool, Setup
from sprag.core.messages import Call, Reply, Request, ToolResult
from sprag.core.run import Run
from sprag.core.runner import carry_out
from sprag.journal import SqlJournal
from sprag.workers.copies import fetch_outputs, working_copy

GRACE = 10
_LOOK_EVERY = 5


def default_concurrency(agent: Agent) -> int:
    """Runs with a workspace start processes. Others mostly wait for their model."""
    return 32 if agent.workspace else 1000


class _Taken(View):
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
        if order.id not in run.view(_Taken).orders:
            run.record(RunResumed(message=order.message, order=order.id))
        journal.drop(run.id, order)
    return bool(messages)


@dataclass(frozen=True, eq=False)
class _Inbox(Layer):
    """Between steps, it gives the model the messages that have come, and stops if the process is stopping."""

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


@dataclass
class Worker:
    """`agent_for` gives the agent of a run. `on_event` hears all that is recorded here."""

    journal: SqlJournal
    agent_for: Callable[[Summary], Agent]
    on_event: Callable[[Event], None] = lambda event: None
    stopping: bool = False
    _at_work: dict[str, tuple[Run, asyncio.Task[None]]] = field(default_factory=dict)
    _unwatch: Callable[[], None] = lambda: None

    def start(self) -> None:
        loop, self.stopping = asyncio.get_running_loop(), False

        def hear(name: str, delta: TextDelta | None) -> None:
            if name.startswith("!"):
                loop.call_soon_threadsafe(self._cancel_if_ordered, name[1:])

        self._unwatch = self.journal.watch(hear)

    def _cancel_if_ordered(self, run_id: str) -> None:
        if run_id in self._at_work and any(order.message is None for order in self.journal.orders(run_id)):
            run, task = self._at_work[run_id]
            if not task.cancelling():
                run.pausing = False
                task.cancel()

    async def work(self, run_id: str, *, force: bool = False) -> None:
        """Take the run as far as it goes. `force` takes it from a worker that has stopped answering."""
        if force and run_id in self._at_work:
            await self._interrupt([run_id])
        while not self.stopping and self._has_work(run_id):
            with self.journal.claim(run_id, force=force) as owner:
                run, force = Run(run_id, self.journal, owner, self._listen), False
                if run.summary.status in ("queued", "running") or self.journal.orders(run_id):
                    await self._attend(run)

    def _has_work(self, run_id: str) -> bool:
        found = self.journal.summary(run_id)
        return found is not None and (
            found.status in ("queued", "running", "interrupted") or bool(self.journal.orders(run_id))
        )

    def _listen(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self.journal.announce(event)
        else:
            self.on_event(event)

    async def _attend(self, run: Run) -> None:
        if not any(order.message is None for order in self.journal.orders(run.id)):
            self._at_work[run.id] = (run, task := asyncio.create_task(self._carry_out(run)))
            try:
                while not (await asyncio.wait([task], timeout=_LOOK_EVERY))[0]:
                    self._cancel_if_ordered(run.id)
            except asyncio.CancelledError:
                await self._interrupt([run.id])
                raise
            finally:
                del self._at_work[run.id]
            if not task.cancelled():
                task.result()
        if cancels := [order for order in self.journal.orders(run.id) if order.message is None]:
            unfinished = run.summary.status in ("queued", "running", "waiting", "cancelled")
            if unfinished and (deliver(self.journal, run) or run.summary.status != "cancelled"):
                run.record(RunEnded(status="cancelled", reason="The run was cancelled."))
            for order in cancels:
                self.journal.drop(run.id, order)

    async def _carry_out(self, run: Run) -> None:
        try:
            deliver(self.journal, run)
            fetch_outputs(run)
            async with AsyncExitStack() as held:
                agent = self.agent_for(run.summary)
                if agent.workspace and any(self.journal.read(run.id, only=[WorkspaceShipped])):
                    agent = await held.enter_async_context(working_copy(run, agent))
                held.enter_context(agent.equipping(run))
                setup = agent.setup_under(None)
                await carry_out(run, replace(setup, layers=(_Inbox(self.journal), *setup.layers)), RunResumed())
        except Exception as error:
            # The runner has recorded its own endings. What is left went wrong before it began, or took the run away.
            if not (isinstance(error, RunError) and error.run_id) or isinstance(error, RunBusy):
                run.record(RunEnded(status="failed", reason=run.mask(str(error) or type(error).__name__)))

    async def _interrupt(self, run_ids: list[str]) -> None:
        held = [self._at_work[id] for id in run_ids if id in self._at_work]
        for run, task in held:
            run.pausing = True
            task.cancel()
        await asyncio.gather(*(task for _, task in held), return_exceptions=True)

    async def stop(self) -> None:
        """Let what is under way finish, for a while, and put every run back on the queue."""
        self.stopping = True
        for run, _ in self._at_work.values():
            run.pausing = True
        if self._at_work:
            await asyncio.wait([task for _, task in self._at_work.values()], timeout=GRACE)
        await self._interrupt(list(self._at_work))
        self._unwatch()
