"""Warns a model that goes in circles, and then stops it."""

import json
import re
from collections import deque
from dataclasses import dataclass

from sprag.core.events import CallFinished, Event, NoteAdded, PrefixStarted, Replied, RunResumed
from sprag.core.layer import Layer, NextModel
from sprag.core.messages import Call, Reply, Request, ToolResult
from sprag.core.run import Run, View
from sprag.errors import Stuck
from sprag.util.text import clip

WARNING = (
    "You are going in circles: your last calls gave the same results as before, and repeating them won't change that. "
    "Try something different, or give your answer and say what is in the way."
)
_DURATION = re.compile(r"\b\d{1,6}\.\d{1,6} ?(s|ms|sec|seconds)\b")


def _gist(call: Call, result: ToolResult) -> int:
    """A hash that is equal for a repeated call, however its command is spaced, and for a failure that recurs."""
    text = _DURATION.sub("", result.text) if result.is_error else result.text
    # A search that finds nothing fails in silence, and the next search is a new one.
    if result.is_error and result.output:
        return hash((call.name, text))
    input = call.input | {"command": str(call.input.get("command", "")).split()}
    return hash((call.name, json.dumps(input, sort_keys=True), text))


class _Progress(View):
    """Counts the steps in a row that showed nothing new: no new result of a call, and no new failure."""

    sees = (Replied, CallFinished, NoteAdded, RunResumed, PrefixStarted)

    def __init__(self) -> None:
        self.recent: deque[int] = deque(maxlen=64)
        self.calls: dict[str, Call] = {}
        self.stale = 0
        self.warned = False

    def apply(self, event: Event) -> None:
        match event:
            case Replied(reply=reply) if reply.calls or reply.stop == "paused":
                self.calls = {call.id: call for call in reply.calls}
                self.stale += 1
            case CallFinished(result=result):
                if (seen := _gist(self.calls[event.call_id], result)) not in self.recent:
                    self.recent.append(seen)
                    self.stale, self.warned = 0, False
            case NoteAdded(note=note) if note.source == "circles":
                self.warned = True
            case RunResumed() | PrefixStarted(cause="attempt"):
                self.recent.clear()
                self.stale, self.warned = 0, False


@dataclass(frozen=True)
class Circles(Layer):
    warn_after: int = 2
    stop_after: int = 6

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        progress = run.view(_Progress)
        if progress.stale >= self.stop_after:
            calls = list(progress.calls.values())
            repeated = f" Its last call: {clip(calls[-1].describe(), 200)}" if calls else ""
            raise Stuck(f"The model is going in circles: {progress.stale} steps in a row showed nothing new.{repeated}")
        if progress.stale >= self.warn_after and progress.calls and not progress.warned:
            run.tell(WARNING, source=self.name)
        return await next(run, request)
