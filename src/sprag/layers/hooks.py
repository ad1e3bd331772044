"""Runs the hooks at their points. One that passes is silent; one that fails or breaks is put in front of the model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from sprag.core.commands import scripts
from sprag.core.errors import RunStopped, UsageError
from sprag.core.events import HookRan
from sprag.core.hook import Hook, HookEvent
from sprag.core.layer import Layer, NextRun, NextTool, Setup
from sprag.core.messages import Call, ToolResult
from sprag.core.paths import matcher
from sprag.core.run import Run
from sprag.core.text import clip

FAILED = 'The hook "{name}" failed:\n{output}'
BROKE = (
    'The hook "{name}" broke, which counts as failing:\n{output}\n'
    "To mend it, the user must correct its `run` or raise its `timeout`, or resume with `--without {name}`."
)
BLOCKED = "The call did not run. {reports}"
NOT_FINISHED = "You have not finished. {reports}\nFix the cause, then give your answer again."


@dataclass(frozen=True)
class Hooks(Layer):
    hooks: Sequence[Hook] = ()
    most_refusals: int = 5

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        for hook in self.hooks:
            _protect_scripts(run, hook)
        refusals = 0
        while True:
            output = await next(run, setup)
            answer = run.history.last_word.text if run.history.last_word else ""
            failures = await self._check(run, HookEvent("before_stop", run.id, answer=answer))
            if not failures:
                return output
            refusals += 1
            if refusals == self.most_refusals:
                raise RunStopped(f"A stop hook refused the answer {refusals} times. {clip(_report(failures), 1500)}")
            run.tell(NOT_FINISHED.format(reports=_report(failures)), source=self.name)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        event = HookEvent("before_tool", run.id, call.name, call.input, files=_named_files(run, call))
        if failures := await self._check(run, event, call):
            return ToolResult(BLOCKED.format(reports=_report(failures)), is_error=True)
        result = await next(run, call)
        if any(hook.on in ("after_tool", "after_edit") for hook in self.hooks):
            event = replace(event, on="after_tool", result=run.mask(result.text), files=result.changed or event.files)
            failures = await self._check(run, event, call)
            failures += await self._check(run, replace(event, on="after_edit"), call) if result.changed else []
        return result.adding(_report(failures), is_error=True) if failures else result

    async def _check(self, run: Run, event: HookEvent, call: Call | None = None) -> list[HookRan]:
        outcomes = []
        for hook in self.hooks:
            if own_event := _as_seen_by(hook, run, event):
                outcomes.append(await hook.check(run, own_event, call.id if call else None))
        return [ran for ran in outcomes if ran.outcome != "passed"]


def _as_seen_by(hook: Hook, run: Run, event: HookEvent) -> HookEvent | None:
    """The event with the files that concern this hook, or None if it doesn't apply."""
    tools = [hook.tool] if isinstance(hook.tool, str) else hook.tool
    if hook.on != event.on or (tools and event.tool and not any(fnmatchcase(event.tool, glob) for glob in tools)):
        return None
    files = list(event.files)
    if hook.folder and run.workspace:
        files = [os.path.relpath(run.workspace.root / name, hook.folder) for name in files]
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


def _protect_scripts(run: Run, hook: Hook) -> None:
    if run.workspace is None:
        if isinstance(hook.run, str):
            raise UsageError(f"The hook {hook.name} is a command, so the agent needs a workspace to run it in.")
        return
    names = scripts(hook.run) if hook.protects is None and isinstance(hook.run, str) else hook.protects or ()
    for name in names:
        # A virtualenv's programs are the project's tools, and the agent may have to install them.
        if not {".venv", "venv", "node_modules"} & set(name.split("/")):
            reason = f'the hook "{hook.name}" runs it (the user can lift this with `protects = []` on the hook)'
            run.workspace.protect((hook.folder or run.workspace.root) / name, reason)


def _report(failures: Sequence[HookRan]) -> str:
    texts = [
        (FAILED if ran.outcome == "failed" else BROKE).format(name=ran.name, output=ran.output) for ran in failures
    ]
    return "\n".join(texts)
