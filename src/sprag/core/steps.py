"""A step: one model call, under a prefix that only grows."""

import re
import secrets
import time
from dataclasses import replace
from typing import Any

from sprag.core.errors import ModelError
from sprag.core.events import ModelCalled, PrefixStarted, TextDelta
from sprag.core.history import History
from sprag.core.layer import Setup
from sprag.core.messages import Call, Reply, Request
from sprag.core.run import Run

CUT_OFF = (
    "Your reply was cut off at the output limit, so none of its calls ran. "
    "Write less at once: make one call at a time, and build a large file in several parts."
)


def fix_prefix(run: Run, setup: Setup) -> None:
    """Fix the system prompt and the tool list, once. Only a change of model or of agent starts them afresh."""
    tools = {name: tool for name, tool in setup.tools.items() if not run.read_only or tool.suits_a_reader}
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
    began = time.monotonic()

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
        reply = await request.model.reply(request, show)
    except ModelError as error:
        error.args = (run.mask(str(error)),)
        account(error)
        raise
    account(reply)
    return reply


def tidy(reply: Reply, history: History) -> Reply:
    """Give each call an id of its own and a name that providers take back, and disarm those of a cut-off reply."""
    calls: dict[str, Call] = {}
    for call in reply.calls:
        if not call.id or call.id in calls or call.id in history.call_ids:
            call = replace(call, id=f"call_{secrets.token_hex(8)}")
        if reply.stop == "cut_off":
            call = replace(call, input={}, problem=CUT_OFF)
        calls[call.id] = replace(
            call, approved=False, name=re.sub(r"[^\w-]", "_", call.name, flags=re.ASCII)[:64] or "unnamed"
        )
    return replace(reply, calls=tuple(calls.values()))
