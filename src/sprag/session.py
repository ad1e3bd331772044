"""`Session`: all that a front end does with a run. The conversation, the commands and the server use it."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, aclosing, asynccontextmanager, closing
from typing import Any, Generic

from sprag.agent import Agent
from sprag.checks.layer import judge_jobs
from sprag.checks.people import resumption
from sprag.core.effects import merged
from sprag.core.events import FilesChanged, ModelCalled, RunEnded, RunResumed, RunStarted, Scope
from sprag.core.history import Summary
from sprag.core.protocols import Workspace
from sprag.core.run import Listener, Run
from sprag.core.runner import Output, Result, checked_message
from sprag.core.steps import call_model, stack
from sprag.errors import Conflict, RunBusy, RunCancelled, UsageError
from sprag.journal import SqlJournal
from sprag.journal.feed import Feed, Row
from sprag.journal.sql import Order
from sprag.layers.budget import LimitsRaised
from sprag.layers.compaction import Compaction
from sprag.layers.inbox import deliver
from sprag.media import Content, read_content
from sprag.util.awaiting import entered_in_a_thread
from sprag.util.text import Secrets, short_hash
from sprag.workspace import undo
from sprag.workspace.checkpoints import close_checkpoint, record_jobs
from sprag.workspace.diffs import FileDiff, diffs
from sprag.workspace.jobs import running_jobs, stop_jobs
from sprag.workspace.stored_tree import blobs_of
from sprag.workspace.undo import Outcome, Review

CANCELLED = RunEnded(status="cancelled", reason="The run was cancelled.")
_AT_WORK = ("running", "queued")
_PATIENCE = 15


class Session(Generic[Output]):
    """One run, which need not have started. It works in this process; a `QueuedSession` leaves that to workers.

    `agent` is called for each request, so that changed settings apply at once. Without one, the run can be followed,
    diffed and undone, but not continued. `listener` hears the events of the work that this session does.
    """

    def __init__(
        self,
        journal: SqlJournal,
        id: str,
        agent: Callable[[], Agent] | None = None,
        listener: Listener | None = None,
        *,
        context: Any = None,
    ) -> None:
        self.journal = journal
        self.id = id
        self.context = context
        # How the latest work in this process ended, if it completed.
        self.result: Result[Output] | None = None
        self._make_agent = agent
        self._listener = listener
        self._working: asyncio.Task[Any] | None = None
        # While a job runs, the workspace stays open between messages.
        self._workspace: Workspace | None = None
        self._keeper = ExitStack()

    @property
    def summary(self) -> Summary:
        if (summary := self.journal.summary(self.id)) is None:
            raise UsageError("Nothing has been said yet.")
        return summary

    async def send(
        self,
        message: Content,
        *,
        plan: bool | None = None,
        may_steer: bool = True,
        only_steer: bool = False,
        key: str = "",
    ) -> None:
        """Start the run, steer it while it works, answer its question, or continue it after it has ended.

        `plan` starts or ends planning, unless the run is at work. A message that is to `only_steer` waits while a
        question does, and starts no new allowance. Of the messages with one `key`, only the first is taken.
        """
        (text, attached), found = read_content(self.journal, message), self.journal.summary(self.id)
        if found and found.model.startswith("workflow:") and (only_steer or found.status != "waiting"):
            raise Conflict("A workflow takes a message only as the answer to a question.")
        agent, key = self._agent(), key and short_hash(key)
        order = Order.new(Secrets(agent.setup.model.keys).scrub(text), attached, key)

        def resumed(run: Run) -> RunResumed:
            if only_steer:
                return order.as_event()
            return resumption(run, text, attached).model_copy(update={"plan": plan, "key": key})

        if self._has_taken(key):
            return
        async with self._claimed_or_ordered(order if may_steer else None) as run:
            if run and not self._has_taken(key):
                if not (only_steer and run.summary.status == "waiting"):
                    await self._work(run, agent, resumed)
                else:
                    await self._post(order)

    def _has_taken(self, key: str) -> bool:
        if not key:
            return False
        left = [order.key for order in self.journal.orders(self.id)]
        return key in left or any(event.key == key for event in self.journal.read(self.id, only=[RunResumed]))

    def steer(self, message: Content) -> None:
        """Leave a message for a run that is at work in any process. It arrives before the next step."""
        text, attached = read_content(self.journal, message)
        if self.summary.parent or self.summary.model.startswith("workflow:"):
            raise Conflict(f"{self.id} is a subagent's run or a workflow, and can't be steered.")
        self.journal.post(self.id, order := Order.new(Secrets().scrub(text), attached))
        if (status := self.summary.status) not in _AT_WORK and order in self.journal.orders(self.id):
            self.journal.drop(self.id, order)
            raise Conflict(f"The run {self.id} is not at work ({status}). Continue it with `sprag resume`.")

    async def close(self) -> None:
        """End the jobs that outlasted the last message."""
        with self._keeper:
            if self._workspace:
                await stop_jobs(self._workspace.shell.jobs.values())
                async with self.claimed(self.summary) as run:
                    with self._agent().attached(run, self.context):
                        await judge_jobs(run)
        self._workspace = None

    async def answer(self, approve: bool, text: str = "", question: int | None = None, scope: Scope = "run") -> None:
        """Allow or refuse the waiting call, or accept a plan. With `question`, only if that event is the latest."""
        words = checked_message(text) if text.strip() else None
        await self._continue(lambda run: resumption(run, words, approve=approve, question=question, scope=scope))

    async def resume(self, limits: LimitsRaised | None = None) -> None:
        """Go on with no new message, and perhaps with higher limits."""
        self._refuse_if_completed(self.summary)

        def resumed(run: Run) -> RunResumed:
            self._refuse_if_completed(run.summary)  # It may have, while this waited for it.
            if limits:
                run.record(limits)
            return RunResumed()

        await self._continue(resumed)

    async def cancel(self) -> None:
        if self._working:
            self._working.cancel()
            await asyncio.wait([self._working])
        elif self._can_be_cancelled(self.summary):
            async with self._claimed_or_ordered(Order.new(None)) as run:
                if run and self._can_be_cancelled(run.summary):
                    deliver(self.journal, run, at_once=True)
                    run.record(CANCELLED, durable=True)

    def _refuse_if_completed(self, found: Summary) -> None:
        if found.status == "completed":
            raise Conflict(f"The run {self.id} has completed. Send a message to continue it.")

    def _can_be_cancelled(self, found: Summary) -> bool:
        if found.status in ("completed", "stopped", "failed"):
            raise Conflict(f"The run {self.id} has ended already.")
        return found.status != "cancelled"

    async def events(self, after: int = 0) -> AsyncGenerator[list[Row], None]:
        """The run's events after a number, in batches as they come, until it ends."""
        with self._feed() as feed:
            async with aclosing(feed.follow(self.id, after)) as batches:
                async for batch in batches:
                    yield batch

    async def diff(self, *, since: int = 0, event: int | None = None, shown: range | None = None) -> Iterator[FileDiff]:
        """What the run has changed after a step and not undone, or else what one `files_changed` event did.

        With `shown`, only the files at those positions come with their diffs.
        """
        found = self.summary
        if found.status == "interrupted" and not found.queue and os.path.isdir(found.workspace or ""):
            async with entered_in_a_thread(undo.open_run(self.journal, found)) as run:
                await close_checkpoint(run)
                await record_jobs(run)
        if event is None:
            changes = merged((await asyncio.to_thread(undo.RunChanges.read, self.journal, self.id)).since(since))
        else:
            recorded = next(self.journal.read(self.id, after=event - 1), None)
            changes = merged(recorded.changes) if isinstance(recorded, FilesChanged) else []
        return diffs(blobs_of(self.journal, found), changes, shown)

    async def undo(self, *, to_step: int = 0, keep: Sequence[str] = (), review: Review | None = None) -> Outcome:
        """Take back the run's changes after a step, except to the paths in `keep`. ".git" keeps its commits."""
        if to_step > self.summary.steps:
            raise UsageError(f"The run has only {self.summary.steps} steps.")
        with undo.open_run(self.journal, self.summary, self._workspace) as run:
            kept = [os.path.relpath(run.files.root / path, run.files.root) for path in keep]
            return await undo.undo(run, to_step=to_step, keep=kept, review=review)

    async def redo(self) -> Outcome:
        with undo.open_run(self.journal, self.summary, self._workspace) as run:
            return await undo.redo(run)

    def last_changing_turn(self) -> int:
        """The step at which the user last sent a message that led to changes."""
        starts, steps = [0], 0
        for event in self.journal.read(self.id, only=[RunResumed, ModelCalled]):
            if isinstance(event, ModelCalled):
                steps += 1
            elif isinstance(event, RunResumed) and event.message:
                starts.append(steps)
        made = undo.RunChanges.read(self.journal, self.id)
        return max((start for start in starts if any(it.reversible for it in merged(made.since(start)))), default=0)

    async def compact(self) -> bool:
        """Replace the earlier steps with a summary now. Return whether the conversation got shorter."""
        agent = self._agent()
        layers = agent.setup.layers
        index = next((index for index, layer in enumerate(layers) if isinstance(layer, Compaction)), None)
        if index is None:
            raise UsageError("This conversation runs without the compaction layer.")
        ask = stack([layer.wrap_model for layer in layers[index + 1 :]], call_model)
        async with self.claimed(self.summary) as run:
            with agent.attached(run, self.context):
                return bool(await layers[index].compact(run, ask, await run.setup.model.window()))

    @asynccontextmanager
    async def claimed(self, found: Summary | None) -> AsyncIterator[Run]:
        """Be the run's one writer. A run that has just ended is held a moment longer, so that is waited for."""
        deadline = time.monotonic() + _PATIENCE
        async with AsyncExitStack() as held:
            while True:
                try:
                    owner = await held.enter_async_context(self._claim())
                    break
                except RunBusy:
                    if found is None or found.status in _AT_WORK or time.monotonic() >= deadline:
                        raise
                await asyncio.sleep(0.02)
                found = self.journal.summary(self.id)
            run = Run(self.id, self.journal, owner, self.journal.announcing(self._listener))
            run.workspace = self._workspace
            yield run

    def _agent(self) -> Agent:
        if self._make_agent is None:
            raise UsageError("This session has no agent, so it can't continue its run.")
        return self._make_agent()

    async def _continue(self, resumed: Callable[[Run], RunResumed]) -> None:
        agent = self._agent()
        async with self._claimed_or_ordered(None) as run:
            assert run
            await self._work(run, agent, resumed)

    @asynccontextmanager
    async def _claimed_or_ordered(self, order: Order | None) -> AsyncIterator[Run | None]:
        """The run, if nobody holds it. Otherwise None, once the order has been left for whoever does."""
        found = self.journal.summary(self.id)
        if found and found.parent:
            raise Conflict(f"{self.id} is part of the run {found.parent}. Address that one.")
        async with AsyncExitStack() as held:
            try:
                run = await held.enter_async_context(self.claimed(found))
            except RunBusy:
                if not (order and (self.summary.status == "running" or self._takes_orders())):
                    raise Conflict(f"The run {self.id} is at work.") from None
                await self._post(order)
                run = None
            yield run

    # A `QueuedSession` overrides the rest.

    async def _work(self, run: Run, agent: Agent, resumed: Callable[[Run], RunResumed]) -> None:
        """Go on with a claimed run. `resumed` records any answer, and gives the event to go on with."""

        async def work(event: RunResumed) -> None:
            deliver(self.journal, run)
            opening: RunStarted | RunResumed = event
            if not run.seq:
                opening = agent.opening(
                    event.message or "", event.attached, plan=bool(event.plan), context=self.context
                )
            result = await agent.work_on(run, opening)
            while deliver(self.journal, run):
                result = await agent.work_on(run, RunResumed())
            self.result = result

        try:
            with agent.attached(run, self.context, self._keeper):
                self.result, run.attended = None, True
                run.secrets.add(agent.setup.model.keys)
                # The work has a task of its own, so that `cancel` doesn't cancel whoever waits for it.
                self._working = asyncio.create_task(work(resumed(run).model_copy(update={"settings": agent.settings})))
                await self._working
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            cancelled = RunCancelled(CANCELLED.reason)
            cancelled.run_id = self.id
            raise cancelled from None
        finally:
            self._working, self._workspace = None, run.workspace if running_jobs(run) else None
            if self._workspace is None:
                self._keeper.close()

    @asynccontextmanager
    async def _claim(self) -> AsyncIterator[int]:
        with self.journal.claim(self.id) as owner:
            yield owner

    def _takes_orders(self) -> bool:
        return self._working is not None

    async def _post(self, order: Order) -> None:
        self.journal.post(self.id, order)

    def _feed(self) -> AbstractContextManager[Feed]:
        feed = Feed(self.journal)
        feed.open()
        return closing(feed)
