"""Taking requests for runs. Each is on disk before it is acknowledged, and no worker has to be reached for that."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from sprag.agent import Agent
from sprag.carrying import Shipper
from sprag.core import state
from sprag.core.errors import RunBusy, SpragError
from sprag.core.events import Answered, RunEnded, RunQueued, RunResumed, RunStarted
from sprag.core.history import Summary
from sprag.core.masking import Secrets
from sprag.core.people import Questions
from sprag.core.protocols import Order
from sprag.core.run import Run
from sprag.core.runner import checked_id, checked_message
from sprag.journal import SqlJournal
from sprag.workers.worker import deliver

_PATIENCE = 15


class Conflict(SpragError):
    """The run is not in a state for this."""


class QueueFull(SpragError):
    pass


class Dispatcher(Protocol):
    async def start(self) -> None: ...

    async def wake(self, run_id: str, *, news: bool = True) -> None:
        """See that a worker looks at the run. Without `news`, a look that is planned or under way is enough."""

    async def stop(self) -> None: ...


@dataclass
class Desk:
    """`obstacle` says why a run that was started elsewhere can't be continued here."""

    journal: SqlJournal
    agent: Agent
    queue: str
    dispatcher: Dispatcher
    most_queued: int
    obstacle: Callable[[Summary], str | None]

    @cached_property
    def _shipper(self) -> Shipper | None:
        root, workspace = self.agent.project, self.agent.workspace
        return Shipper(self.journal, root if workspace.is_relative_to(root) else workspace) if workspace else None

    @cached_property
    def _shipping(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def submit(self, task: str, key: str | None = None) -> tuple[Summary, bool]:
        """The run, and whether it is new. The same key gives the same run."""
        task = checked_message(task)
        id = state.key(f"{self.queue} {key}") if key else checked_id(None)
        async with self._shipping:
            if not (earlier := self._earlier(id, task)):
                self._make_room()
                shipper, workspace = self._shipper, self.agent.workspace
                shipped = await asyncio.to_thread(shipper.ship, workspace) if shipper and workspace else None
                with self.journal.claim(id) as owner:
                    if not (earlier := self._earlier(id, task)):
                        # Until the last event, the run isn't on the queue, and a repeated request starts it afresh.
                        self.journal.delete(id)
                        run = Run(id, self.journal, owner)
                        run.secrets.add(self.agent.setup.model.keys)
                        run.record(RunStarted(task=task, project=str(self.agent.project)))
                        if shipped:
                            run.record(shipped)
                        run.record(RunQueued(queue=self.queue), durable=True)
        if earlier:
            return earlier, False
        await self.dispatcher.wake(id)
        return run.summary, True

    def _earlier(self, id: str, task: str) -> Summary | None:
        found = self.journal.summary(id)
        if found and found.queue and found.task != Secrets(self.agent.setup.model.keys).scrub(task):
            raise Conflict("That idempotency key was used for another task.")
        return found if found and found.queue else None

    def _make_room(self) -> None:
        if self.journal.queued(self.queue) >= self.most_queued:
            raise QueueFull(f"{self.most_queued} runs are queued already. Try again later.")

    async def message(self, found: Summary, text: str) -> None:
        """Steer a run that is working, answer one that waits, or continue one that has ended."""
        text = checked_message(text)
        if found.model.startswith("workflow:") and found.status != "waiting":
            raise Conflict("A workflow takes a message only as the answer to a question.")

        def give(run: Run) -> None:
            waiting = run.view(Questions).pending
            run.record(Answered(approved=False, text=text) if waiting else RunResumed(message=text))

        await self._order(found, give, Order(_order_id(), Secrets(self.agent.setup.model.keys).scrub(text)))

    async def approve(self, found: Summary, approved: bool, text: str, question: int | None) -> None:
        """With `question`, the answer counts only if the run still waits on the event with that number."""

        def give(run: Run) -> None:
            pending = run.view(Questions).pending
            if pending is None or question not in (None, pending.seq) or (approved and pending.kind != "approval"):
                raise Conflict(f"The run {run.id} is not waiting for that approval.")
            run.record(Answered(approved=approved, text=checked_message(text) if text.strip() else ""))

        await self._order(found, give, None)

    async def resume(self, found: Summary) -> None:
        if found.status == "completed":
            raise Conflict(f"The run {found.id} has completed. Send a message to continue it.")
        await self._order(found, lambda run: None, None)

    async def cancel(self, found: Summary) -> None:
        if found.status in ("completed", "stopped", "failed"):
            raise Conflict(f"The run {found.id} has ended already.")
        if found.status != "cancelled":
            end = RunEnded(status="cancelled", reason="The run was cancelled.")
            await self._order(found, lambda run: run.record(end, durable=True), Order(_order_id(), None), requeue=False)

    async def _order(
        self, found: Summary, give: Callable[[Run], None], order: Order | None, *, requeue: bool = True
    ) -> None:
        """Write to the run if nobody holds it. If a worker does, leave it the order."""
        if found.parent:
            raise Conflict(f"{found.id} is part of the run {found.parent}. Address that one.")
        if requeue and found.queue != self.queue and (obstacle := self.obstacle(found)):
            raise Conflict(obstacle)
        if requeue and found.status not in ("running", "queued"):
            self._make_room()
        try:
            async with self.holding(found.id, patient=found.status not in ("running", "queued")) as run:
                if not requeue:
                    deliver(self.journal, run)
                give(run)
                for stale in (left for left in self.journal.orders(run.id) if left.message is None):
                    self.journal.drop(run.id, stale)
                if requeue:
                    run.record(RunQueued(queue=self.queue), durable=True)
        except RunBusy:
            if not (order and found.queue == self.queue):
                raise Conflict(
                    f"The run {found.id} is at work{'' if found.queue else ' in another program'}."
                ) from None
            self.journal.post(found.id, order)
        await self.dispatcher.wake(found.id)

    @asynccontextmanager
    async def holding(self, run_id: str, *, patient: bool = True) -> AsyncIterator[Run]:
        """A run that has just ended is held a moment longer, while its worker tidies up. If `patient`, wait."""
        deadline = time.monotonic() + (_PATIENCE if patient else 0)
        with ExitStack() as held:
            while True:
                try:
                    owner = held.enter_context(self.journal.claim(run_id))
                    break
                except RunBusy:
                    found = self.journal.summary(run_id)
                    if time.monotonic() >= deadline or (found and found.status in ("running", "queued")):
                        raise
                    await asyncio.sleep(0.02)
            run = Run(run_id, self.journal, owner)
            run.secrets.add(self.agent.setup.model.keys)
            yield run

    async def sweep(self) -> None:
        """Wake every run that should be at work and isn't, as after a restart."""
        unfinished = self.journal.runs(queue=self.queue, statuses=["queued", "running"], limit=None)
        idle = [run.id for run in reversed(unfinished) if run.status != "running"]
        for id in dict.fromkeys([*idle, *self.journal.with_orders(self.queue)]):
            await self.dispatcher.wake(id, news=False)


def _order_id() -> str:
    return f"{time.time_ns():020}-{secrets.token_hex(4)}"
