"""Carrying out one queued run: its workspace, the orders left for it, and pausing it when the process must stop."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from sprag.agent import Agent
from sprag.core.errors import RunBusy, RunError
from sprag.core.events import Event, RunEnded, RunResumed, TextDelta, WorkspaceShipped
from sprag.core.history import Summary
from sprag.core.run import Run
from sprag.journal import SqlJournal
from sprag.layers.inbox import Inbox, deliver
from sprag.session import CANCELLED
from sprag.workers.working_copy import fetch_outputs, working_copy

GRACE = 10
_LOOK_EVERY = 5


def default_concurrency(agent: Agent) -> int:
    """Runs with a workspace start processes. Others mostly wait for their model."""
    return 32 if agent.workspace else 1000


@dataclass
class Worker:
    """`agent_for` gives the agent of a run. `on_event` hears all that is recorded here."""

    journal: SqlJournal
    agent_for: Callable[[Summary], Agent]
    on_event: Callable[[Event], None] = lambda event: None
    stopping: bool = False
    _at_work: dict[str, tuple[Run, asyncio.Task[None]]] = field(default_factory=dict)
    _stop_listening: Callable[[], None] = lambda: None

    def start(self) -> None:
        loop, self.stopping = asyncio.get_running_loop(), False

        def hear(name: str, delta: TextDelta | None) -> None:
            if name.startswith("!"):
                loop.call_soon_threadsafe(self._cancel_if_ordered, name[1:])

        self._stop_listening = self.journal.listen(hear)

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
                    await self._supervise(run)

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

    async def _supervise(self, run: Run) -> None:
        if not any(order.message is None for order in self.journal.orders(run.id)):
            self._at_work[run.id] = (run, task := asyncio.create_task(self._execute(run)))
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
                run.record(CANCELLED)
            for order in cancels:
                self.journal.drop(run.id, order)

    async def _execute(self, run: Run) -> None:
        try:
            deliver(self.journal, run)
            fetch_outputs(run)
            async with AsyncExitStack() as held:
                agent = self.agent_for(run.summary)
                if agent.workspace and any(self.journal.read(run.id, only=[WorkspaceShipped])):
                    agent = await held.enter_async_context(working_copy(run, agent))
                held.enter_context(agent.attached(run))
                await agent.work_on(run, RunResumed(), Inbox(self.journal))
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
        self._stop_listening()
