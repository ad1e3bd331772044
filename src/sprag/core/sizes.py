"""Rough sizes of what goes to a model."""

import json

from sprag.core.messages import Message, Note, Reply
from sprag.core.run import Run

SMALL_RESULT = 2_000
LARGE_RESULT = 20_000


async def room_for_a_result(run: Run) -> int:
    """How many characters one result may have: about a tenth of the window."""
    window = await run.setup.model.window()
    return min(LARGE_RESULT, max(SMALL_RESULT, window * 4 // 10)) if window else LARGE_RESULT


def characters(message: Message) -> int:
    """Each message and call is given some extra for its framing."""
    if isinstance(message, Note):
        return 30 + len(message.whole)
    if isinstance(message, Reply):
        return 30 + len(message.text) + sum(60 + len(json.dumps(call.input)) for call in message.calls)
    return sum(60 + len(result.text) for _, result in message.answers)
