"""A step: one model call under a prompt that only grows; then a result for each of its calls, or else the answer."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from sprag.core.events import CallFinished, CallStarted, ModelCalled, PrefixStarted, TextDelta
from sprag.core.history import History
from sprag.core.layer import Layer, NextTool
from sprag.core.messages import Call, ModelError, Reply, Request, ToolResult
from sprag.core.run import Run, Setup
from sprag.errors import NotAnAnswer, RunError, RunPaused, RunStopped, ToolError
from sprag.util.schemas import explain, json_in
from sprag.util.text import clip

In = TypeVar("In")
Out = TypeVar("Out")
MAX_RESULT = 50_000
MAX_BATCH = 32
OUTCOME_UNKNOWN = (
    "This call was interrupted, and its outcome is unknown: it may have done all, part or none of its work. "
    "Check before you repeat it."
)
AFTER_INTERRUPTION = "This call was not run, because an earlier call of the same reply was interrupted."
AFTER_MESSAGE = "This call was not run, because the user sent a message first."
ONLY_PLANNING = "This call was not run, because nothing can be changed until the user has accepted your plan."

_NO_WORDS = re.compile(r"(<think(ing)?>.*?(</think(ing)?>|\Z)|[\s\u200b-\u200f\u2060\ufeff\0])*+", re.DOTALL)
CUT_OFF = (
    "Your reply was cut off at the output limit, so none of its calls ran. "
    "Write less at once: make one call at a time, and build a large file in several parts."
)


def stack(
    wrappers: Sequence[Callable[[Run, In, Callable[[Run, In], Awaitable[Out]]], Awaitable[Out]]],
    innermost: Callable[[Run, In], Awaitable[Out]],
) -> Callable[[Run, In], Awaitable[Out]]:
    """Nest the wrappers around a function, the first one outermost."""
    if not wrappers:
        return innermost
    outermost, inner = wrappers[0], stack(wrappers[1:], innermost)
    if getattr(outermost, "__func__", None) in vars(Layer).values():
        return inner  # it would only pass the call on
    return lambda run, value: outermost(run, value, inner)


def freeze_prompt(run: Run, setup: Setup) -> None:
    """Record the system prompt and the tool list, once. Only a change of model or of agent starts them afresh."""
    # A run that plans is shown every tool, since it goes on to work under the same prompt.
    only_reads = run.read_only and run.parent is not None
    tools = {name: tool for name, tool in setup.tools.items() if not only_reads or tool.suits_a_reader}
    run.setup = replace(setup, tools=tools)
    history = run.history
    if (history.model, history.agent) == (setup.model.name, setup.name):
        return
    fields: dict[str, Any] = {
        "model": setup.model.name,
        "agent": setup.name,
        "system": "\n\n".join(part.strip() for part in (*setup.instructions, setup.form) if part.strip()),
        "tools": tuple(tool.spec for tool in tools.values() if tool.listed),
    }
    if history.model:
        run.record(history.restarted("model" if history.agent == setup.name else "handoff", **fields))
    else:
        run.record(PrefixStarted(cause="start", **fields))


async def call_model(run: Run, request: Request) -> Reply:
    """The innermost model call. It records what was spent, whether or not a reply came."""
    began, earlier_events = time.monotonic(), run.saving

    def show(text: str) -> None:
        if run.listener and text and request.purpose == "step":
            run.listener(TextDelta(run=run.id, seq=run.seq, text=text))

    def account(outcome: Reply | ModelError) -> None:
        event = ModelCalled(
            model=request.model.name,
            purpose=request.purpose,
            usage=outcome.usage,
            cost=outcome.cost,
            seconds=round(time.monotonic() - began, 3),
            error=str(outcome) if isinstance(outcome, ModelError) else None,
        )
        run.record(event)
        for above in run.lineage[1:]:
            above.record(event.model_copy(update={"child": run.id}))

    try:
        reply = await request.model.reply(replace(request, load=run.journal.load, run_id=run.id), show)
    except ModelError as error:
        error.args = (run.mask(str(error)),)
        account(error)
        raise
    account(reply)
    if earlier_events:  # The journal may be a step behind, and no more.
        await earlier_events
    return reply


def normalize_reply(reply: Reply, history: History) -> Reply:
    """Give each call an id of its own and a name that providers take back, and disarm those of a cut-off reply."""
    calls: dict[str, Call] = {}
    for call in reply.calls:
        if not call.id or call.id in calls or call.id in history.call_ids:
            call = replace(call, id=f"call_{secrets.token_hex(8)}")
        if reply.stop == "cut_off":
            call = replace(call, input={}, problem=CUT_OFF)
        calls[call.id] = replace(
            call, approved=False, permits=(), name=re.sub(r"[^\w-]", "_", call.name, flags=re.ASCII)[:64] or "unnamed"
        )
    return replace(reply, calls=tuple(calls.values()))


def next_batch(run: Run) -> list[Call]:
    """The leading read-only calls, to run side by side, or else the first call alone."""
    calls = run.history.unanswered
    return list(takewhile(lambda call: run.is_read_only(call), calls[:MAX_BATCH])) or calls[:1]


async def answer_call(run: Run, call: Call, act: NextTool) -> None:
    """Pass a call through the layers, unless it must not run, and record its result."""
    if run.top.pausing:
        raise RunPaused
    interrupted = call.id in run.history.round.started and not _can_repeat(run, call)
    if objection := OUTCOME_UNKNOWN if interrupted else _objection(run, call):
        result = ToolResult(objection, is_error=True)
    else:
        result = await act(run, call)
    result = masked(run, result)
    if len(result.text) > MAX_RESULT:
        result = replace(result, content=clip(result.text, MAX_RESULT))
    run.record(CallFinished(call_id=call.id, name=call.name, result=result, interrupted=interrupted))
    if result.halt:
        raise RunStopped(result.halt)


def masked(run: Run, result: ToolResult) -> ToolResult:
    if run.mask(result.text) == result.text:
        return result
    return replace(result, content=tuple(replace(part, text=run.mask(part.text)) for part in result.parts))


def _user_has_spoken(run: Run) -> bool:
    return any(note.source == "user" for note in run.history.round.notes)


def _can_repeat(run: Run, call: Call) -> bool:
    tool = run.setup.tools.get(call.name)
    return (
        run.is_read_only(call) or run.read_only or (tool is not None and tool.resumable and not _user_has_spoken(run))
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
    if run.read_only and not run.setup.tools[call.name].suits_a_reader:
        return ONLY_PLANNING
    return run.setup.tools[call.name].check(call.input)


async def call_tool(run: Run, call: Call) -> ToolResult:
    """The innermost tool call. The intent is on disk before the effect, and a failure becomes a result."""
    run.record(CallStarted(call=call), durable=(acts := not run.is_read_only(call)))
    if acts:
        await run.saved()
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


def read_answer(reply: Reply, setup: Setup) -> Any:
    """The run's output, or `NotAnAnswer`."""
    text = reply.text.strip()
    if reply.stop == "cut_off":
        raise NotAnAnswer(
            "The model's reply was cut off at the output limit.",
            "Your reply was cut off at the output limit. Write less at once: give it again, whole and shorter.",
        )
    offered = [name for name, tool in setup.tools.items() if tool.listed]
    if _NO_WORDS.fullmatch(text):
        # Some servers swallow a call to a tool that doesn't exist, and pass on nothing.
        advice = (
            f"Only these tools exist: {', '.join(offered)}. Call one, or answer." if offered else "Give your answer."
        )
        raise NotAnAnswer("The model's reply was empty.", f"Your reply was empty. {advice}")
    return _validated(text, setup.output, setup.form) if setup.output else text


def _validated(text: str, output: TypeAdapter[Any], form: str) -> Any:
    try:
        return output.validate_json(json_in(text))
    except ValidationError as error:
        problems = explain(error)
        raise NotAnAnswer(
            f"The model's answer doesn't fit the output type: {problems}",
            f"Your answer doesn't fit: {problems}\n{form}",
        ) from None
