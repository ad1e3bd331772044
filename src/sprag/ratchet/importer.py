"""Reading Claude Code's transcripts into the journal, a line at a time."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sprag.checks.claude.names import from_claude
from sprag.core import events
from sprag.core.history import Summary
from sprag.core.messages import Call, Note, Reply, ToolResult, Usage
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.models import prices
from sprag.util.text import Secrets, clean, clip, map_strings, mask_lookalikes, short_hash

_LONGEST_LINE = 16_000_000
_LONGEST_RESULT = 20_000
_MOST_OPEN_ROUNDS = 50
_NOT_TYPED = re.compile(
    r"\s*(<(command-|local-command-|system-reminder|bash-|task-notification)|\[Request interrupted)"
)


@dataclass
class Imported:
    """One import: "imported", "updated", "unchanged" or "empty". `skipped` counts the unreadable lines."""

    path: str
    run: str = ""
    status: str = "empty"
    calls: int = 0
    skipped: int = 0


def transcripts(path: Path | None, project: Path) -> list[Path]:
    if path is None:
        projects = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude") / "projects"
        name = re.sub(r"[^A-Za-z0-9]", "-", str(project))
        path = next(projects.glob(f"{name[:200]}*"), projects / name) if len(name) > 200 else projects / name
    found = sorted(file for file in path.rglob("*") if file.suffix.lower() == ".jsonl") if path.is_dir() else [path]
    if not (found and found[0].is_file()):
        raise UsageError(f"There are no Claude Code transcripts at {path}. Give the path of a .jsonl file or a folder.")
    return found


def _entries(path: Path, outcome: Imported) -> Iterator[dict[str, Any]]:
    seen: set[int] = set()
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            rest = line
            while len(rest) == _LONGEST_LINE and not rest.endswith(b"\n"):
                rest = file.readline(_LONGEST_LINE)
            try:
                entry = json.loads(line, parse_constant=str) if line.strip() else {}
                wanted = entry.get("type") in ("user", "assistant") and isinstance(entry.get("message"), dict)
            except (ValueError, AttributeError, RecursionError):
                outcome.skipped += 1
                continue
            if wanted and (id := hash(str(entry.get("uuid") or line))) not in seen:
                seen.add(id)
                yield entry


def import_transcript(journal: Journal, project: Path, path: Path) -> Imported:
    """Importing again changes nothing, unless the transcript has grown."""
    outcome, size = Imported(str(path)), path.stat().st_size
    if (first := next(_entries(path, Imported("")), None)) is None:
        return outcome
    session = re.sub(r"[^\w-]", "", str(first.get("sessionId") or path.stem), flags=re.ASCII)[:36]
    outcome.run = f"claude-{session[:8]}-{short_hash(repr((session, first.get('uuid'), str(project))))[:6]}"
    with journal.claim(outcome.run) as owner:
        ends = [getattr(end, "source_bytes", 0) for end in journal.read(outcome.run, only=[events.RunEnded])]
        if ends and ends[-1] >= size:
            outcome.status = "unchanged"
            return outcome
        journal.delete(outcome.run)
        outcome.status = "updated" if ends else "imported"
        converter = _Converter(_writer(journal, outcome.run, owner), project, outcome)
        for entry in _entries(path, outcome):
            try:
                converter.take(entry)
            except (KeyError, TypeError, ValueError, AttributeError):
                outcome.skipped += 1
        converter.finish(size)
    return outcome


def _writer(journal: Journal, run_id: str, owner: int) -> Callable[[events.Event, datetime], None]:
    """A function that appends events with their own times. Unlike a `Run`, it keeps no history in memory."""
    summary, seq = Summary(run_id), 0

    def write(event: events.Event, time: datetime) -> None:
        nonlocal summary, seq
        event = event.model_copy(update={"run": run_id, "seq": (seq := seq + 1), "time": time})
        journal.append(event, owner, summary := summary.after(event), durable=False)

    return write


@dataclass
class _Round:
    """One reply, which may span several lines, with the results of its calls. Or else, with a `note`, a message."""

    id: str
    time: datetime
    note: Note | None = None
    model: str = ""
    usage: Usage = field(default_factory=Usage)
    texts: list[str] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    results: dict[str, ToolResult] = field(default_factory=dict)
    overwrote: dict[str, str] = field(default_factory=dict)


class _Converter:
    def __init__(self, write: Callable[[events.Event, datetime], None], project: Path, outcome: Imported) -> None:
        self.write, self.project, self.outcome = write, project, outcome
        self.open: deque[_Round] = deque()
        self.time = datetime.now(UTC)
        self.folder = self.model = ""
        self.started = self.answered = False
        self.secrets = Secrets()

    def safe(self, text: str) -> str:
        return mask_lookalikes(self.secrets.scrub(clean(text)))

    def take(self, entry: dict[str, Any]) -> None:
        with suppress(ValueError):
            self.time = datetime.fromisoformat(str(entry.get("timestamp"))).astimezone(UTC)
        self.folder = self.folder or clean(str(entry.get("cwd") or self.project))
        content = entry["message"]["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else list(map(dict, content))
        (self._assistant if entry["type"] == "assistant" else self._user)(entry, blocks)
        # Results can come late, so a round waits for them, but not for ever.
        while len(self.open) > _MOST_OPEN_ROUNDS or (
            len(self.open) > 2 and self.open[0].calls.keys() <= self.open[0].results.keys()
        ):
            self._flush(self.open.popleft())

    def _assistant(self, entry: dict[str, Any], blocks: list[dict[str, Any]]) -> None:
        message = entry["message"]
        id = str(message.get("id") or entry.get("uuid"))
        if (round := next((round for round in self.open if round.id == id), None)) is None:
            self.open.append(round := _Round(id, self.time, model=self.safe(str(message.get("model") or "unknown"))))
        for block in blocks:
            if block.get("type") == "text":
                round.texts.append(self.safe(block["text"]))
            elif block.get("type") == "tool_use":
                name, input = from_claude(clean(block["name"]), map_strings(dict(block.get("input") or {}), self.safe))
                round.calls[block["id"]] = Call(clean(block["id"]), name, input)
        used = {key: int(count) for key, count in (message.get("usage") or {}).items() if isinstance(count, int)}
        read, written = used.get("cache_read_input_tokens", 0), used.get("cache_creation_input_tokens", 0)
        round.usage = Usage(used.get("input_tokens", 0) + read + written, used.get("output_tokens", 0), read, written)

    def _user(self, entry: dict[str, Any], blocks: list[dict[str, Any]]) -> None:
        for block in (block for block in blocks if block.get("type") == "tool_result"):
            for round in (round for round in self.open if block["tool_use_id"] in round.calls):
                text = self.safe(clip(_text(block.get("content")), _LONGEST_RESULT)) or "(no text)"
                round.results[block["tool_use_id"]] = ToolResult(text, is_error=bool(block.get("is_error")))
                match entry.get("toolUseResult"):
                    case {"originalFile": str(original)}:
                        round.overwrote[block["tool_use_id"]] = self.safe(original)
        if text := _text(blocks).strip():
            typed = not (entry.get("isMeta") or entry.get("isCompactSummary") or _NOT_TYPED.match(text))
            note = Note(self.safe(clip(text, 10 * _LONGEST_RESULT)), "user" if typed else "claude-code")
            self.open.append(_Round("", self.time, note))

    def _start(self, task: str, time: datetime) -> None:
        self.write(events.RunStarted(task=task, project=str(self.project), workspace=self.folder), time)
        self.started = True

    def _flush(self, round: _Round) -> None:
        if round.note is None:
            for event in self._reply_events(round):
                self.write(event, round.time)
        elif self.started and round.note.source == "user":
            self.write(events.RunResumed(message=round.note.text), round.time)
        elif self.started:
            self.write(events.NoteAdded(note=round.note), round.time)
        elif round.note.source == "user":
            self._start(round.note.text, round.time)

    def _reply_events(self, round: _Round) -> Iterator[events.Event]:
        if not self.started:
            self._start("(The transcript doesn't hold the task.)", round.time)
        if round.model != self.model and not round.model.startswith("<"):
            self.model = round.model
            yield events.PrefixStarted(cause="import", model=f"anthropic:{round.model}", system="", tools=())
        cost = prices.cost(round.model, "", round.usage) if round.usage.total_tokens else 0.0
        yield events.ModelCalled(
            model=f"anthropic:{round.model}", purpose="step", usage=round.usage, cost=cost, seconds=0
        )
        yield events.Replied(
            reply=Reply("\n".join(round.texts), tuple(round.calls.values()), usage=round.usage, cost=cost)
        )
        self.outcome.calls += len(round.calls)
        self.answered = bool(round.texts) and not round.calls
        for id, call in round.calls.items():
            yield events.CallStarted(call=call)
            if id in round.overwrote:
                yield events.Overwrote(call_id=call.id, text=round.overwrote[id])
            result = round.results.get(id) or ToolResult("The transcript holds no result for this call.", is_error=True)
            yield events.CallFinished(call_id=call.id, name=call.name, result=result)

    def finish(self, size: int) -> None:
        while self.open:
            self._flush(self.open.popleft())
        if not self.started:
            self.outcome.status = "empty"
            return
        ending: dict[str, Any] = {"status": "completed", "source_bytes": size}
        if not self.answered:
            ending |= {"status": "cancelled", "reason": "The transcript ends here."}
        self.write(events.RunEnded.model_validate(ending), self.time)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(block.get("text", "")) for block in content if block.get("type") == "text")
    return str(content or "")
