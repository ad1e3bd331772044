"""Showing a run's events to a person, live or from the journal."""

import textwrap
from typing import Any

from sprag.cli.terminal import one_line, say
from sprag.core import events
from sprag.core.history import Summary
from sprag.core.messages import Call, Text
from sprag.util.text import counted, some, without_colours

_LIVE_LINES = 10
_ONLY_FOR_THE_MODEL = ("hooks", "guards", "orientation", "planning")
_PREFIX_NEWS = {
    "compaction": "» The earlier steps were compacted into a summary.",
    "model": "» The model is now {model}.",
    "handoff": "» The conversation is now with {agent}.",
}


def dollars(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:.2f}" if cost >= 0.1 else f"${cost:.4f}"


def closing_line(run: Summary) -> str:
    cached = f", {run.usage.cache_read_tokens:,} cached" if run.usage.cache_read_tokens else ""
    tokens = f"{run.usage.total_tokens:,} tokens ({run.usage.output_tokens:,} out{cached})"
    facts = f"{counted(run.steps, 'step')} · {tokens} · {dollars(run.cost)} · run {run.id}"
    return f"{run.status} · {'unchecked · ' if run.unchecked else ''}{facts}"


class Progress:
    """Prints events: live, to stderr with results shortened; or with `whole`, in full to stdout."""

    def __init__(self, *, whole: bool = False) -> None:
        self.whole = whole
        self.streamed = ""
        self.last_text = ""
        # Whether the reply under way has been shown as it came, even if a notice has come after it.
        self.has_streamed = False
        self.calls: dict[str, Call] = {}
        self.announced: set[str] = set()
        self.steps = 0
        self.depth = 0

    def __call__(self, event: events.Event) -> None:
        self.depth = event.run.count("~")
        match event:
            case events.TextDelta() if not self.depth:
                self.has_streamed = True
                self.stream(event.text)
            case events.PrefixStarted(cause=cause) if cause in _PREFIX_NEWS:
                self.line(_PREFIX_NEWS[cause].format(model=event.model, agent=event.agent), fg="yellow")
            case events.FilesChanged() if self.whole and event.changes:
                self.line(f"  {event.cause} changed {some([change.path for change in event.changes])}", dim=True)
            case events.Asked() if self.whole:
                self.line(event.describe(), fg="yellow")
            case events.Answered() if self.whole:
                self.line(f"> Approved. {event.text}" if event.approved else f"> {event.text or 'Denied.'}", bold=True)
            case events.ModelCalled():
                self.steps += 1
            case events.CallHeld() if not self.whole:
                self.block(event.result.text, dim=True)
                self.announced.discard(event.call_id)
            case events.Replied():
                self.replied(event)
            case events.CallStarted():
                self.calls[event.call.id] = event.call
                self.announce(event.call.id)
            case events.CallFinished():
                self.finished(event)
            case events.HookRan():
                self.hook_ran(event)
            case events.GuardFired():
                self.announce(event.call_id or "")
                self.line(f"  ✗ guard {event.rule}: {event.action}", fg="red")
            case events.Retrying():
                self.has_streamed = False
                self.line(f"! {event.reason} {event.next_move}", fg="yellow")
            case events.Notice():
                self.line(f"! {event.text}", fg="yellow")
            case events.NoteAdded(note=note) if note.source == "todo":
                self.line(textwrap.indent(note.text.partition("\n")[2], "    "), fg="cyan")
            case events.NoteAdded(note=note) if self.whole or note.source not in _ONLY_FOR_THE_MODEL:
                self.line(f"» {note.source}: {note.text if self.whole else one_line(note.text, 160)}", fg="yellow")
            case events.RunStarted(task=text) | events.RunResumed(message=str(text)) if self.whole:
                self.line(f"> {text}{''.join(part.text for part in event.attached)}", bold=True)
            case events.RunResumed(message=str(text), order=str()):
                self.line(f"» read your message: {one_line(text, 160)}", dim=True)
            case events.TaskPrefaced() if self.whole:
                self.line(f"» ahead of the task: {' '.join(event.text.split())}", dim=True)
            case events.RunEnded() if self.whole and event.reason:
                self.line(f"{event.status}: {event.reason}", fg="red")

    def stream(self, text: str) -> None:
        say(text, err=True, nl=False)
        self.streamed += text

    def end_stream(self) -> None:
        if self.streamed and not self.streamed.endswith("\n"):
            say(err=True)
        self.streamed = ""

    def line(self, text: str, **style: Any) -> None:
        self.end_stream()
        say(textwrap.indent(text, "  │ " * self.depth, bool), err=not self.whole, **style)

    def block(self, text: str, **style: Any) -> None:
        lines = without_colours(text).rstrip().splitlines()
        if not self.whole:
            if len(lines) > _LIVE_LINES:
                lines = [*lines[:4], f"… {len(lines) - 9} more lines", *lines[-5:]]
            lines = [line if len(line) <= 300 else line[:299] + "…" for line in lines]
        self.line(textwrap.indent("\n".join(lines), "    "), **style)

    def replied(self, event: events.Replied) -> None:
        if self.whole:
            self.line(f"\nstep {self.steps} · {event.time.astimezone():%H:%M:%S}", dim=True)
        if event.reply.text.strip() and (self.depth or not self.has_streamed):
            self.line(event.reply.text.strip())
        self.has_streamed = False
        self.end_stream()
        self.last_text = event.reply.text.strip()
        self.calls |= {call.id: call for call in event.reply.calls}

    def announce(self, call_id: str) -> None:
        if call_id not in self.announced and (call := self.calls.get(call_id)):
            self.announced.add(call_id)
            self.line(f"● {call.describe() if self.whole else one_line(call.describe(), 200)}", fg="cyan")
            if self.whole and not call.describe().endswith("}"):
                for key, value in call.input.items():
                    if not call.describe().endswith(str(value)):
                        self.block(f"{key}:\n{value}" if "\n" in str(value) else f"{key}: {value}", fg="cyan", dim=True)

    def finished(self, event: events.CallFinished) -> None:
        if event.call_id not in self.calls:
            self.line(f"● {event.name}, from before", fg="cyan")
        self.announce(event.call_id)
        self.calls.pop(event.call_id, None)
        self.announced.discard(event.call_id)
        style: dict[str, Any] = {"fg": "red"} if event.result.is_error else {"dim": True}
        for part in event.result.parts:
            if part.text.strip() and (self.whole or not (isinstance(part, Text) and part.model_only)):
                self.block(part.text.lstrip("\n"), **style)

    def hook_ran(self, event: events.HookRan) -> None:
        if event.call_id:
            self.announce(event.call_id)
        if event.outcome == "passed":
            self.line(f"  ✓ hook {event.name} ({event.on})", fg="green")
            return
        self.line(f"  ✗ hook {event.name} ({event.on}) {event.outcome}", fg="red")
        # The output of a hook around a call is in the call's result.
        if not (self.whole or event.call_id):
            self.block(event.output, fg="red")
