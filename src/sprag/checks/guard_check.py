"""A guard as a check of a live run. File tools are judged before they write; any other call, by what it changed."""

import asyncio
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sprag.checks.check import Check, Fail, Point, Verdict
from sprag.checks.foresight import rebased
from sprag.checks.guard import Guard
from sprag.checks.hook import Hook, prefix_of, report
from sprag.core.effects import Effect
from sprag.core.events import GuardFired, GuardPassed
from sprag.core.run import Run
from sprag.workspace.checkpoints import store_of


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
            return self._hook.points
        if self.guard.looks_at == "command":
            return ["before_tool"]
        return ("before_tool", "after_edit", "after_interruption")

    def names(self) -> list[str]:
        # A trial leaves a rule out and watches its guard, under the one name.
        return [self.kind] if self.watched else [self.kind, self.guard.id]

    def prepare(self, run: Run) -> None:
        if self._hook:
            self._hook.prepare(run)
        elif run.workspace:
            # A guard that names a dependency or build folder must see into it.
            globs = self.guard.protects or self.guard.files or ()
            names = {
                part
                for glob in ([globs] if isinstance(globs, str) else globs)
                if glob[:1] != "!"
                for part in glob.split("/")
            }
            store_of(run).enter_also(names)

    def reads(self, run: Run, path: str) -> bool:
        if self._hook or self.guard.looks_at == "command":
            return False
        return self.guard.covers(os.path.normpath(f"{prefix_of(run, self.folder)}/{path}"))

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        if self._hook:
            return await self._judge_by_command(self._hook, run, effect)
        after = point != "before_tool"
        if after and effect.edit:
            return []

        prefix = prefix_of(run, self.folder)
        effect = rebased(effect, prefix)
        hits = await asyncio.to_thread(self.guard.hits, effect) if effect.files or not after else []
        if not hits:
            return self._passed(run) if self.guard.had_its_chance(effect) else []
        paths = {os.path.relpath(hit.path, prefix) for hit in hits if hit.path}
        failure = Fail(self.guard.explain(hits), after, paths if all(hit.path for hit in hits) else None)
        return self._fired(run, effect, run.mask("\n".join(hit.evidence for hit in hits[:10])), failure)

    async def _judge_by_command(self, hook: Hook, run: Run, effect: Effect) -> list[Verdict]:
        ran = await hook.try_on(run, effect)
        if ran is None:
            return []
        if ran.outcome == "passed":
            return self._passed(run)
        failure = Fail(report(hook.name, ran.outcome, f"{self.guard.message}\n{ran.output}".strip()), hook.rollback)
        if ran.outcome == "failed":
            return self._fired(run, effect, ran.output, failure)
        run.record(ran)
        return [] if self.watched else [failure]

    def _passed(self, run: Run) -> list[Verdict]:
        if all(event.rule != self.guard.id for event in run.top.events(GuardPassed)):
            run.top.record(GuardPassed(rule=self.guard.id))
        return []

    def _fired(self, run: Run, effect: Effect, evidence: str, failure: Fail) -> list[Verdict]:
        action = "watched" if self.watched else "put back" if failure.revert else "blocked"
        model, step, call_id = run.setup.model.name, run.top.summary.steps, effect.call.id if effect.call else None
        event = GuardFired(
            rule=self.guard.id, evidence=evidence, action=action, model=model, step=step, call_id=call_id
        )
        run.top.record(event)
        return [] if self.watched else [failure]
