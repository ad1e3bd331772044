"""The loop. It asks the run what is outstanding, so starting, resuming and streaming are the same code."""

import asyncio
from typing import Any

from sprag.core.events import Replied
from sprag.core.messages import Request
from sprag.core.run import Run, Setup
from sprag.core.steps import (
    answer_call,
    call_model,
    call_tool,
    freeze_prompt,
    next_batch,
    normalize_reply,
    read_answer,
    stack,
)


async def loop(run: Run, setup: Setup) -> Any:
    """Answer the unanswered calls, else ask the model, else finish."""
    freeze_prompt(run, setup)
    history = run.history
    ask = stack([layer.wrap_model for layer in setup.layers], call_model)
    act = stack([layer.wrap_tool for layer in setup.layers], call_tool)

    while True:
        if history.unanswered:
            # If one call of a batch halts the run, the others still finish and keep their results.
            batch = [answer_call(run, call, act) for call in next_batch(run)]
            for outcome in await asyncio.gather(*batch, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
        elif history.final_reply is None:
            request = Request(setup.model, history.system, history.tools, history.messages, answer_schema=setup.schema)
            reply = await ask(run, request)
            run.record(Replied(reply=normalize_reply(reply, history)))
        else:
            return read_answer(history.final_reply, setup)
