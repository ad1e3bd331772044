"""A run started by a call of another run. It has a fresh context, and its parent's workspace, limits and checks."""

from collections.abc import Sequence

from pydantic_core import to_json

from sprag.core.errors import BudgetSpent, ModelError, RunBusy, RunError, RunWaiting, ToolError
from sprag.core.events import RunStarted
from sprag.core.layer import Layer, Setup
from sprag.core.messages import Call
from sprag.core.run import Run
from sprag.core.runner import carry_out
from sprag.core.text import clean

MAX_DEPTH = 2


def inheriting(own: Sequence[Layer], parents: Sequence[Layer]) -> tuple[Layer, ...]:
    """The parent's checks go innermost, where they see what really runs."""
    passed_on = [layer for layer in parents if layer.inherited]
    return (*(layer for layer in own if layer not in passed_on), *passed_on)


async def run_child(parent: Run, call: Call, setup: Setup, task: str, *, read_only: bool) -> str:
    """The child's id comes from the call, so making the call again after a crash resumes the child."""
    if len(parent.lineage) > MAX_DEPTH:
        raise ToolError("Subagents can't be nested any deeper. Do this yourself.")
    if not task.strip():
        raise ToolError("The task is empty.")
    id = parent.place(call)
    with parent.journal.claim(id) as owner:
        child = Run(id, parent.journal, owner, parent.listener, parent)
        child.read_only = read_only or parent.read_only
        opening = RunStarted(
            task=clean(task), project=parent.summary.project, workspace=parent.summary.workspace, parent=parent.id
        )
        try:
            output = (await carry_out(child, setup, opening)).output
        except RunError as error:
            if not _halts_the_parent(error, child):
                raise ToolError(f"The subagent did not finish, and its work may be partial. {error}") from None
            error.run_id = parent.id
            raise
    return output if isinstance(output, str) else to_json(output).decode()


def _halts_the_parent(error: RunError, child: Run) -> bool:
    """What only a person can resolve halts the whole tree, and resuming the parent resumes the child."""
    if isinstance(error, BudgetSpent):
        return error.owner != child.id
    if isinstance(error, ModelError):
        return error.kind in ("transient", "quota", "auth")
    return isinstance(error, RunWaiting | RunBusy)
