"""Cutting a case from a run. Cases get committed, so they are small and hold no secrets."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel

from sprag.checks.guard import Guard
from sprag.checks.patterns import only_in
from sprag.core.effects import Effect, FileEffect
from sprag.core.events import RunResumed
from sprag.core.history import History
from sprag.core.messages import Call, Message, Reply, Results, Text, ToolResult
from sprag.errors import UsageError
from sprag.media import with_stand_ins
from sprag.project import Project
from sprag.ratchet.backtest import RecordedCall, RecordedRun
from sprag.ratchet.cases import HERE, CaseTable, Conversation, Incident, StoredEffect, file_of
from sprag.ratchet.patches import Patches
from sprag.ratchet.privacy import LEFT_OUT, IgnoredText
from sprag.util.text import Secrets, clip, map_strings
from sprag.workspace import Sandbox, open_workspace
from sprag.workspace.boundary import is_secret

LARGEST_CASE = 5_000_000
_LONGEST_RESULT = 8_000
_TAGS = {"role", "type", "stop", "source", "name", "tool"}


@dataclass
class UnsavedCase:
    """A case that is not saved yet: its files, and the paths of the workspace that its patches hold."""

    files: dict[str, bytes]
    paths: list[str]
    lacks: list[str]


class CaseBuilder:
    def __init__(self, project: Project, record: RecordedRun, include: Sequence[str] = ()) -> None:
        self.project = project
        self.record = record
        self.include = include
        self._secrets = Secrets()
        self._ignored = IgnoredText(project, record, include, record.summary.task)
        with open_workspace(project.root, project.root, Sandbox(), "cutting") as workspace:
            self._from_files = set(workspace.secrets())

    def masked(self, text: str) -> str:
        return self._ignored.redact(self._secrets.mask_for_others(text, self._from_files))

    def shareable(self, value: Any) -> Any:
        """The value without secrets, and without this machine's paths."""
        places = {str(self.record.workspace): HERE, str(Path.home()): "~"}
        pattern = re.compile("|".join(rf"(?<![\w.]){re.escape(place)}(?![\w.-])" for place in places if place != "/"))
        return _map_texts(value, lambda text: pattern.sub(lambda found: places[found[0]], self.masked(text)))

    def make(
        self,
        made: RecordedCall | None,
        effect: Effect | None,
        guard: Guard | None,
        check: str,
        changed: Sequence[str] = (),
    ) -> UnsavedCase:
        """Build the case. With the call that `made` the mistake, it can be forked just before that."""
        journal, summary = self.record.journal, self.record.summary
        self._ignored.allow(guard)
        patches = Patches(self.project, self.record, self.include, self.masked)
        patches.make(commit := patches.commit(), made)
        cut = UnsavedCase(patches.files, sorted(patches.paths), patches.lacks)
        if made:
            self._add(cut, Conversation(messages=list(self._conversation(made))))
        if guard and effect:
            self._add(cut, Incident(effect=_essentials(self._without_ignored(effect), guard), changed=list(changed)))
        later = [e for e in journal.read(summary.id, only=[RunResumed]) if not made or e.time <= made.time]
        then = [event.message for event in later if event.message]
        said = self.shareable({"task": summary.task, "then": then})
        table = CaseTable(
            **said,
            check=check,
            commit=commit,
            workspace=patches.prefix,
            model=summary.model,
            step=made.step if made else None,
            lacks=cut.lacks,
        )
        cut.files["case.toml"] = tomlkit.dumps({"version": 1} | table.model_dump(exclude_defaults=True)).encode()
        if (size := sum(map(len, cut.files.values()))) > LARGEST_CASE:
            raise UsageError(
                f"The case would be {size:,} bytes, over the limit of {LARGEST_CASE:,}. Cut it at an earlier step."
            )
        return cut

    def _add(self, cut: UnsavedCase, part: BaseModel) -> None:
        data = self.shareable(part.model_dump(mode="json"))
        cut.files[file_of(type(part))] = json.dumps(data, indent=1, ensure_ascii=False).encode() + b"\n"

    def _result(self, call: Call, result: ToolResult) -> ToolResult:
        text = LEFT_OUT if self._ignored.is_read_by(call) else self._ignored.without_lines(result.text)
        return replace(result, content=clip(text, _LONGEST_RESULT), seen=None)

    def _without_ignored(self, effect: Effect) -> Effect:
        """The effect with only the new lines of any ignored file."""

        def cut(file: FileEffect) -> FileEffect:
            is_ignored = self._ignored.covers(os.path.relpath(file.path, self.record.prefix))
            return replace(_changed_lines(file), before="") if is_ignored else file

        return replace(effect, files=[cut(file) for file in effect.files])

    def _conversation(self, made: RecordedCall) -> Iterator[Message]:
        """The messages before a call, without reasoning or instructions: a trial gets the project's present ones."""
        history = History()
        for event in self.record.journal.read(made.run):
            if event.seq >= made.seq:
                break
            history.apply(event)
        # A case is committed, so it keeps only the words for an image or a PDF.
        for message in with_stand_ins(history.messages, lambda part: Text(part.text)):
            if isinstance(message, Reply):
                yield Reply(message.text, message.calls)
            elif isinstance(message, Results):
                yield Results(tuple((call, self._result(call, result)) for call, result in message.answers))
            elif message.source not in ("memory", "orientation"):
                # What the user attached may be private.
                yield replace(
                    message, content=message.parts[0].text + (f" {LEFT_OUT}" if message.parts[1:] else ""), preface=""
                )


def _essentials(effect: Effect, guard: Guard) -> StoredEffect:
    """The effect with only the files that the guard covers; for a pattern, only the lines that changed."""
    files = [file for file in effect.files if guard.covers(file.path) and not is_secret(file.path)]
    if guard.removes:
        files = [FileEffect(hit.path, hit.line, "") for hit in guard.hits(replace(effect, files=files)) if hit.path]
    elif guard.adds:
        files = [_changed_lines(file) for file in files]
    elif guard.looks_at in ("paths", "trail"):
        covered = [file for file in effect.files if guard.covers(file.path)]
        files = [FileEffect(file.path, file.before and "", file.after and "") for file in covered]
    input = {key: value for key, value in effect.input.items() if key in ("path", "command") or guard.run}
    return StoredEffect(tool=effect.tool, input=input, files=files)


def _changed_lines(file: FileEffect) -> FileEffect:
    before, after = (file.before or "").splitlines(), (file.after or "").splitlines()
    return FileEffect(file.path, "\n".join(only_in(before, after)), "\n".join(only_in(after, before)))


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Change the texts of a case's JSON, and leave the names and tags that give it its shape."""
    if isinstance(value, dict):
        shape = {key: item for key, item in value.items() if key in _TAGS}
        return {
            key: (map_strings if key == "input" else _map_texts)(item, change) for key, item in value.items()
        } | shape
    return [_map_texts(item, change) for item in value] if isinstance(value, list) else map_strings(value, change)
