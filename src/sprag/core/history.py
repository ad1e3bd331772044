"""What is folded from every run's events: its conversation and its summary."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from sprag.core import events
from sprag.core.messages import (
    Call,
    Media,
    Message,
    Note,
    Reply,
    Results,
    ToolResult,
    ToolSpec,
    Usage,
    media_in,
    without_reasoning,
)
from sprag.errors import Status


@dataclass
class Round:
    """The calls of one reply while they are being answered."""

    calls: tuple[Call, ...] = ()
    seq: int = 0
    started: set[str] = field(default_factory=set)
    held: dict[str, ToolResult] = field(default_factory=dict)
    results: dict[str, ToolResult] = field(default_factory=dict)
    # Providers want results straight after their calls, so notes wait here until the round closes.
    notes: list[Note] = field(default_factory=list)
    interrupted: bool = False


@dataclass
class History:
    """What the next request holds, and what is outstanding."""

    model: str = ""
    agent: str = ""
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    messages: list[Message] = field(default_factory=list)
    media: list[Media] = field(default_factory=list)
    call_ids: set[str] = field(default_factory=set)
    round: Round = field(default_factory=Round)

    @property
    def unanswered(self) -> list[Call]:
        return [call for call in self.round.calls if call.id not in self.round.results]

    @property
    def final_reply(self) -> Reply | None:
        """The model's reply, if it asks for nothing and nothing has been said since."""
        last = self.messages[-1]
        return last if isinstance(last, Reply) and not last.calls and last.stop != "paused" else None

    @property
    def latest_answers(self) -> Sequence[tuple[Call, ToolResult]]:
        """The calls of the last round that is over, with their results."""
        return next((message.answers for message in reversed(self.messages) if isinstance(message, Results)), ())

    def standing(self) -> dict[str, Note]:
        """The latest note on each topic."""
        notes = (message for message in (*self.messages, *self.round.notes) if isinstance(message, Note))
        return {note.topic: note for note in notes if note.topic}

    def restarted(self, cause: str, messages: Sequence[Message] | None = None, **changes: Any) -> events.PrefixStarted:
        """The event that starts a new prefix: like this one but for the changes, and without void reasoning."""
        fields = {"model": self.model, "agent": self.agent, "system": self.system, "tools": self.tools} | changes
        is_foreign = cause == "retry" or fields["model"] != self.model
        stored = without_reasoning(self.messages if messages is None else messages, portable_too=is_foreign)
        return events.PrefixStarted.model_validate({"cause": cause, "messages": stored, **fields})

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Replied(reply=reply):
                self._append(reply)
                self.round = Round(reply.calls, event.seq)
            case events.CallStarted(call=call):
                self.round.started.add(call.id)
                self.round.held.pop(call.id, None)
            case events.CallHeld():
                self.round.started.discard(event.call_id)
                self.round.held[event.call_id] = event.result
            case events.CallFinished():
                self._finish(event)
            case events.NoteAdded(note=note):
                self._add_note(note)
            case events.RunStarted(task=text) | events.RunResumed(message=str(text)):
                self._add_note(Note.of(text, event.attached))
            case events.TaskPrefaced(text=text) if isinstance(task := self.messages[0], Note):
                self.messages[0] = replace(task, preface=text)
            case events.PrefixStarted():
                self._restart(event)

    def _append(self, message: Message) -> None:
        self.messages.append(message)
        self.media += media_in(message)
        if isinstance(message, Reply):
            self.call_ids.update(call.id for call in message.calls)

    def _add_note(self, note: Note) -> None:
        (self.round.notes.append if self.round.calls else self._append)(note)

    def _finish(self, event: events.CallFinished) -> None:
        self.round.results[event.call_id] = event.result
        self.round.interrupted |= event.interrupted
        if len(self.round.results) == len(self.round.calls):
            answers = tuple((call, self.round.results[call.id]) for call in self.round.calls)
            self._append(Results(answers))
            for note in self.round.notes:
                self._append(note)
            self.round = Round()

    def _restart(self, event: events.PrefixStarted) -> None:
        self.model, self.agent, self.system, self.tools = event.model, event.agent, event.system, event.tools
        if event.messages is not None:
            self.messages.clear()
            self.media.clear()
            self.call_ids.clear()
            for message in event.messages:
                self._append(message)


@dataclass(frozen=True)
class Summary:
    """A run in one line. `cost` is None as soon as one step's price is unknown."""

    id: str
    task: str = ""
    status: Status = "running"
    reason: str = ""
    model: str = ""
    project: str = ""
    workspace: str | None = None
    parent: str | None = None
    queue: str = ""
    steps: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: float | None = 0.0
    started: datetime | None = None
    unchecked: bool = False
    planning: bool = False

    def after(self, event: events.Event) -> "Summary":
        match event:
            case events.ModelCalled():
                cost = None if self.cost is None or event.cost is None else self.cost + event.cost
                return replace(self, steps=self.steps + 1, usage=self.usage + event.usage, cost=cost)
            case events.RunStarted():
                started = replace(self, task=event.task, started=event.time, parent=event.parent, planning=event.plan)
                return replace(started, project=event.project, workspace=event.workspace)
            case events.PrefixStarted():
                return replace(self, model=event.model)
            case events.RunResumed():
                planning = self.planning if event.plan is None else event.plan
                return replace(self, status="running", reason="", unchecked=False, planning=planning)
            case events.RunQueued():
                return replace(self, status="queued", reason="", unchecked=False, queue=event.queue)
            case events.WorkspaceBuilt():
                return replace(self, workspace=event.workspace)
            case events.RunEnded():
                return replace(self, status=event.status, reason=event.reason, unchecked=event.unchecked)
        return self
