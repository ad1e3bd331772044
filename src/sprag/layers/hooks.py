"""Runs the hooks at their points. One that passes is silent; one that fails or breaks is put in front of the model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from sprag.core.commits import checking_commits
from sprag.core.errors import RunStopped, UsageError
from sprag.core.events import HookRan
from sprag.core.hook import BLOCKED, NOT_FINISHED, Hook, HookEvent, protect_scripts, report
from sprag.core.layer import Layer, NextRun, NextTool, Setup, owner
from sprag.core.messages import Call, ToolResult
from sprag.core.paths import matcher
from sprag.core.run import Run
from sprag.core.scripts import scripts
from sprag.core.text import clip, some
from sprag.core.watching import changes_by, take_back

ROLLED_BACK = "So this call's changes were taken back: {paths}"


@dataclass(frozen=True)
class Hooks(Layer):
    inherited = True
    hooks: Sequence[Hook] = ()
    most_refusals: int = 5
    title: str = "hooks"

    @property
    def name(self) -> str:
        return self.title

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        for hook in self.hooks:
            _prepare(run, hook)
        # A child does only part of the work, so the stop hooks wait for the run that they were set on.
        if owner(run, self) is not run:
            return await next(run, setup)
        refusals = 0
        while True:
            output = await next(run, setup)
            answer = run.history.last_word.text if run.history.last_word else ""
            failures = await self._check(run, HookEvent("before_stop", run.id, answer=answer))
            if not failures:
                return output
            refusals += 1
            if refusals == self.most_refusals:
                raise RunStopped(f"A stop hook refused the answer {refusals} times. {clip(report(failures), 1500)}")
            run.tell(NOT_FINISHED.format(reports=report(failures)), source=self.name)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if not self.hooks:
            return await next(run, call)
        event = HookEvent("before_tool", run.id, call.name, call.input, files=_named_files(run, call))
        if failures := await self._check(run, event, call):
            return ToolResult(BLOCKED.format(reports=report(failures)), is_error=True)

        async def judge_commit(files: Sequence[str]) -> str:
            return report(await self._check(run, replace(event, on="before_commit", files=files), call))

        points = {hook.on for hook in self.hooks}
        if "before_commit" in points:
            result = await checking_commits(run, call, next, judge_commit)
        else:
            result = await next(run, call)
        return await self._after(run, call, event, result) if points & {"after_tool", "after_edit"} else result

    async def _after(self, run: Run, call: Call, event: HookEvent, result: ToolResult) -> ToolResult:
        event = replace(event, on="after_tool", result=run.mask(result.text), files=result.changed or event.files)
        failures = await self._check(run, event, call)
        if result.changed:
            failures += await self._check(run, replace(event, on="after_edit"), call)
        if not failures:
            return result
        result = result.adding(report(failures), is_error=True)
        if not (
            result.changed and any(hook.rollback for hook in self.hooks for ran in failures if ran.name == hook.name)
        ):
            return result
        if not run.checkpointing:
            run.notify("A hook asks for a rollback, which needs the checkpoints layer. The edit stays.")
            return result
        paths = await take_back(run, call, changes_by(run, call), "rollback")
        left = tuple(path for path in result.changed if path not in paths)
        return replace(result.adding(ROLLED_BACK.format(paths=some(paths))), changed=left)

    async def _check(self, run: Run, event: HookEvent, call: Call | None = None) -> list[HookRan]:
        outcomes = []
        for hook in self.hooks:
            if own_event := _as_seen_by(hook, run, event):
                outcomes.append(await hook.check(run, own_event, call))
        return [ran for ran in outcomes if ran.outcome != "passed"]


def _as_seen_by(hook: Hook, run: Run, event: HookEvent) -> HookEvent | None:
    """The event with the files that concern this hook, or None if it doesn't apply."""
    tools = [hook.tool] if isinstance(hook.tool, str) else hook.tool
    if hook.on != event.on or (tools and event.tool and not any(fnmatchcase(event.tool, glob) for glob in tools)):
        return None
    files = list(event.files)
    if hook.folder and run.workspace:
        files = [os.path.relpath(run.workspace.root / name, run.folder(hook.folder)) for name in files]
    if hook.files and event.on != "before_stop":
        files = list(matcher(hook.files).match_files(files))
        if not files:
            return None
    return replace(event, files=files)


def _named_files(run: Run, call: Call) -> list[str]:
    path = call.input.get("path")
    if run.workspace is None or not isinstance(path, str) or "\0" in path:
        return []
    return [os.path.relpath(os.path.realpath(run.workspace.root / path), run.workspace.root)]


def _prepare(run: Run, hook: Hook) -> None:
    if isinstance(hook.run, str) and run.workspace is None:
        raise UsageError(f"The hook {hook.name} is a command, so the agent needs a workspace to run it in.")
    names = scripts(hook.run) if hook.protects is None and isinstance(hook.run, str) else hook.protects or ()
    if run.workspace:
        who = f'the hook "{hook.name}" (unless the user sets its `protects`)'
        protect_scripts(run, who, names, run.folder(hook.folder))
