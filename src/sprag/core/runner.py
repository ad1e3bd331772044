"""Around the loop: beginning a run or a child of one, wrapping it in its layers, and recording how it ended."""

import asyncio
import re
import secrets
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Generic

from pydantic_core import to_json
from typing_extensions import TypeVar

from sprag.core.events import ChildEnded, ChildStarted, RunEnded, RunQueued, RunResumed, RunStarted
from sprag.core.loop import loop
from sprag.core.messages import Call, Message, ModelError, Usage
from sprag.core.run import Run, Setup
from sprag.core.steps import read_answer, stack
from sprag.errors import BudgetSpent, RunBusy, RunError, RunFailed, RunPaused, RunWaiting, ToolError, UsageError
from sprag.util.awaiting import entered_in_a_thread
from sprag.util.text import clean

MAX_MESSAGE = 4_000_000
MAX_DEPTH = 2
Output = TypeVar("Output", default=Any, covariant=True)


@dataclass(frozen=True)
class Result(Generic[Output]):
    """A completed run. `cost` is in dollars, or None if a price is unknown. `messages` are those the model now has."""

    id: str
    output: Output
    steps: int
    usage: Usage
    cost: float | None
    messages: tuple[Message, ...] = field(default=(), repr=False)


def checked_id(id: str | None) -> str:
    if id is None:
        return secrets.token_hex(6)
    if not re.fullmatch(r"[A-Za-z0-9][\w.:@-]{0,127}", id, re.ASCII) or id == "last":
        raise UsageError(f"{id!r} can't be a run id. Use up to 128 letters, digits and _.:@- (but not `last`).")
    return id


def checked_message(text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError("The message is empty. Say in words what the agent should do.")
    if len(text) > MAX_MESSAGE:
        raise UsageError(f"The message is over {MAX_MESSAGE:,} characters. Put the bulk of it in a file.")
    return clean(text)


async def execute(run: Run, setup: Setup, opening: RunStarted | RunResumed) -> Result:
    """Start or continue a run, and return only if it completes. Asking again for a completed run costs nothing."""
    run.secrets.add(setup.model.keys)
    # A completed run that has been told something since, such as an undo, has more to do when it is resumed.
    finished = run.summary.status == "completed" and (isinstance(opening, RunStarted) or run.history.final_reply)
    if isinstance(opening, RunStarted) and run.summary.started:
        if run.secrets.scrub(opening.task) != run.summary.task:
            raise UsageError(f"The run {run.id} exists with another task. Choose a new id, or resume it.")
        opening = RunResumed(settings=opening.settings)
    if finished and isinstance(opening, RunResumed) and opening.message is None:
        output = run.events(RunEnded)[-1].output
        if setup.output:  # From the model's own words, since a type's validators can't be applied twice.
            reply = run.history.final_reply
            output = read_answer(reply, setup) if reply else setup.output.validate_python(output, strict=False)
    else:
        run.record(opening)
        output = await _recording_the_end(run, setup)
    return Result(run.id, output, run.summary.steps, run.summary.usage, run.summary.cost, tuple(run.history.messages))


async def drive(run: Run, setup: Setup) -> Any:
    """Run the loop inside its layers."""
    run.setup = setup
    run.read_only |= run.summary.planning
    # In a task of its own, the loop doesn't wake every layer's `wrap_run` each time that it waits.
    layered = stack([layer.wrap_run for layer in setup.layers], lambda *both: asyncio.create_task(loop(*both)))
    return await layered(run, setup)


async def _recording_the_end(run: Run, setup: Setup) -> Any:
    try:
        output = await drive(run, setup)
        stored = run.setup.output.dump_python(output, mode="json", by_alias=True) if run.setup.output else output
    except (asyncio.CancelledError, KeyboardInterrupt):
        paused = RunQueued(queue=run.summary.queue) if run.top.pausing else None
        run.record(paused or RunEnded(status="cancelled", reason="The run was interrupted."))
        raise
    except RunError as error:
        raise _ended(run, error) from None
    except Exception as error:
        raise _ended(run, RunFailed(f"{type(error).__name__}: {error}")) from error
    run.record(RunEnded(status="completed", output=stored, unchecked=not run.checked), durable=True)
    return output


def _ended(run: Run, error: RunError) -> RunError:
    error.run_id, error.args = run.id, (run.mask(str(error)),)
    paused = RunQueued(queue=run.summary.queue) if isinstance(error, RunPaused) else None
    run.record(paused or RunEnded(status=error.status, reason=str(error)))
    return error


async def start_child(
    parent: Run, name: str, setup: Setup, task: str, *, read_only: bool, call: Call | None = None
) -> Any:
    """Run a child and return its output. Its id comes from its name, so a second start resumes it."""
    id = f"{parent.id}~{name}"
    async with AsyncExitStack() as held:
        async with parent.starting_a_child:
            # Whoever holds the parent holds its children, even those that a frozen worker has not let go of.
            owner = await held.enter_async_context(entered_in_a_thread(parent.journal.claim(id, force=True)))
        child = Run(id, parent.journal, owner, parent.listener, parent)
        child.read_only = read_only or parent.read_only
        is_news = not any((end.child, end.status) == (id, "completed") for end in parent.events(ChildEnded))
        if is_news:
            name, call_id = (call.name, call.id) if call else (name, None)
            parent.record(ChildStarted(child=id, name=name, task=task[:300], call_id=call_id))
        where = parent.summary
        opening = RunStarted(
            task=checked_message(task), project=where.project, workspace=where.workspace, parent=parent.id
        )
        try:
            return (await execute(child, setup, opening)).output
        finally:
            if is_news:
                parent.record(ChildEnded(child=id, status=child.summary.status))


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
    """Whether only a person can resolve the error. Then the whole tree halts, and resumes together."""
    if isinstance(error, BudgetSpent):
        return error.owner != child
    if isinstance(error, ModelError):
        return error.kind in ("transient", "quota", "auth")
    return isinstance(error, RunWaiting | RunBusy | RunPaused)
