"""Carrying out one queued run: its agent, its workspace, its orders, and pausing it when the process must stop."""

import asyncio
import importlib
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sprag.agent import Agent
from sprag.core.events import RunEnded, RunResumed, RunStarted, TextDelta, WorkspaceShipped
from sprag.core.history import Summary
from sprag.core.run import Listener, Run
from sprag.errors import RunBusy, RunError, UsageError
from sprag.journal import SqlJournal
from sprag.layers.inbox import deliver
from sprag.project import Options, Project, RunSettings
from sprag.session import CANCELLED
from sprag.util.awaiting import entered_in_a_thread
from sprag.workers.working_copy import fetch_outputs, working_copy

GRACE = 10
_LOOK_EVERY = 5


def import_agent(name: str) -> Agent:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise UsageError(f"--agent takes MODULE:NAME, as in app:agent, not {name!r}.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"Can't load {name}: {error}") from None
    if not isinstance(found, Agent):
        raise UsageError(f"{name} is a {type(found).__name__}, not an Agent or a workflow.")
    return found


@dataclass(frozen=True)
class AgentSource:
    """Gives the agent to serve. The project's is loaded afresh for each run, so that a new rule applies at once."""

    journal: SqlJournal
    given: Agent | None = None
    options: Options = field(default_factory=Options)

    def __call__(self) -> Agent:
        return self.given or RunSettings(Project.find(), self.options).agent(journal=self.journal)

    def for_run(self, run: Summary) -> Agent:
        return RunSettings.of(self.journal, run).agent(journal=self.journal) if self._from_the_terminal(run) else self()

    def _from_the_terminal(self, run: Summary) -> bool:
        return any(event.settings for event in self.journal.read(run.id, only=[RunStarted]))

    def obstacle(self, run: Summary) -> str | None:
        """Why a run that this server didn't start can't be continued by it."""
        if not self._from_the_terminal(run):
            return f"Another program started the run {run.id}. Continue it from there."
        options = RunSettings.of(self.journal, run).options
        if options.without or options.branch:
            return f"The run {run.id} works on a branch, or with some checks left out. Continue it from a terminal."
        return None


def default_concurrency(agent: Agent) -> int:
    """How many runs work at once. Those with a workspace start processes; others mostly wait for their model."""
    return 32 if agent.workspace else 1000


@dataclass
class Worker:
    """Carries out runs. `agent_for` gives the agent of a run, and `on_event` hears all that happens here."""

    journal: SqlJournal
    agent_for: Callable[[Summary], Agent]
    on_event: Listener | None = None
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
        if run_id in self._at_work and self.journal.cancellations(run_id):
            run, task = self._at_work[run_id]
            if not task.cancelling():
                run.pausing = False
                task.cancel()

    async def work(self, run_id: str, *, force: bool = False) -> None:
        """Take the run as far as it goes. `force` takes it from a worker that has stopped answering."""
        if force and run_id in self._at_work:
            await self._interrupt([run_id])
        while not self.stopping and self._has_work(run_id):
            async with self.journal.claim_to_serve(run_id, force=force) as owner:
                listener, force = self.journal.announcing(self.on_event), False
                run: Run = await asyncio.to_thread(Run, run_id, self.journal, owner, listener)
                if not self.stopping and self._has_work(run_id):
                    await self._supervise(run)

    def _has_work(self, run_id: str) -> bool:
        found = self.journal.summary(run_id)
        if found is None or found.status in ("queued", "running", "interrupted"):
            return found is not None
        # A run that waits for an answer reads its messages only after that.
        return any(found.status != "waiting" or order.message is None for order in self.journal.orders(run_id))

    async def _supervise(self, run: Run) -> None:
        if not self.journal.cancellations(run.id):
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
        if cancels := self.journal.cancellations(run.id):
            unfinished = run.summary.status in ("queued", "running", "waiting", "cancelled")
            if unfinished and (deliver(self.journal, run, at_once=True) or run.summary.status != "cancelled"):
                run.record(CANCELLED)
            for order in cancels:
                self.journal.drop(run.id, order)

    async def _execute(self, run: Run) -> None:
        try:
            deliver(self.journal, run)
            fetch_outputs(run)
            async with AsyncExitStack() as held:
                agent = await asyncio.to_thread(self.agent_for, run.summary)
                if agent.workspace and run.events(WorkspaceShipped):
                    agent = await held.enter_async_context(working_copy(run, agent))
                await held.enter_async_context(entered_in_a_thread(agent.attached(run)))
                await agent.work_on(run, RunResumed())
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
