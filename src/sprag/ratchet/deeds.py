"""The calls of a stored run and of its children, each with what it did to files."""

import bisect
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from sprag.carrying import Carried, contents_of
from sprag.core.batches import batched
from sprag.core.effects import Effect, FileEffect, Reader, as_text, foreseen, recorded
from sprag.core.errors import RunFailed
from sprag.core.events import CheckpointTaken, FilesChanged, ModelCalled, Overwrote, Replied, RunStarted
from sprag.core.files import Change, Entry
from sprag.core.guard import Guard, Hit
from sprag.core.history import Summary
from sprag.core.messages import Call
from sprag.core.protocols import Journal
from sprag.core.restored import not_restored
from sprag.workspace.repository import Repository

_DEEDS_AT_ONCE = 200


@dataclass(frozen=True)
class Deed:
    """`run` made the call, in its event `seq`; `step` counts in the top run. `changes` may be unrecorded."""

    run: str
    seq: int
    step: int
    time: datetime
    call: Call
    changes: Sequence[Change] | None
    overwrote: str | None = None


@dataclass
class Record:
    """What the journal knows about one run. `base` is the folder that paths are given relative to."""

    journal: Journal
    summary: Summary
    base: Path
    deeds: list[Deed] = field(default_factory=list)
    checkpoints: list[CheckpointTaken | FilesChanged] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.workspace = Path(self.summary.workspace or self.base)
        self.objects = contents_of(self.journal, self.summary)
        self.prefix = self._prefix()
        steps, replies, overwritten = [], [], {}
        children: dict[str | None, None] = {}
        for event in self.journal.read(
            self.summary.id, only=[ModelCalled, Replied, CheckpointTaken, FilesChanged, Overwrote]
        ):
            if isinstance(event, ModelCalled):
                steps.append(event.time)
                children[event.child] = None
            elif isinstance(event, Replied):
                replies.append((len(steps), event))
            elif isinstance(event, Overwrote):
                overwritten[event.call_id] = event.text
            elif isinstance(event, CheckpointTaken | FilesChanged):
                self.checkpoints.append(event)
        for child in filter(None, children):
            replies += [(bisect.bisect(steps, event.time), event) for event in self.journal.read(child, only=[Replied])]
        changed = {
            (event.place, event.cause): event.changes for event in self.checkpoints if isinstance(event, FilesChanged)
        }
        for step, event in sorted(replies, key=lambda reply: reply[0]):
            for number, call in enumerate(event.reply.calls, start=1):
                changes = changed.get((f"{event.run}~{event.seq}.{number}", call.name))
                self.deeds.append(Deed(event.run, event.seq, step, event.time, call, changes, overwritten.get(call.id)))

    def _prefix(self) -> str:
        """The workspace's path from the base. A branch run worked in a copy; its settings name the original."""
        if isinstance(self.objects, Carried):
            return os.path.relpath(Path(self.summary.project, self.objects.shipped.folder), self.base)
        [opening] = self.journal.read(self.summary.id, only=[RunStarted])
        original = Path((opening.settings or {}).get("workspace", self.workspace))
        return os.path.relpath(original, self.base) if original.is_relative_to(self.base) else "."

    @property
    def commits(self) -> Sequence[str]:
        return next((event.commits for event in self.checkpoints if isinstance(event, CheckpointTaken)), ())

    def effects(self, guards: Sequence[Guard] | None = None) -> Iterator[tuple[Deed, Effect]]:
        """With `guards`, only the files that they cover are read."""

        def wanted(deed: Deed) -> list[Change]:
            files = [change for change in deed.changes or () if not change.of_a_folder]
            return [c for c in files if guards is None or any(guard.covers(self.path(c.path)) for guard in guards)]

        for deeds in batched(self.deeds, _DEEDS_AT_ONCE):
            batch = [(deed, wanted(deed)) for deed in deeds]
            try:
                files = iter(list(recorded([c for _, own in batch for c in own], self.objects.contents, self.prefix)))
            except RunFailed:
                files = None  # pruned
            for deed, own in batch:
                if deed.changes is not None and files is not None:
                    yield deed, Effect(deed.call.name, deed.call.input, [next(files) for _ in own])
                else:
                    yield deed, self._foreseen(deed, guards)

    def path(self, name: str) -> str:
        return name if self.prefix == "." else os.path.normpath(f"{self.prefix}/{name}")

    def _foreseen(self, deed: Deed, guards: Sequence[Guard] | None) -> Effect:
        call = deed.call
        if guards is not None and all(guard.command for guard in guards):
            return Effect(call.name, call.input)
        read: Reader | None = (lambda _: deed.overwrote) if deed.overwrote and call.name == "write_file" else None
        files = foreseen(call.name, call.input, self.workspace, self.workspace, read).files
        return Effect(
            call.name, call.input, [FileEffect(self.path(file.path), file.before, file.after) for file in files]
        )

    def hits(self, guard: Guard, effect: Effect) -> list[Hit]:
        return not_restored(guard.hits(effect), effect, self._was_there)

    def _was_there(self, path: str, line: str) -> bool:
        own = os.path.relpath(path, self.prefix)
        changes = (change for event in self.checkpoints if isinstance(event, FilesChanged) for change in event.changes)
        first: Entry | None = next((change.before for change in changes if change.path == own), None)
        try:
            if line in as_text(self.objects.contents([first])[0]).splitlines():
                return True
        except RunFailed:
            pass
        return Repository.at(self.base).ever_had(self.commits, self.base / path, line)
