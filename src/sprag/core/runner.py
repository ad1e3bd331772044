"""Around the loop: beginning a run, wrapping it in its layers, and recording how it ended."""

import asyncio
import re
import secrets
from dataclasses import dataclass
from typing import Any

from sprag.core.errors import RunError, RunFailed, RunPaused
from sprag.core.events import RunEnded, RunQueued, RunResumed, RunStarted
from sprag.core.layer import stack
from sprag.core.loop import loop
from sprag.core.messages import Usage
from sprag.core.run import Run, Setup
from sprag.util.errors import UsageError
from sprag.util.text import clean

MAX_MESSAGE = 4_000_000


@dataclass(frozen=True)
class Result:
    """A completed run. `cost` is in dollars, or None if a price is unknown."""

    id: str
    output: Any
    steps: int
    usage: Usage
    cost: float | None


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
        output = _stored_output(run, setup)
    else:
        run.record(opening)
        output = await _recording_the_end(run, setup)
    return Result(run.id, output, run.summary.steps, run.summary.usage, run.summary.cost)


async def drive(run: Run, setup: Setup) -> Any:
    """The loop inside its layers."""
    run.setup = setup
    return await stack([layer.wrap_run for layer in setup.layers], loop)(run, setup)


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
    run.record(RunEnded(status="completed", output=stored), durable=True)
    return output


def _ended(run: Run, error: RunError) -> RunError:
    error.run_id, error.args = run.id, (run.mask(str(error)),)
    paused = RunQueued(queue=run.summary.queue) if isinstance(error, RunPaused) else None
    run.record(paused or RunEnded(status=error.status, reason=str(error)))
    return error


def _stored_output(run: Run, setup: Setup) -> Any:
    *_, end = run.journal.read(run.id, only=[RunEnded])
    return setup.output.validate_python(end.output, strict=False) if setup.output else end.output
