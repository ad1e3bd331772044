"""A run started by a call of another run. It has a fresh context, and its parent's workspace, limits and checks."""

from typing import Any

from pydantic_core import to_json

from sprag.core.errors import BudgetSpent, ModelError, RunBusy, RunError, RunPaused, RunWaiting
from sprag.core.events import ChildEnded, ChildStarted, Event, RunStarted
from sprag.core.messages import Call
from sprag.core.run import Run, Setup, View
from sprag.core.runner import checked_message, execute
from sprag.util.errors import ToolError

MAX_DEPTH = 2


async def start_child(
    parent: Run, name: str, setup: Setup, task: str, *, read_only: bool, call: Call | None = None
) -> Any:
    """Run a child and return its output. Its id comes from its name, so a second start resumes it."""
    id = f"{parent.id}~{name}"
    # Whoever holds the parent holds its children, even those that a frozen worker has not let go of.
    with parent.journal.claim(id, force=True) as owner:
        child = Run(id, parent.journal, owner, parent.listener, parent)
        child.read_only = read_only or parent.read_only
        ended = parent.view(_Children).status
        if ended.get(id) != "completed":
            parent.record(
                ChildStarted(
                    child=id, name=call.name if call else name, task=task[:300], call_id=call.id if call else None
                )
            )
        where = parent.summary
        opening = RunStarted(
            task=checked_message(task), project=where.project, workspace=where.workspace, parent=parent.id
        )
        try:
            return (await execute(child, setup, opening)).output
        finally:
            if ended.get(id) != child.summary.status:
                parent.record(ChildEnded(child=id, status=child.summary.status))


class _Children(View):
    sees = (ChildStarted, ChildEnded)

    def __init__(self) -> None:
        self.status: dict[str, str] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, ChildStarted | ChildEnded):
            self.status[event.child] = event.status if isinstance(event, ChildEnded) else "running"


async def run_child(parent: Run, call: Call, setup: Setup, task: str, *, read_only: bool) -> str:
    """Run a child for a call. Its failure is an error result, unless it is one that halts the parent too."""
    if len(parent.lineage) > MAX_DEPTH:
        raise ToolError("Subagents can't be nested any deeper. Do this yourself.")
    key = parent.call_key(call)
    try:
        output = await start_child(parent, key.rpartition("~")[2], setup, task, read_only=read_only, call=call)
    except RunError as error:
        if not _halts_the_parent(error, key):
            raise ToolError(f"The subagent did not finish, and its work may be partial. {error}") from None
        error.run_id = parent.id
        raise
    return output if isinstance(output, str) else to_json(output).decode()


def _halts_the_parent(error: RunError, child: str) -> bool:
    """What only a person can resolve halts the whole tree, and resuming the parent resumes the child."""
    if isinstance(error, BudgetSpent):
        return error.owner != child
    if isinstance(error, ModelError):
        return error.kind in ("transient", "quota", "auth")
    return isinstance(error, RunWaiting | RunBusy | RunPaused)
