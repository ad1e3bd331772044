"""The queue of served runs. Each request is on disk before it is acknowledged, even with no worker in reach."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from sprag.agent import Agent
from sprag.core.events import RunQueued, RunResumed, RunStarted
from sprag.core.history import Summary
from sprag.core.run import Run
from sprag.core.runner import checked_id, checked_message
from sprag.errors import Conflict, RunBusy, SpragError
from sprag.journal import SqlJournal
from sprag.journal.feed import Feed
from sprag.journal.sql import Order
from sprag.session import Session
from sprag.util.text import Secrets, short_hash
from sprag.workers.worker import Worker
from sprag.workspace.stored_tree import TreeSaver


class QueueFull(SpragError):
    pass


class Dispatcher(Protocol):
    async def start(self) -> None: ...

    async def wake(self, run_id: str, *, news: bool = True) -> None:
        """See that a worker looks at the run. Without `news`, a look that is planned or under way is enough."""

    async def stop(self) -> None: ...


class LocalDispatcher:
    """Carries out runs as tasks of this process."""

    def __init__(self, worker: Worker, concurrency: int) -> None:
        self._worker = worker
        self._slots = asyncio.Semaphore(concurrency)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # The runs that have had news since their task began.
        self._again: set[str] = set()

    async def start(self) -> None:
        self._worker.start()

    async def wake(self, run_id: str, *, news: bool = True) -> None:
        if run_id in self._tasks:
            if news:
                self._again.add(run_id)
        elif not self._worker.stopping:
            self._tasks[run_id] = asyncio.create_task(self._work(run_id))

    async def _work(self, run_id: str) -> None:
        try:
            async with self._slots:
                await self._worker.work(run_id)
        except RunBusy:
            pass  # Another process has it. If that one dies, the next sweep brings the run back.
        except Exception:
            logging.getLogger("sprag").exception("The run %s could not be carried out.", run_id)
        finally:
            del self._tasks[run_id]
        if run_id in self._again:
            self._again.remove(run_id)
            await self.wake(run_id)

    async def stop(self) -> None:
        await self._worker.stop()
        await asyncio.gather(*self._tasks.values())


@dataclass
class RunQueue:
    """The runs of one agent. `obstacle` says why a run that was started elsewhere can't be continued here."""

    journal: SqlJournal
    agent: Agent
    name: str
    dispatcher: Dispatcher
    most_queued: int
    obstacle: Callable[[Summary], str | None]
    feed: Feed
    _shipping: asyncio.Lock = field(default_factory=asyncio.Lock)
    _arriving: dict[str, asyncio.Event] = field(default_factory=dict)

    @cached_property
    def _saver(self) -> TreeSaver | None:
        root, workspace = self.agent.project, self.agent.workspace
        return TreeSaver(self.journal, root if workspace.is_relative_to(root) else workspace) if workspace else None

    async def submit(self, task: str, key: str | None = None) -> tuple[Summary, bool]:
        """Queue a run. Return it, and whether it is new. The same key gives the same run."""
        task = checked_message(task)
        id = self.id_for(key) if key else checked_id(None)
        while id in self._arriving:
            await self._arriving[id].wait()
        if earlier := self._earlier(id, task):
            return earlier, False
        self.check_room()
        self._arriving[id] = asyncio.Event()
        try:
            summary, is_new = await self._enter(id, task)
        finally:
            self._arriving.pop(id).set()
        await self.dispatcher.wake(id, news=is_new)
        return summary, is_new

    async def _enter(self, id: str, task: str) -> tuple[Summary, bool]:
        saver, workspace = self._saver, self.agent.workspace
        async with self._shipping:
            shipped = await asyncio.to_thread(saver.save, workspace) if saver and workspace else None
        async with self.journal.claim_to_serve(id) as owner:
            if owner > 1:
                if earlier := self._earlier(id, task):
                    return earlier, False
                # Until the last event, the run isn't on the queue, and a repeated request starts it afresh.
                await asyncio.to_thread(self.journal.delete, id)
            run = Run(id, self.journal, owner)
            run.secrets.add(self.agent.setup.model.keys)
            run.record(RunStarted(task=task, project=str(self.agent.project)))
            if shipped:
                run.record(shipped)
            run.record(RunQueued(queue=self.name), durable=True)
            await run.saved()
        return run.summary, True

    def id_for(self, key: str) -> str:
        return short_hash(f"{self.name} {key}")

    def _earlier(self, id: str, task: str) -> Summary | None:
        found = self.journal.summary(id)
        if found and found.queue and found.task != Secrets(self.agent.setup.model.keys).scrub(task):
            raise Conflict("That idempotency key was used for another task.")
        return found if found and found.queue else None

    def check_room(self) -> None:
        if self.journal.queued(self.name) + len(self._arriving) < self.most_queued:
            return
        # That quick sum counts a run twice if it is stored, but not yet acknowledged.
        if len(self.journal.queued_ids(self.name) | self._arriving.keys()) >= self.most_queued:
            raise QueueFull(f"{self.most_queued} runs are queued already. Try again later.")

    async def sweep(self) -> None:
        """Wake every run that should be at work and isn't, as after a restart."""
        unfinished = self.journal.runs(queue=self.name, statuses=["queued", "running"], limit=None)
        idle = [run.id for run in reversed(unfinished) if run.status != "running"]
        for id in dict.fromkeys([*idle, *self.journal.with_orders(self.name)]):
            await self.dispatcher.wake(id, news=False)


class QueuedSession(Session):
    """A session whose requests return as soon as they are on disk. The queue's workers do the work."""

    def __init__(self, queue: RunQueue, id: str) -> None:
        super().__init__(queue.journal, id, lambda: queue.agent)
        self._queue = queue

    async def _work(self, run: Run, agent: Agent, resumed: Callable[[Run], RunResumed]) -> None:
        if run.summary.queue != self._queue.name and (obstacle := self._queue.obstacle(run.summary)):
            raise Conflict(obstacle)
        if run.summary.status != "queued":
            self._queue.check_room()
        run.secrets.add(agent.setup.model.keys)
        if (event := resumed(run)).message:
            run.record(event)
        self.journal.drop_cancellations(run.id)
        run.record(RunQueued(queue=self._queue.name), durable=True)

    @asynccontextmanager
    async def _claim(self) -> AsyncIterator[int]:
        """A worker may be turned away meanwhile, so one is woken afterwards, however the request ends."""
        async with AsyncExitStack() as last, self.journal.claim_to_serve(self.id) as owner:
            last.push_async_callback(self._wake)
            yield owner

    async def _post(self, order: Order) -> None:
        await asyncio.to_thread(self.journal.post, self.id, order)
        await self._wake()

    def _takes_orders(self) -> bool:
        return self.summary.queue == self._queue.name

    async def _wake(self) -> None:
        if self._takes_orders():
            await self._queue.dispatcher.wake(self.id)

    def _feed(self) -> AbstractContextManager[Feed]:
        return nullcontext(self._queue.feed)
