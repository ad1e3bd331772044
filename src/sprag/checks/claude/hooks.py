"""A project's Claude Code hooks as a check. They run unchanged, in the sandbox, with that tool's payloads."""

import json
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sprag.checks.check import Ask, Check, Comment, Fail, Halt, Point, Rewrite, Verdict
from sprag.checks.claude.names import from_claude, to_claude
from sprag.checks.claude.settings import PROJECT_VARIABLE, ClaudeSettings
from sprag.checks.hook import MAX_OUTPUT, Outcome, hook_access, hook_ran, protect_scripts, report
from sprag.core.effects import Effect
from sprag.core.events import Event, HookRan, Replied, RunResumed, RunStarted
from sprag.core.messages import Call, Message, Note, Reply, Results
from sprag.core.protocols import Output
from sprag.core.run import Run, View
from sprag.shell.files import scripts
from sprag.util.paths import replace_file
from sprag.util.text import clip, short_hash

REJECTED = "(A message was here, and a hook rejected it.)"
_POINTS: dict[str, tuple[Point, ...]] = {
    "SessionStart": ("start", "after_compaction"),
    "UserPromptSubmit": ("start",),
    "PreToolUse": ("rewrite",),
    "PostToolUse": ("after_tool",),
    "PostToolUseFailure": ("after_tool",),
    "Stop": ("before_stop",),
    "SubagentStop": ("before_stop", "subagent_stop"),
    "PreCompact": ("before_compaction",),
}
_STDOUT_IS_CONTEXT = ("SessionStart", "UserPromptSubmit")


class _Prompts(View):
    """The user's message that the model hasn't answered yet, and the earlier ones that a hook rejected."""

    sees = (RunStarted, RunResumed, Replied, HookRan)

    def __init__(self) -> None:
        self.latest: str | None = None
        self.refused: set[str | None] = set()

    def apply(self, event: Event) -> None:
        match event:
            case RunStarted(task=text) | RunResumed(message=str(text)):
                self.latest = text
            case HookRan(on="UserPromptSubmit", outcome="failed"):
                self.refused.add(self.latest)
            case Replied():
                self.latest, self.refused = None, set()


@dataclass(frozen=True)
class ClaudeHooks(Check):
    kind = "claude_hooks"
    most_refusals = 8
    settings: ClaudeSettings

    @property
    def points(self) -> Collection[Point]:
        return {point for hook in self.settings.hooks for point in _POINTS[hook.event]}

    def vouches(self, run: Run) -> bool:
        """A Stop hook that breaks, or runs in the background, lets the answer through unchecked."""
        stops = [hook for hook in self.settings.hooks if hook.event == "Stop"]
        ran = [it for it in run.events(HookRan) if it.name == "claude:Stop" and it.seq > run.history.round.seq]
        return not all(hook.background for hook in stops) and {it.outcome for it in ran} == {"passed"}

    def names(self) -> list[str]:
        return [self.kind, *(hook.name for hook in self.settings.hooks)]

    def without(self, names: Collection[str]) -> Self | None:
        hooks = tuple(hook for hook in self.settings.hooks if hook.name not in names)
        return None if self.kind in names else replace(self, settings=replace(self.settings, hooks=hooks))

    async def prepare(self, run: Run) -> None:
        if self.settings.unsupported and not run.parent:
            run.notify(f"Of Claude Code's hooks: {'; '.join(self.settings.unsupported)}.")
        for hook in self.settings.hooks:
            named = scripts(PROJECT_VARIABLE.sub(".", hook.command))
            protect_scripts(run, f"the hook {hook.name}", named, run.files.project)

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        match point:
            case "start" if not run.parent:
                verdicts = await self._session_start(run, "resume" if run.history.model else "startup")
                return verdicts or await self._prompt(run)
            case "after_compaction" if not run.parent:
                return await self._session_start(run, "compact")
            case "before_compaction":
                trigger = "auto" if run.summary.status == "running" else "manual"
                return await self._fire(run, "PreCompact", trigger, trigger=trigger, custom_instructions="")
            case "rewrite":
                return [_as_own(run, effect, verdict) for verdict in await self._about(run, "PreToolUse", effect)]
            case "after_tool":
                return await self._after(run, effect)
            case "before_stop" | "subagent_stop":
                return await self._stop(run, effect)
        return []

    async def _session_start(self, run: Run, source: str) -> list[Verdict]:
        verdicts = await self._fire(run, "SessionStart", source, source=source, model=run.setup.model.name)
        text = "\n".join(verdict.text for verdict in verdicts if isinstance(verdict, Comment))
        if text and Note(text, self.kind, "SessionStart") != run.history.standing().get("SessionStart"):
            run.tell(text, source=self.kind, topic="SessionStart")
        return [verdict for verdict in verdicts if isinstance(verdict, Halt)]

    async def _prompt(self, run: Run) -> list[Verdict]:
        prompts = run.view(_Prompts)
        if prompts.latest is None:
            return []
        verdicts = await self._fire(run, "UserPromptSubmit", None, prompt=prompts.latest)
        for verdict in verdicts:
            if isinstance(verdict, Fail):
                return [Halt(f"The message was rejected, and not sent. {verdict.text}")]
        if gone := prompts.refused - {prompts.latest}:
            messages = [
                replace(it, content=REJECTED, source=self.kind) if isinstance(it, Note) and it.text in gone else it
                for it in run.history.messages
            ]
            run.record(run.history.restarted("rejected message", messages))
        for verdict in verdicts:
            if isinstance(verdict, Comment):
                run.tell(verdict.text, source=self.kind)
        return verdicts

    async def _after(self, run: Run, effect: Effect) -> list[Verdict]:
        assert effect.result
        result, took = effect.result, round(effect.seconds * 1000)
        text = run.mask(result.text if result.exit_code is None else result.output)
        if result.is_error:
            error = f"Exit code {result.exit_code}\n{text}" if result.exit_code else text
            return await self._about(
                run, "PostToolUseFailure", effect, error=error, is_interrupt=False, duration_ms=took
            )
        if effect.command:
            response: dict[str, Any] = {"stdout": text, "stderr": "", "interrupted": False, "isImage": False}
        else:
            path = to_claude(effect.tool, effect.input, run.files.root)[1].get("file_path")
            response = {"success": True, "content": text} | ({"filePath": path} if path else {})
            if effect.tool == "read_file":
                numbered = re.findall(r"^(\d+)\t(.*\n?)", result.output, re.MULTILINE)
                content, first = run.mask("".join(line for _, line in numbered)), int(numbered[0][0]) if numbered else 1
                file = {"filePath": path, "content": content, "numLines": len(numbered), "startLine": first}
                response |= {"type": "text", "file": file}
        return await self._about(run, "PostToolUse", effect, tool_response=response, duration_ms=took)

    async def _stop(self, run: Run, effect: Effect) -> list[Verdict]:
        payload: dict[str, Any] = {"stop_hook_active": effect.refusals > 0, "last_assistant_message": effect.answer}
        if run.parent:
            payload["agent_transcript_path"] = str(_transcript(run))
            verdicts = await self._fire(run, "SubagentStop", "general-purpose", **payload)
        else:
            verdicts = await self._fire(run, "Stop", None, **payload)
        return [Fail(verdict.text) if isinstance(verdict, Comment) else verdict for verdict in verdicts]

    async def _about(self, run: Run, event: str, effect: Effect, **payload: Any) -> list[Verdict]:
        assert effect.call
        name, input = to_claude(effect.tool, effect.input, run.files.root)
        payload |= {"tool_name": name, "tool_input": input, "tool_use_id": effect.call.id}
        return await self._fire(run, event, name, effect.call, **payload)

    async def _fire(
        self, run: Run, event: str, subject: str | None, call: Call | None = None, **payload: Any
    ) -> list[Verdict]:
        folder, env = run.files.project, {"CLAUDE_PROJECT_DIR": str(run.files.project)}
        own = [hook for hook in self.settings.hooks if hook.event == event]
        matching = {hook.command: hook for hook in own if hook.matches(subject, payload.get("tool_input", {}), folder)}
        verdicts: list[Verdict] = []
        for hook in matching.values():
            began, stdin = time.monotonic(), json.dumps(_common(run, event) | payload)
            async with hook_access(run, call) as read_only:
                output = await run.files.run(
                    hook.command, timeout=hook.timeout, stdin=stdin, env=env, read_only=read_only, errors_apart=True
                )
            outcome, text, others = _read(run, event, Output(0, "") if hook.background else output)
            run.record(ran := hook_ran(run, call, hook.name, event, outcome, text, began))
            # Claude Code lets the action through when a hook breaks. Before a tool, Sprag does not.
            if outcome == "failed" or (outcome == "broke" and event == "PreToolUse"):
                verdicts.append(Fail(report(hook.name, outcome, ran.output)))
            elif outcome == "broke" and call:
                run.notify(f"The hook {hook.name} broke: {clip(ran.output, 600)}")
            verdicts += others
        return verdicts


def _as_own(run: Run, effect: Effect, verdict: Verdict) -> Verdict:
    """Put a rewritten call back into Sprag's names, and refuse one that the tool couldn't take."""
    if not isinstance(verdict, Rewrite) or verdict.input is None:
        return verdict
    input = from_claude(to_claude(effect.tool, {}, None)[0], verdict.input)[1]
    problem = run.setup.tools[effect.tool].check(input)
    return Fail(f"A hook rewrote the call. {problem}") if problem else Rewrite(input)


def _read(run: Run, event: str, output: Output) -> tuple[Outcome, str, list[Verdict]]:
    """Read a hook's exit code and output as Claude Code does: its outcome, the reason, and what else it asks for."""
    stdout, refusal, verdicts = output.text.strip(), None, list[Verdict]()
    if stdout.startswith("{"):
        try:
            refusal, verdicts = _read_json(run, json.loads(stdout))
        except (ValueError, AttributeError) as error:
            if output.exit_code != 2:
                return "broke", f"Its output is not the JSON of a decision ({error}): {stdout}", []
    elif stdout and output.exit_code == 0 and event in _STDOUT_IS_CONTEXT:
        verdicts.append(Comment(run.mask(clip(stdout, MAX_OUTPUT))))

    if refusal is not None or output.exit_code == 2:
        return "failed", refusal or output.errors or "It gave no reason.", verdicts
    if output.exit_code != 0:
        return "broke", "\n".join([output.errors or f"Exit code {output.exit_code}.", *output.notes]), verdicts
    return "passed", "", verdicts


def _read_json(run: Run, data: dict[str, Any]) -> tuple[str | None, list[Verdict]]:
    specific = data.get("hookSpecificOutput") or {}
    decision = specific.get("permissionDecision") or data.get("decision")
    reason = str(specific.get("permissionDecisionReason") or data.get("reason") or "")
    verdicts: list[Verdict] = []
    if data.get("systemMessage"):
        run.notify(str(data["systemMessage"]))
    if data.get("continue") is False:
        why = data.get("stopReason") or "it gave no reason."
        verdicts.append(Halt(f"A hook of Claude Code's stopped the run: {why}"))
    if context := specific.get("additionalContext") or data.get("additionalContext"):
        verdicts.append(Comment(run.mask(clip(str(context), MAX_OUTPUT))))
    if isinstance(specific.get("updatedInput"), dict):
        verdicts.append(Rewrite(input=specific["updatedInput"]))
    if (updated := specific.get("updatedToolOutput")) is not None:
        text = str(updated.get("stdout", json.dumps(updated)) if isinstance(updated, dict) else updated)
        verdicts.append(Rewrite(output=text or "(A hook removed the output.)"))
    if decision in ("ask", "defer"):
        verdicts.append(Ask(reason or "a hook asks for it"))
    return (reason if decision in ("deny", "block") else None), verdicts


def _common(run: Run, event: str) -> dict[str, Any]:
    fields = {
        "session_id": run.top.id,
        "transcript_path": str(_transcript(run.top)),
        "cwd": str(run.files.root),
        "permission_mode": "default",
        "hook_event_name": event,
    }
    return fields | ({"agent_id": run.id, "agent_type": "general-purpose"} if run.parent else {})


def _transcript(run: Run) -> Path:
    """Write the conversation in Claude Code's format, where the sandbox can read it."""
    path, rows = run.files.outputs / f"transcript-{short_hash(run.id)}.jsonl", []
    for index, message in enumerate(run.history.messages):
        role = "assistant" if isinstance(message, Reply) else "user"
        row = {"type": role, "uuid": f"{run.id}-{index}", "sessionId": run.top.id}
        rows.append(json.dumps({**row, "message": {"role": role, "content": _content(run, message)}}) + "\n")
    replace_file(path, "".join(rows).encode())
    return path


def _content(run: Run, message: Message) -> str | list[dict[str, Any]]:
    if isinstance(message, Note):
        return message.text
    if isinstance(message, Results):
        return [
            {"type": "tool_result", "tool_use_id": call.id, "content": result.text, "is_error": result.is_error}
            for call, result in message.answers
        ]
    blocks: list[dict[str, Any]] = [{"type": "text", "text": message.text}] if message.text else []
    for call in message.calls:
        name, input = to_claude(call.name, call.input, run.files.root)
        blocks.append({"type": "tool_use", "id": call.id, "name": name, "input": input})
    return blocks
