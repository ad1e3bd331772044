"""A guard as a check of a live run. File tools are judged before they write; any other call, by what it changed."""

import asyncio
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from sprag.checks.check import RULE, Ask, Check, Fail, Point, Verdict
from sprag.checks.foresight import foreseen, rebased
from sprag.checks.guard import Guard
from sprag.checks.hook import Hook, prefix_of, report
from sprag.checks.people import ask
from sprag.checks.trail import Trail, passed_in
from sprag.core.effects import Effect, FileEffect, own_work, to_files
from sprag.core.events import Event, FilesChanged, GuardFired, GuardPassed, PrefixStarted
from sprag.core.messages import Call
from sprag.core.run import Run
from sprag.util.text import clip
from sprag.workspace.checkpoints import recorded_for, store_of
from sprag.workspace.diffs import texts_of

_ON_FILES: list[Point] = ["before_tool", "after_edit", "after_interruption"]
_POINTS: dict[str, list[Point]] = {
    "command": ["before_tool"],
    "message": ["before_tool", "before_commit"],
    "texts": _ON_FILES,
    "paths": _ON_FILES,
}
_AGAIN = ". It has run once and was taken back, so a yes runs it again"
_DECLINED = "The user won't make an exception."


class GuardMet(Event):
    """These commands passed, and one of them is what a guard requires."""

    type: Literal["guard_met"] = "guard_met"
    rule: str
    commands: list[str]


@dataclass(frozen=True)
class GuardCheck(Check):
    """The guard's globs are relative to `folder`, by default the workspace. If `watched`, it only records."""

    kind = "guards"
    guard: Guard
    folder: Path | None = None
    watched: bool = False

    @cached_property
    def _hook(self) -> Hook | None:
        return Hook.for_guard(self.guard, self.folder) if self.guard.run else None

    @property
    def points(self) -> Collection[Point]:
        if self._hook:
            return {*self._hook.points, "before_tool"} if self._asks else self._hook.points
        if self.guard.looks_at == "trail":
            return ["after_tool", "before_stop" if self.guard.waits_for_the_stop else "before_tool"]
        return _POINTS[self.guard.looks_at]

    @property
    def _asks(self) -> bool:
        return self.guard.action == "ask" and not self.watched

    def vouches(self, run: Run) -> bool:
        """A required command that has passed is a check of the work. A changelog is not."""
        if self._hook:
            return True
        began = max((it.seq for it in run.top.events(PrefixStarted) if it.cause == "attempt"), default=0)
        return any(it.rule == self.guard.id and it.seq > began for it in run.top.events(GuardMet))

    def names(self) -> list[str]:
        # A trial leaves a rule out and watches its guard, under the one name.
        return [self.kind] if self.watched else [self.kind, self.guard.id]

    async def prepare(self, run: Run) -> None:
        if self._hook:
            await self._hook.prepare(run)
        elif run.workspace:
            # A guard that names a dependency or build folder must see into it.
            store_of(run).enter_also(self.guard.folders)

    def reads(self, run: Run, path: str) -> bool:
        return not self._hook and self.guard.looks_at in ("texts", "paths") and self.guard.covers(self._seen(run, path))

    def _seen(self, run: Run, path: str) -> str:
        return os.path.normpath(f"{prefix_of(run, self.folder)}/{path}")

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        permit = f"{RULE}{self.guard.id}"
        if effect.call and permit in effect.call.permits and point != "after_tool":
            return []
        held = run.history.round.held.get(effect.call.id) if effect.call and point == "before_tool" else None
        if held and permit in held.wanted:
            fired = [event for event in run.top.events(GuardFired) if event.rule == self.guard.id]
            return [Ask(self._reason(fired[-1].evidence) + _AGAIN, (permit,))]
        if self._hook:
            return await self._judge_by_command(self._hook, run, point, effect) if point == self._hook.on else []
        if point == "after_tool":
            return self._note_what_passed(run, effect)
        after = point in ("after_edit", "after_interruption")
        if after and effect.edit:
            return []

        # A person is asked before a command runs, if its words show what it would do.
        looks_ahead = (
            point == "before_tool" and (self._asks or self.guard.requires) and effect.command and run.workspace
        )
        prefix = prefix_of(run, self.folder)
        seen = rebased(foreseen(effect, run.files.root) if looks_ahead else effect, prefix)
        trail = self._trail(run) if self.guard.looks_at == "trail" else None
        hits = await asyncio.to_thread(self.guard.hits, seen, trail) if seen.files or not after else []
        if hits and self.guard.removes and effect.call:
            own = await asyncio.to_thread(self._own_lines, run, effect.call if after else None)
            hits = await asyncio.to_thread(self.guard.hits, seen, own)
        if not hits:
            return self._passed(run) if self.guard.had_its_chance(seen, trail) else []
        paths = {os.path.relpath(hit.path, prefix) for hit in hits if hit.path}
        failure = Fail(self.guard.explain(hits), after, paths if all(hit.path for hit in hits) else None)
        evidence = run.mask("\n".join(hit.evidence for hit in hits[:10]))
        return await self._fired(run, point, effect, evidence, failure, may_ask=not hits[0].broke)

    def _note_what_passed(self, run: Run, effect: Effect) -> list[Verdict]:
        changed = [FileEffect(path, None, None) for path in effect.paths]
        passed = passed_in(replace(effect, files=changed), effect.result.exit_code if effect.result else None)
        if self.guard.is_met_by(passed):
            run.top.record(GuardMet(rule=self.guard.id, commands=list(map(run.mask, passed))))
        return []

    def _trail(self, run: Run) -> Trail:
        trail = Trail()
        events: list[FilesChanged | GuardMet] = [*run.top.events(FilesChanged), *run.top.events(GuardMet)]
        for event in sorted(events, key=lambda it: it.seq):
            if isinstance(event, GuardMet):
                trail.ran(event.commands)
            elif event.cause != "hook":
                for change in to_files(event.changes):
                    # What git brings is no work, but it may undo the run's own, or bring that back.
                    if (path := self._seen(run, change.path)) in trail.at_first or not change.by_git:
                        trail.change(path, repr(change.before), repr(change.after))
        return trail

    def _own_lines(self, run: Run, but_for: Call | None) -> Trail:
        latest = {event.seq for event in recorded_for(run, but_for)} if but_for else set()
        changes = own_work(
            it for event in run.top.events(FilesChanged) if event.seq not in latest for it in event.changes
        )
        trail = Trail()
        trail.count_lines(texts_of([it for it in changes if self.reads(run, it.path)], store_of(run).objects))
        return trail

    async def _judge_by_command(self, hook: Hook, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        rest = self.guard.without_the_exempt(effect)
        is_allowed = effect.call and f"{RULE}{self.guard.id}" in effect.call.permits
        if is_allowed or rest is not effect or (ran := await hook.try_on(run, effect)) is None:
            return []
        if ran.outcome == "passed":
            return self._passed(run)
        failure = Fail(report(hook.name, ran.outcome, f"{self.guard.message}\n{ran.output}".strip()), hook.rollback)
        if ran.outcome == "failed":
            return await self._fired(run, point, effect, ran.output, failure)
        run.record(ran)
        return [] if self.watched else [failure]

    def _passed(self, run: Run) -> list[Verdict]:
        if all(event.rule != self.guard.id for event in run.top.events(GuardPassed)):
            run.top.record(GuardPassed(rule=self.guard.id))
        return []

    def _reason(self, evidence: str) -> str:
        shown = clip(" ".join(evidence.split()), 300).rstrip(".")
        return f'it breaks the rule "{self.guard.id}": {self.guard.message} Here: {shown}'

    async def _fired(
        self, run: Run, point: Point, effect: Effect, evidence: str, failure: Fail, *, may_ask: bool = True
    ) -> list[Verdict]:
        asks = self._asks and may_ask and point not in ("before_commit", "after_interruption")
        action = "watched" if self.watched else "put back" if failure.revert else "asked" if asks else "blocked"
        model, step, call_id = run.setup.model.name, run.top.summary.steps, effect.call.id if effect.call else None
        event = GuardFired(
            rule=self.guard.id, evidence=evidence, action=action, model=model, step=step, call_id=call_id
        )
        # A question that has waited is asked again when the run resumes, which is no new firing.
        if not (
            asks
            and (self.guard.id, step, call_id) in [(it.rule, it.step, it.call_id) for it in run.top.events(GuardFired)]
        ):
            run.top.record(event)
        if not asks:
            return [] if self.watched else [failure]
        permit = f"{RULE}{self.guard.id}"
        if point == "before_tool":
            return [Ask(self._reason(evidence), (permit,))]
        if point != "before_stop":
            return [replace(failure, revert=True, paths=None, wanted=permit)]
        # An answer stands until something changes.
        state = f"{run.id}~{sum(bool(event.changes) for event in run.top.events(FilesChanged))}"
        answer = await ask(run, Call("stop", "Stopping", {}), "approval", self._reason(evidence), call_key=state)
        return [] if answer.approved else [Fail(f"{failure.text}\n{answer.text or _DECLINED}")]
