"""Reading another agent's transcript into the journal, a round at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sprag.core import events
from sprag.core.history import Summary
from sprag.core.messages import Call, Note, Reply, ToolResult, Usage
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.models import prices
from sprag.ratchet.agents.base import Message, Outcome, Turn
from sprag.ratchet.records import recall
from sprag.ratchet.transcripts import Round, Transcript, find_transcripts
from sprag.util.text import Secrets, clean, clip, map_strings, mask_lookalikes

_LONGEST_RESULT = 20_000


@dataclass
class Imported:
    """One import: "imported", "updated", "unchanged" or "empty". `skipped` counts the unreadable lines."""

    path: str
    run: str = ""
    status: str = "empty"
    calls: int = 0
    skipped: int = 0


def import_transcript(journal: Journal, project: Path, path: Path) -> Imported:
    """Importing again changes nothing, unless the transcript has grown."""
    transcript, size = Transcript.at(path), path.stat().st_size
    outcome = Imported(str(path), transcript.run_id(project))
    if not outcome.run:
        return outcome
    with journal.claim(outcome.run) as owner:
        ends = [getattr(end, "source_bytes", 0) for end in journal.read(outcome.run, only=[events.RunEnded])]
        if ends and ends[-1] >= size:
            outcome.status = "unchanged"
            return outcome
        journal.delete(outcome.run)
        converter = _Converter(_writer(journal, outcome.run, owner), project, transcript)
        for round in transcript.rounds():
            converter.take(round)
        if converter.started:
            converter.finish(size)
            outcome.status = "updated" if ends else "imported"
    outcome.calls, outcome.skipped = converter.calls, transcript.skipped
    return outcome


def import_named(journal: Journal, project: Path, run: str) -> None:
    """Import the transcript that an audit has called by this id, if there is one."""
    given = {Path(entry["path"]) for entry in recall(project, "transcripts")}
    for path in [None, *given]:
        with suppress(UsageError):
            for transcript in (it for it in find_transcripts(project, path) if it.run_id(project) == run):
                import_transcript(journal, project, transcript.path)


def _writer(journal: Journal, run_id: str, owner: int) -> Callable[[events.Event, datetime], None]:
    """A function that appends events with their own times. Unlike a `Run`, it keeps no history in memory."""
    summary, seq = Summary(run_id), 0

    def write(event: events.Event, time: datetime) -> None:
        nonlocal summary, seq
        event = event.model_copy(update={"run": run_id, "seq": (seq := seq + 1), "time": time})
        journal.append(event, owner, summary := summary.after(event), durable=False)

    return write


class _Converter:
    def __init__(self, write: Callable[[events.Event, datetime], None], project: Path, transcript: Transcript) -> None:
        self.write, self.project, self.agent = write, project, transcript.agent
        self.time = datetime.now(UTC)
        self.folder = self.model = ""
        self.started = self.answered = False
        self.calls = 0
        self.secrets = Secrets()

    def safe(self, text: str) -> str:
        return mask_lookalikes(self.secrets.scrub(clean(text)))

    def take(self, round: Round) -> None:
        self.time, self.folder = round.time, self.folder or clean(round.source.folder) or str(self.project)
        if round.message:
            self._message(round.message)
        elif round.turn:
            for event in self._reply_events(round, round.turn):
                self.write(event, self.time)

    def _start(self, task: str) -> None:
        self.write(events.RunStarted(task=task, project=str(self.project), workspace=self.folder), self.time)
        self.started = True

    def _message(self, message: Message) -> None:
        text, is_typed = self.safe(clip(message.text, 10 * _LONGEST_RESULT)), message.kind in ("user", "queued")
        if self.started and is_typed:
            self.write(events.RunResumed(message=text), self.time)
        elif self.started:
            self.write(events.NoteAdded(note=Note(text, self.agent.name)), self.time)
        elif is_typed:
            self._start(text)

    def _reply_events(self, round: Round, turn: Turn) -> Iterator[events.Event]:
        if not self.started:
            self._start("(The transcript doesn't hold the task.)")
        model, usage = self.safe(turn.model), Usage(*turn.usage)
        if model != self.model and not model.startswith("<"):
            self.model = model
            yield events.PrefixStarted(cause="import", model=f"{self.agent.protocol}:{model}", system="", tools=())
        cost = prices.cost(model, "", usage) if usage.total_tokens else 0.0
        yield events.ModelCalled(
            model=f"{self.agent.protocol}:{model}", purpose="step", usage=usage, cost=cost, seconds=0
        )
        made = [
            (
                Call(clean(f"{id}-{number}" if number else id), clean(name), map_strings(input, self.safe)),
                round.results.get(id),
            )
            for id, own in round.calls.items()
            for number, (name, input) in enumerate(own)
        ]
        text = self.safe("\n".join(round.texts))
        yield events.Replied(reply=Reply(text, tuple(call for call, _ in made), usage=usage, cost=cost))
        self.calls += len(made)
        self.answered = bool(text) and not made
        for call, outcome in made:
            yield events.CallStarted(call=call)
            if outcome and outcome.original is not None:
                yield events.Overwrote(call_id=call.id, text=self.safe(outcome.original))
            yield events.CallFinished(call_id=call.id, name=call.name, result=self._result(outcome))

    def _result(self, outcome: Outcome | None) -> ToolResult:
        if outcome is None:
            return ToolResult("The transcript holds no result for this call.", is_error=True)
        text = self.safe(clip(outcome.text, _LONGEST_RESULT)) or "(no text)"
        return ToolResult(text, is_error=outcome.is_error, exit_code=outcome.exit_code, denied=outcome.denied)

    def finish(self, size: int) -> None:
        ending: dict[str, object] = {"status": "completed", "source_bytes": size}
        if not self.answered:
            ending |= {"status": "cancelled", "reason": "The transcript ends here."}
        self.write(events.RunEnded.model_validate(ending), self.time)
