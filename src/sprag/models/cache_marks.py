"""Claude caches a prompt only up to the places that a request marks, whichever protocol carries it."""

import json
from collections.abc import Sequence

from sprag.core.messages import Message, Reply
from sprag.models.adapter import Json, dump

_LOOKBACK = 20


def marked(content: str | list[Json]) -> list[Json]:
    """A message's content, with a mark at its end."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*parts[:-1], parts[-1] | {"cache_control": {"type": "ephemeral"}}]


def with_marks(items: Sequence[bytes], messages: Sequence[Message]) -> list[bytes]:
    """Encoded messages, with a mark at the end. Bedrock refuses the one that can stand at the top of a request."""
    changed = list(items)
    end = next(index for index in reversed(range(len(messages))) if not isinstance(messages[index], Reply))
    earlier = _beyond_lookback(messages)
    for index in {end} if earlier is None else {end, earlier}:
        *others, last = json.loads(b"[%b]" % items[index])
        changed[index] = dump([*others, last | {"content": marked(last["content"])}])[1:-1]
    return changed


def _beyond_lookback(messages: Sequence[Message]) -> int | None:
    """Where the last request ended, if so many blocks have come since that the cache wouldn't find it."""
    for index in range(len(messages) - 1, 0, -1):
        if isinstance(reply := messages[index], Reply):
            added = len(reply.native.get("anthropic", reply.calls)) + len(reply.calls) + len(messages) - index
            return index - 1 if added >= _LOOKBACK and not isinstance(messages[index - 1], Reply) else None
    return None
