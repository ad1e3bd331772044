"""The calls of stored runs, each with what it did to files, and where guards would have fired on them."""

import bisect
import heapq
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from sprag.checks.foresight import foreseen, rebased
from sprag.checks.guard import STOP, Guard
from sprag.core.effects import Change, Effect, own_work, to_files
from sprag.core.events import CallFinished, CheckpointTaken, FilesChanged, ModelCalled, Overwrote, Replied, RunStarted
from sprag.core.history import Summary
from sprag.core.messages import Call
from sprag.core.protocols import Journal
from sprag.core.run import key_of_call
from sprag.errors import RunFailed
from sprag.project import Project
from sprag.ratchet.replay import Replay
from sprag.tools.effects import effect_of
from sprag.util.text import Secrets, batched
from sprag.workspace.diffs import texts_of
from sprag.workspace.stored_tree import StoredTree, blobs_of

_CALLS_AT_ONCE = 200
_MANY_HITS, _LARGE_SHARE = 10, 0.2
_A_STOP = Call("", "stop", {})


@dataclass(frozen=True)
class RecordedCall:
    """A call that `run` made in its event `seq`. `step` counts in the top run. `changes` is None if unrecorded."""

    run: str
    seq: int
    step: int
    time: datetime
    call: Call
    changes: Sequence[Change] | None
    overwrote: str | None = None

    @property
    def effect(self) -> Effect:
        """What the call set out to do."""
        return effect_of(self.call.name, self.call.input)


@dataclass
class RecordedRun:
    """What the journal knows about one run. `base` is the folder that paths are given relative to."""

    journal: Journal
    summary: Summary
    base: Path
    calls: list[RecordedCall] = field(default_factory=list)
    stops: list[RecordedCall] = field(default_factory=list)
    checkpoints: list[CheckpointTaken | FilesChanged] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.workspace = Path(self.summary.workspace or self.base)
        self.objects = blobs_of(self.journal, self.summary)
        self.prefix = self._prefix()
        steps, replies, overwritten, changed = [], [], {}, {}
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
                if isinstance(event, FilesChanged):
                    changed[event.call_key, event.cause] = own_work(event.changes)
        for child in filter(None, children):
            replies += [(bisect.bisect(steps, event.time), event) for event in self.journal.read(child, only=[Replied])]
        for step, event in sorted(replies, key=lambda reply: reply[0]):
            if not event.reply.calls and event.run == self.summary.id:
                self.stops.append(RecordedCall(event.run, event.seq, step, event.time, _A_STOP, ()))
            for number, call in enumerate(event.reply.calls, start=1):
                changes = changed.get((key_of_call(event.run, event.seq, number), call.name))
                self.calls.append(
                    RecordedCall(event.run, event.seq, step, event.time, call, changes, overwritten.get(call.id))
                )

    def _prefix(self) -> str:
        """The workspace's path from the base. A branch run worked in a copy; its settings name the original."""
        if isinstance(self.objects, StoredTree):
            return os.path.relpath(Path(self.summary.project, self.objects.shipped.folder), self.base)
        [opening] = self.journal.read(self.summary.id, only=[RunStarted])
        original = Path((opening.settings or {}).get("workspace", self.workspace))
        return os.path.relpath(original, self.base) if original.is_relative_to(self.base) else "."

    def effects(self, guards: Sequence[Guard] | None = None) -> Iterator[tuple[RecordedCall, Effect]]:
        """Each call with its effect. With `guards`, only the files that they cover are read."""

        def wanted(made: RecordedCall) -> list[Change]:
            files = to_files(made.changes or ())
            return [c for c in files if guards is None or any(guard.covers(self.path(c.path)) for guard in guards)]

        for calls in batched(self.calls, _CALLS_AT_ONCE):
            batch = [(made, wanted(made)) for made in calls]
            try:
                files = iter(list(texts_of([change for _, own in batch for change in own], self.objects)))
            except RunFailed:
                files = None  # pruned
            for made, own in batch:
                if made.changes is None or files is None:
                    effect = self._foreseen(made, guards)
                else:
                    effect = replace(made.effect, files=[next(files) for _ in own], paths=[it.path for it in own])
                yield made, rebased(effect, self.prefix)

    def moments(self, guards: Sequence[Guard], *, with_results: bool = False) -> Iterator[tuple[RecordedCall, Effect]]:
        """The calls and the stops in their order. Calls have their results if a guard about order needs them."""
        is_about_order = any(guard.looks_at == "trail" for guard in guards)
        runs = dict.fromkeys(made.run for made in self.calls if with_results or is_about_order)
        finished = (event for run in runs for event in self.journal.read(run, only=[CallFinished]))
        results = {
            (it.run, it.call_id): replace(it.result, content=it.result.text[:4000] if it.result.is_error else " ")
            for it in finished
        }
        calls = (
            (made, replace(effect, result=results.get((made.run, made.call.id))))
            for made, effect in self.effects(guards)
        )
        stops = [(made, STOP) for made in self.stops if is_about_order]
        return heapq.merge(calls, stops, key=lambda moment: moment[0].step)

    def path(self, name: str) -> str:
        return name if self.prefix == "." else os.path.normpath(f"{self.prefix}/{name}")

    def _foreseen(self, made: RecordedCall, guards: Sequence[Guard] | None) -> Effect:
        effect = made.effect
        if guards is not None and not any(guard.reads_files for guard in guards):
            return effect
        replaced_whole = made.overwrote and effect.edit and effect.edit.old is None
        return foreseen(effect, self.workspace, (lambda _: made.overwrote) if replaced_whole else None)


@dataclass(frozen=True)
class PastHit:
    """One call. `rule` is the first of the `rules` that fire on it."""

    run: str
    step: int
    time: datetime
    call: str
    tool: str
    rule: str
    rules: list[str]
    evidence: str


@dataclass
class Backtest:
    hits: list[PastHit] = field(default_factory=list)
    runs: int = 0
    calls: int = 0
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def warning(self) -> str:
        """Says so if the hits are too many to be all mistakes."""
        if len(self.hits) < _MANY_HITS or len(self.hits) < self.calls * _LARGE_SHARE:
            return ""
        share = f"{len(self.hits)} of {self.calls}"
        return f"This guard fires on {share} past calls, so it would likely block honest work. Narrow it."


def project_runs(journal: Journal, project: Project) -> list[Summary]:
    return journal.runs(project=str(project.root), limit=None)


def backtest(journal: Journal, project: Project, guards: Sequence[Guard]) -> Backtest:
    found = Backtest(skipped={guard.id: "a `run` guard can't be replayed" for guard in guards if guard.run})
    secrets = Secrets()
    for summary in reversed(project_runs(journal, project)):
        record = RecordedRun(journal, summary, project.base)
        found.runs, found.calls = found.runs + 1, found.calls + len(record.calls)
        replay = Replay(guards, lenient=True)
        for made, effect in record.moments(guards):
            replay.guards = [guard for guard in guards if guard.id not in found.skipped]
            fired = {id: hits for id, hits in replay.judge(effect).items() if hits}
            replay.note(effect, exact=made.changes is not None)
            for id in [id for id, hits in fired.items() if hits[0].broke]:
                found.skipped[id] = fired.pop(id)[0].evidence
            if fired:
                rule = next(iter(fired))
                evidence = secrets.mask(fired[rule][0].evidence)
                found.hits.append(
                    PastHit(summary.id, made.step, made.time, made.call.id, made.call.name, rule, list(fired), evidence)
                )
    return found
