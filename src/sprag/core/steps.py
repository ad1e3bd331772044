"""A step: one model call, under a prefix that only grows."""

import re
import secrets
import time
from dataclasses import replace

from sprag.core.errors import ModelError
from sprag.core.events import ModelCalled, PrefixStarted, TextDelta
from sprag.core.history import History
from sprag.core.layer import Setup
from sprag.core.messages import Call, Reply, Request, without_reasoning
from sprag.core.run import Run

CUT_OFF = (
    "Your reply was cut off at the output limit, so none of its calls ran. "
    "Write less at once: make one call at a time, and build a large file in several parts."
)


def fix_prefix(run: Run, setup: Setup) -> None:
    """Fix the system prompt and the tool list, once. Only a change of model starts them afresh."""
    run.setup = setup
    history = run.history
    if history.model == setup.model.name:
        return
    event = PrefixStarted(
        cause="model" if history.model else "start",
        model=setup.model.name,
        system="\n\n".join(part.strip() for part in setup.instructions if part.strip()),
        tools=tuple(tool.spec for tool in setup.tools.values()),
        messages=without_reasoning(history.messages) if history.model else None,
    )
    run.record(event)


async def call_model(run: Run, request: Request) -> Reply:
    """The innermost model call. It records what was spent, whether or not a reply came."""
    began = time.monotonic()

    def show(text: str) -> None:
        if run.listener and text and request.purpose == "step":
            run.listener(TextDelta(run=run.id, text=text))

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
        calls[call.id] = replace(call, name=re.sub(r"[^\w-]", "_", call.name, flags=re.ASCII)[:64] or "unnamed")
    return replace(reply, calls=tuple(calls.values()))
