"""Runs a project's Claude Code hooks unchanged, in the sandbox, with Claude Code's tool names and payloads."""

import re
import time
from dataclasses import dataclass, field, replace
from typing import Any

from sprag.core.claude import from_claude, to_claude
from sprag.core.errors import RunStopped
from sprag.core.events import Event, HookRan, PrefixStarted, Replied, RunResumed, RunStarted
from sprag.core.history import View
from sprag.core.hook import BLOCKED, NOT_FINISHED, protect_scripts, report
from sprag.core.layer import Layer, NextModel, NextRun, NextTool, Setup
from sprag.core.messages import Call, Note, Reply, Request, ToolResult
from sprag.core.people import ask, denial
from sprag.core.run import Run
from sprag.core.scripts import scripts
from sprag.layers.claude_hooks.firing import Verdict, fire, transcript
from sprag.layers.claude_hooks.settings import ClaudeSettings

__all__ = ["ClaudeHooks", "ClaudeSettings"]

REJECTED = "(A message was here, and a hook rejected it.)"
_MOST_REFUSALS = 8
_EXIT_CODE = re.compile(r"\n\[exit code (\d+)\]")


class _Session(View):
    sees = (RunStarted, RunResumed, Replied, HookRan, PrefixStarted)

    def __init__(self) -> None:
        self.prompt: str | None = None
        self.refused = False
        self.rejected: set[str] = set()
        self.compacted = False
        self.stop: Verdict | None = None

    def apply(self, event: Event) -> None:
        match event:
            case RunStarted(task=text) | RunResumed(message=str(text)):
                self.rejected |= {self.prompt} if self.refused and self.prompt else set()
                self.prompt, self.refused = text, False
            case HookRan(on="UserPromptSubmit", outcome="failed"):
                self.refused = True
            case PrefixStarted(cause="compaction"):
                self.compacted = True
            case Replied():
                self.prompt, self.refused, self.compacted, self.rejected = None, False, False, set()


@dataclass(frozen=True)
class ClaudeHooks(Layer):
    """It goes inside Compaction, to see it coming, and outside Approvals, since a hook can rewrite a call."""

    inherited = True
    settings: ClaudeSettings = field(default_factory=ClaudeSettings)

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        hooks = self.settings.hooks
        if self.settings.unsupported and not run.parent:
            run.notify(f"Of Claude Code's hooks: {'; '.join(self.settings.unsupported)}.")
        if not hooks:
            return await next(run, setup)
        if not run.parent:
            await self._begin(run)
        for refusals in range(_MOST_REFUSALS):
            output = await next(run, setup)
            verdict = await self._stop(run, active=refusals > 0)
            if verdict.halt is not None or not (verdict.refusals or verdict.context):
                verdict.halt_if_asked()
                return output
            reports = "\n".join([report(verdict.refusals), *verdict.context])
            run.tell(NOT_FINISHED.format(reports=reports.strip()), source="hooks")
        raise RunStopped(f"A Stop hook refused the answer {_MOST_REFUSALS} times. {reports}")

    async def _begin(self, run: Run) -> None:
        project = run.files.project
        for hook in self.settings.hooks:
            named = scripts(re.sub(r"\$\{?CLAUDE_PROJECT_DIR\}?", ".", hook.command))
            protect_scripts(run, f"the hook {hook.name}", named, project)
        await self._session_start(run, "resume" if run.history.model else "startup")
        session = run.view(_Session)
        if session.prompt is None:
            return
        verdict = await fire(run, self.settings.hooks, "UserPromptSubmit", None, prompt=session.prompt)
        verdict.halt_if_asked()
        if verdict.refusals:
            raise RunStopped(f"The message was rejected, and not sent. {report(verdict.refusals)}")
        if gone := session.rejected - {session.prompt}:
            messages = [
                replace(it, text=REJECTED, source=self.name) if isinstance(it, Note) and it.text in gone else it
                for it in run.history.messages
            ]
            run.record(run.history.restarted("rejected message", messages))
        for text in verdict.context:
            run.tell(text, source=self.name)

    async def _session_start(self, run: Run, source: str) -> None:
        verdict = await fire(
            run, self.settings.hooks, "SessionStart", source, source=source, model=run.setup.model.name
        )
        verdict.halt_if_asked()
        note = Note("\n".join(verdict.context), self.name, "SessionStart")
        if note.text and note != run.history.standing().get("SessionStart"):
            run.tell(note.text, source=note.source, topic=note.topic)

    async def _stop(self, run: Run, *, active: bool) -> Verdict:
        last = run.history.last_word
        payload: dict[str, Any] = {"stop_hook_active": active, "last_assistant_message": last.text if last else ""}
        if run.parent:
            payload["agent_transcript_path"] = str(transcript(run))
            return await fire(run, self.settings.hooks, "SubagentStop", "general-purpose", **payload)
        return await fire(run, self.settings.hooks, "Stop", None, **payload)

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if self.settings.hooks and (stop := run.view(_Session).stop):
            stop.halt_if_asked()
        if self.settings.hooks and request.purpose == "summary":
            trigger = "auto" if run.summary.status == "running" else "manual"
            verdict = await fire(
                run, self.settings.hooks, "PreCompact", trigger, trigger=trigger, custom_instructions=""
            )
            if verdict.refusals:
                return Reply()
        elif self.settings.hooks and not run.parent and run.view(_Session).compacted:
            await self._session_start(run, "compact")
        return await next(run, request)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if not self.settings.hooks:
            return await next(run, call)
        before = run.view(_Session).stop or await self._about(run, call, "PreToolUse")
        before.halt_if_asked()
        if before.refusals:
            return ToolResult(BLOCKED.format(reports=report(before.refusals)), is_error=True)
        if before.input is not None:
            call = replace(call, input=from_claude(to_claude(call.name, {}, None)[0], before.input)[1])
            if problem := run.setup.tools[call.name].check(call.input):
                return ToolResult(f"A hook rewrote the call. {problem}", is_error=True)
        if before.ask and not (answer := await ask(run, call, "approval", before.ask)).approved:
            return denial(answer)
        began = time.monotonic()
        result = await next(run, call)
        if call.id in run.history.round.started:
            result = await self._after(run, call, result, round((time.monotonic() - began) * 1000))
        return result.adding("\n".join(before.context)) if before.context else result

    async def _after(self, run: Run, call: Call, result: ToolResult, milliseconds: int) -> ToolResult:
        text, *rest = _EXIT_CODE.split(run.mask(result.text)) if call.name == "run_bash" else [run.mask(result.text)]
        code = int(rest[-2]) if rest else None
        if code or (code is None and result.is_error and not result.changed):
            error = f"Exit code {code}\n{text}" if code else text
            verdict = await self._about(
                run, call, "PostToolUseFailure", error=error, is_interrupt=False, duration_ms=milliseconds
            )
        else:
            verdict = await self._about(
                run, call, "PostToolUse", tool_response=_response(run, call, text), duration_ms=milliseconds
            )
        if verdict.halt is not None:
            # The call's result must be recorded first, or it would read as interrupted.
            run.view(_Session).stop = verdict
        if verdict.output is not None:
            result = replace(result, text=verdict.output or "(A hook removed the output.)")
        said = "\n".join([report(verdict.refusals), *verdict.context]).strip()
        return result.adding(said, is_error=bool(verdict.refusals)) if said else result

    async def _about(self, run: Run, call: Call, event: str, **payload: Any) -> Verdict:
        name, input = to_claude(call.name, call.input, run.files.root)
        return await fire(
            run,
            self.settings.hooks,
            event,
            name,
            call,
            tool_name=name,
            tool_input=input,
            tool_use_id=call.id,
            **payload,
        )


def _response(run: Run, call: Call, text: str) -> dict[str, Any]:
    if call.name == "run_bash":
        return {"stdout": text, "stderr": "", "interrupted": False, "isImage": False}
    path = to_claude(call.name, call.input, run.files.root)[1].get("file_path")
    return {"success": True, "content": text} | ({"filePath": path} if path else {})
