"""A run's events as the updates that an editor shows, live or when a session is loaded."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from acp import schema

from sprag.checks.foresight import foreseen, reader
from sprag.core import events
from sprag.core.effects import Change, merged, to_files
from sprag.core.messages import Call, Media, Part, Text
from sprag.core.protocols import Journal
from sprag.core.run import key_of_call
from sprag.errors import SpragError
from sprag.tools.effects import effect_of
from sprag.util.text import as_text, clip, without_colours
from sprag.workspace.boundary import is_secret
from sprag.workspace.checkpoints import objects_of
from sprag.workspace.diffs import why_not_shown
from sprag.workspace.tree import with_contents

Update = Any
_MOST_DIFFS = 50
_PROGRESS: dict[str, Literal["completed", "in_progress"]] = {"x": "completed", ">": "in_progress"}


def said(text: str) -> Update:
    return schema.AgentMessageChunk(content=schema.TextContentBlock(text=text))


def remark(text: str) -> Update:
    """Words of Sprag's own, set apart from the model's."""
    return said(f"\n\n{_as_code(text)}\n\n")


@dataclass
class _Shown:
    """A call, and what is known so far of its outcome."""

    key: str
    changes: list[Change] = field(default_factory=list)
    output: str = ""


class Updates:
    """A call's id in the editor is its key in the run, which questions and changes carry too."""

    def __init__(self, journal: Journal, workspace: Path) -> None:
        self._journal = journal
        self._workspace = workspace
        self._calls: dict[str, _Shown] = {}
        self._open: dict[tuple[str, str], _Shown] = {}
        self._has_streamed = False

    def replay(self, run_id: str) -> Iterator[Update]:
        for event in self._journal.read(run_id):
            match event:
                case events.RunStarted(task=text) | events.RunResumed(message=str(text)):
                    yield from self._from_the_user(text, event.attached)
                case events.Answered(text=text) if text:
                    yield from self._from_the_user(text, ())
                case events.ChildStarted() if not any(run == event.child for run, _ in self._open):
                    yield from (it for it in self.replay(event.child) if not isinstance(it, schema.UserMessageChunk))
                case _:
                    yield from self.of(event)

    def of(self, event: events.Event) -> Iterator[Update]:
        is_a_subagents = "~" in event.run
        match event:
            case events.TextDelta() if not is_a_subagents:
                self._has_streamed = True
                yield said(event.text)
            case events.Replied(reply=reply):
                if not is_a_subagents:
                    if reply.text.strip() and not self._has_streamed:
                        yield said(reply.text)
                    self._has_streamed = False
                for number, call in enumerate(reply.calls, 1):
                    yield self._start(event.run, key_of_call(event.run, event.seq, number), call)
            case events.CallStarted() if shown := self._open.get((event.run, event.call.id)):
                yield schema.ToolCallProgress(tool_call_id=shown.key, status="in_progress")
            case events.CallFinished(result=result) if shown := self._open.pop((event.run, event.call_id), None):
                shown.output = "".join(it.text for it in result.parts if not (isinstance(it, Text) and it.model_only))
                status: Any = "failed" if result.is_error else "completed"
                yield schema.ToolCallProgress(tool_call_id=shown.key, status=status, content=self._outcome(shown))
            case events.FilesChanged() if event.changes and event.cause != "undo":
                yield from self._changed(event)
            case events.NoteAdded(note=note) if note.source == "todo" and not is_a_subagents:
                yield _plan(note.text)
            case events.HookRan(call_id=None) if event.outcome != "passed":
                yield remark(f"The hook {event.name} {event.outcome}:\n{clip(event.output, 2000)}")
            case events.Retrying():
                self._has_streamed = False
                yield remark(f"{event.reason} {event.next_move}")
            case events.Notice():
                yield remark(event.text)
            case events.Asked(kind="question"):
                yield said(f"\n\n{event.text}")
            case events.RunEnded() if event.status != "waiting":
                ended = (shown for (run, _), shown in self._open.items() if run == event.run)
                yield from (schema.ToolCallProgress(tool_call_id=shown.key, status="failed") for shown in ended)

    def for_approval(self, asked: events.Asked) -> schema.ToolCallUpdate:
        """The call that waits: why it does, its arguments in full, and the edit that it would make."""
        content = [_text(asked.describe())]
        call = Call("", asked.tool, asked.input)
        effect = effect_of(call.name, call.input)
        if effect.edit and not is_secret(effect.edit.path):
            for file in foreseen(effect, self._workspace, reader(self._workspace)).files:
                content.append(self._diff(file.path, file.before, file.after))
        title = call.describe()
        return schema.ToolCallUpdate(tool_call_id=asked.call_key, title=title, content=content, raw_input=asked.input)

    def _from_the_user(self, text: str, attached: tuple[Part, ...]) -> Iterator[Update]:
        yield schema.UserMessageChunk(content=schema.TextContentBlock(text=text))
        for part in attached:
            content: Any = schema.TextContentBlock(text=part.text)
            if isinstance(part, Media) and part.media_type.startswith("image/"):
                data = self._journal.load([part.blob]).get(part.blob, b"")
                content = schema.ImageContentBlock(data=base64.b64encode(data).decode(), mime_type=part.media_type)
            yield schema.UserMessageChunk(content=content)

    def _start(self, run: str, key: str, call: Call) -> Update:
        self._calls[key] = self._open[run, call.id] = _Shown(key)
        effect = effect_of(call.name, call.input)
        path = call.input.get("path") if effect.edit or call.name == "read_file" else None
        kind: Any = "execute" if effect.command else "edit" if effect.edit else "read" if path else "other"
        return schema.ToolCallStart(
            tool_call_id=key,
            title=clip(effect.command or call.describe(), 300),
            kind=kind,
            status="pending",
            locations=[schema.ToolCallLocation(path=str(self._workspace / path))] if isinstance(path, str) else None,
            raw_input=call.input,
        )

    def _changed(self, event: events.FilesChanged) -> Iterator[Update]:
        if (shown := self._calls.get(event.call_key or "")) is None:
            shown = _Shown(f"{event.run}~{event.seq}")
            title = f"Changed by a {event.cause}"
            yield schema.ToolCallStart(tool_call_id=shown.key, title=title, kind="edit", status="completed")
        shown.changes += event.changes
        if shown not in self._open.values():
            yield schema.ToolCallProgress(tool_call_id=shown.key, content=self._outcome(shown))

    def _outcome(self, shown: _Shown) -> list[Any]:
        """What the call said, and its net changes: one that a guard put back is none."""
        content = [_text(without_colours(shown.output))] if shown.output.strip() else []
        changes = to_files(merged(shown.changes))
        try:
            for change, before, after in with_contents(changes[:_MOST_DIFFS], objects_of(self._workspace)):
                if reason := why_not_shown(change, before, after):
                    content.append(_text(f"{change.path}: {reason}"))
                else:
                    content.append(self._diff(change.path, as_text(before) if change.before else None, as_text(after)))
        except SpragError as error:  # The checkpoints have been pruned.
            content.append(_text(str(error)))
        if len(changes) > _MOST_DIFFS:
            content.append(_text(f"It changed {len(changes) - _MOST_DIFFS} more files, which `sprag diff` shows."))
        return content

    def _diff(self, path: str, before: str | None, after: str | None) -> Any:
        return schema.FileEditToolCallContent(path=str(self._workspace / path), old_text=before, new_text=after or "")


def _plan(items: str) -> Update:
    entries = [
        schema.PlanEntry(content=line[3:].strip(), priority="medium", status=_PROGRESS.get(line[1].lower(), "pending"))
        for line in items.splitlines()
        if line.startswith("[")
    ]
    return schema.AgentPlanUpdate(entries=entries)


def _text(text: str) -> Any:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=_as_code(text)))


def _as_code(text: str) -> str:
    """Editors render Markdown, and a tool's output must stay text."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"
