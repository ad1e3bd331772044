"""Recording what changes in the workspace while the agent acts, and taking it back.

The events go to the top run, so that its diff and its undo cover its children.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from sprag.core.events import CheckpointTaken, Event, FilesChanged
from sprag.core.files import LARGEST_COPY, Change, merged
from sprag.core.history import View
from sprag.core.messages import Call
from sprag.core.run import Run
from sprag.core.text import some


class _Watches(View):
    sees = (CheckpointTaken, FilesChanged)

    def __init__(self) -> None:
        self.open: CheckpointTaken | None = None
        self.place: str | None = None
        self.changes: list[Change] = []

    def apply(self, event: Event) -> None:
        if isinstance(event, CheckpointTaken):
            self.open = event
            if event.place != self.place:
                self.place, self.changes = event.place, []
        elif isinstance(event, FilesChanged):
            self.open = None
            self.changes += event.changes


@asynccontextmanager
async def watching(run: Run, call: Call | None, cause: str) -> AsyncIterator[None]:
    """Take a checkpoint before and after the block, if the run has checkpoints. What changes inside is the agent's."""
    top = run.top
    if not run.checkpointing or run.read_only or top.view(_Watches).open:
        yield
        return
    store, place = run.files.checkpoints, run.place(call) if call else None
    token = f"{top.seq}"
    snapshot = await asyncio.to_thread(store.begin, token)
    event = CheckpointTaken(
        token=token, tree=snapshot.tree, commits=snapshot.commits, step=top.summary.steps, place=place, cause=cause
    )
    top.record(event)
    if snapshot.too_big:
        top.notify(f"Too big for checkpoints, so undo can't bring them back: {some(snapshot.too_big)}")
    beating = asyncio.create_task(_beat(run))
    try:
        yield
    finally:
        beating.cancel()
        await settle(run)


async def _beat(run: Run) -> None:
    while True:
        await asyncio.sleep(1)
        run.files.checkpoints.beat()


async def settle(run: Run) -> None:
    """Close the open checkpoint, if there is one. After a crash, this finds what the interrupted call changed."""
    top = run.top
    if (opened := top.view(_Watches).open) is None:
        return
    changes = await asyncio.to_thread(run.files.checkpoints.end, opened.token)
    top.record(FilesChanged(changes=tuple(changes), step=opened.step, place=opened.place, cause=opened.cause))
    if lost := [change.path for change in changes if change.before and change.before.skipped]:
        top.notify(
            f"Step {opened.step} changed or deleted {some(lost)}, and that can't be undone. Checkpoints leave out "
            f"repositories, dependency and build folders, and files over {LARGEST_COPY // 1_000_000} MB."
        )


def changes_by(run: Run, call: Call) -> list[Change]:
    """The net changes of the call that is being answered, with those of its hooks."""
    watches = run.top.view(_Watches)
    return merged(watches.changes) if watches.place == run.place(call) else []


async def take_back(run: Run, call: Call, changes: Sequence[Change], cause: str) -> list[str]:
    """Reverse changes of this call, and name the files. The checkpoints keep a copy of what is removed."""
    store = run.files.checkpoints
    async with watching(run, call, cause):
        wanted = [change.reversed() for change in changes if change.reversible]
        blocked = store.conflicts(wanted)
        possible = [change for change in wanted if change.path not in blocked]
        await asyncio.to_thread(store.apply, possible)
    return [change.path for change in possible if not change.of_a_folder]
