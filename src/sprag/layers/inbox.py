"""Between steps, gives the model the messages that have come, and pauses the run if its process is stopping."""

import asyncio
from dataclasses import dataclass
from typing import Any

from sprag.core.events import Asked, RunResumed
from sprag.core.layer import Layer, NextModel, NextRun
from sprag.core.messages import Reply, Request
from sprag.core.run import Run, Setup
from sprag.errors import RunCancelled, RunPaused
from sprag.journal import SqlJournal

_LOOK_EVERY = 0.5


def deliver(journal: SqlJournal, run: Run, *, at_once: bool = False) -> bool:
    """Move the messages that were left for a run into its conversation, each once.

    A message keeps the calls before it from running. So while a person decides on one, it waits, unless `at_once`.
    """
    messages = [] if run.parent else [order for order in journal.orders(run.id) if order.message]
    if not messages or (_is_being_decided(run) and not at_once):
        return False
    seq = run.seq
    for order in messages:
        if not any(order.id == it.order or order.key == it.key for it in run.events(RunResumed)):
            run.record(order.as_event())
        journal.drop(run.id, order)
    return run.seq > seq


def _is_being_decided(run: Run) -> bool:
    was_asked = any(asked.seq > run.history.round.seq for asked in run.events(Asked))
    return was_asked and bool(run.history.unanswered) and run.summary.status in ("waiting", "queued")


@dataclass(frozen=True, eq=False)
class Inbox(Layer):
    """It goes around the agent's own layers, so that any run can be steered."""

    inherited = True
    journal: SqlJournal

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        while True:
            # A queued run's worker sees to cancelling.
            is_unwatched = not (run.parent or run.summary.queue)
            output = await (self._unless_cancelled(run, setup, next) if is_unwatched else next(run, setup))
            if not deliver(self.journal, run):
                return output

    async def _unless_cancelled(self, run: Run, setup: Setup, next: NextRun) -> Any:
        """Work until someone else, in this process or another, cancels the run."""
        self.journal.drop_cancellations(run.id)  # They were meant for work that has ended.
        working = asyncio.ensure_future(next(run, setup))
        try:
            while not (await asyncio.wait([working], timeout=_LOOK_EVERY))[0]:
                if self.journal.drop_cancellations(run.id):
                    raise RunCancelled("The run was cancelled.")
            return working.result()
        finally:
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if run.top.pausing:
            raise RunPaused
        deliver(self.journal, run)
        return await next(run, request)
