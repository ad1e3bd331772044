"""Answering calls: each gets exactly one result, and none takes effect twice."""

import asyncio
from dataclasses import replace
from itertools import takewhile

from sprag.core.errors import RunError, ToolError
from sprag.core.events import CallFinished, CallStarted
from sprag.core.layer import NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run
from sprag.core.text import clip

MAX_RESULT = 50_000
MAX_BATCH = 32

OUTCOME_UNKNOWN = (
    "This call was interrupted, and its outcome is unknown: it may have done all, part or none of its work. "
    "Check before you repeat it."
)
AFTER_INTERRUPTION = "This call was not run, because an earlier call of the same reply was interrupted."
AFTER_MESSAGE = "This call was not run, because the user sent a message first."


def is_read_only(run: Run, call: Call) -> bool:
    tool = run.setup.tools.get(call.name)
    return tool is not None and (tool.read_only(call.input) if callable(tool.read_only) else tool.read_only)


def can_write(run: Run, call: Call) -> bool:
    """Whether this call itself may change the workspace. A subagent's calls are looked at one by one."""
    writes = not (run.read_only or is_read_only(run, call) or run.setup.tools[call.name].resumable)
    return writes and run.workspace is not None


def next_batch(run: Run) -> list[Call]:
    """The leading read-only calls, to run side by side, or else the first call alone."""
    calls = run.history.unanswered
    return list(takewhile(lambda call: is_read_only(run, call), calls[:MAX_BATCH])) or calls[:1]


async def answer_call(run: Run, call: Call, act: NextTool) -> None:
    """Pass a call through the layers, unless it must not run, and record its result."""
    interrupted = call.id in run.history.round.started and not _can_repeat(run, call)
    if objection := OUTCOME_UNKNOWN if interrupted else _objection(run, call):
        result = ToolResult(objection, is_error=True)
    else:
        result = await act(run, call)
    result = replace(result, text=clip(run.mask(result.text), MAX_RESULT))
    run.record(CallFinished(call_id=call.id, name=call.name, result=result, interrupted=interrupted))


def _user_has_spoken(run: Run) -> bool:
    return any(note.source == "user" for note in run.history.round.notes)


def _can_repeat(run: Run, call: Call) -> bool:
    tool = run.setup.tools.get(call.name)
    return (
        is_read_only(run, call) or run.read_only or (tool is not None and tool.resumable and not _user_has_spoken(run))
    )


def _objection(run: Run, call: Call) -> str | None:
    if run.history.round.interrupted:
        return AFTER_INTERRUPTION
    if _user_has_spoken(run):
        return AFTER_MESSAGE
    if call.problem:
        return call.problem
    if call.name not in run.setup.tools:
        names = [tool.name for tool in run.history.tools if tool.name in run.setup.tools]
        return f"There is no tool named {call.name}. The tools are: {', '.join(names) or 'none'}."
    return run.setup.tools[call.name].check(call.input)


async def call_tool(run: Run, call: Call) -> ToolResult:
    """The innermost tool call. The intent is on disk before the effect, and a failure becomes a result."""
    run.record(CallStarted(call=call), durable=not is_read_only(run, call))
    try:
        return await run.setup.tools[call.name].invoke(run, call)
    except ToolError as error:
        return ToolResult(str(error), is_error=True)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # A tool can meet a cancellation of its own making, which is no reason to cancel the run.
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
            raise
        if isinstance(error, RunError) and error.run_id in ("", run.id):
            raise
        return ToolResult(f"{call.name} failed with {type(error).__name__}: {error}", is_error=True)
