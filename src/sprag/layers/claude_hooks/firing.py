"""Running Claude Code's hooks for one event, and reading their exit codes and JSON as it does."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sprag.core import state
from sprag.core.claude import to_claude
from sprag.core.errors import RunStopped
from sprag.core.events import HookRan
from sprag.core.hook import MAX_OUTPUT, Outcome, run_check
from sprag.core.messages import Call, Note, Reply
from sprag.core.protocols import Output
from sprag.core.run import Run
from sprag.core.text import clip
from sprag.layers.claude_hooks.settings import ClaudeHook

_PASSED: tuple[Outcome, str] = ("passed", "")
_STDOUT_IS_CONTEXT = ("SessionStart", "UserPromptSubmit")


@dataclass
class Verdict:
    """What an event's hooks said, taken together."""

    refusals: list[HookRan] = field(default_factory=list)
    context: list[str] = field(default_factory=list)
    ask: str | None = None
    input: dict[str, Any] | None = None
    output: str | None = None
    halt: str | None = None

    def halt_if_asked(self) -> None:
        if self.halt is not None:
            raise RunStopped(f"A hook of Claude Code's stopped the run: {self.halt}")


async def fire(
    run: Run, hooks: Sequence[ClaudeHook], event: str, subject: str | None, call: Call | None = None, **payload: Any
) -> Verdict:
    verdict = Verdict()
    folder = run.files.project
    matching = {
        hook.command: hook
        for hook in hooks
        if hook.event == event and hook.matches(subject, payload.get("tool_input", {}), folder)
    }
    for hook in matching.values():
        began = time.monotonic()
        output = await run_check(
            run,
            call,
            hook.command,
            timeout=hook.timeout,
            stdin=json.dumps(_common(run, event) | payload),
            env={"CLAUDE_PROJECT_DIR": str(folder)},
            errors_apart=True,
        )
        outcome, text = _PASSED if hook.background else _judge(run, event, output, verdict)
        ran = HookRan(
            name=hook.name,
            on=event,
            outcome=outcome,
            output=clip(run.mask(text), MAX_OUTPUT),
            call_id=call.id if call else None,
            seconds=round(time.monotonic() - began, 3),
        )
        run.record(ran)
        # Claude Code lets the action through when a hook breaks. Before a tool, Sprag does not.
        if outcome == "failed" or (outcome == "broke" and event == "PreToolUse"):
            verdict.refusals.append(ran)
    return verdict


def _judge(run: Run, event: str, output: Output, verdict: Verdict) -> tuple[Outcome, str]:
    stdout, refusal = output.text.strip(), None
    if stdout.startswith("{"):
        try:
            refusal = _take_json(run, json.loads(stdout), verdict)
        except (ValueError, AttributeError) as error:
            if output.exit_code != 2:
                return "broke", f"Its output is not the JSON of a decision ({error}): {stdout}"
    elif stdout and output.exit_code == 0 and event in _STDOUT_IS_CONTEXT:
        verdict.context.append(run.mask(clip(stdout, MAX_OUTPUT)))
    if refusal is not None or output.exit_code == 2:
        return "failed", refusal or output.errors or "It gave no reason."
    if output.exit_code != 0:
        return "broke", "\n".join([output.errors or f"Exit code {output.exit_code}.", *output.notes])
    return _PASSED


def _take_json(run: Run, data: dict[str, Any], verdict: Verdict) -> str | None:
    """Add what the JSON says to the verdict. If it refuses, return its reason."""
    specific = data.get("hookSpecificOutput") or {}
    decision = specific.get("permissionDecision") or data.get("decision")
    reason = str(specific.get("permissionDecisionReason") or data.get("reason") or "")
    if data.get("systemMessage"):
        run.notify(str(data["systemMessage"]))
    if data.get("continue") is False:
        verdict.halt = str(data.get("stopReason") or "it gave no reason.")
    if context := specific.get("additionalContext") or data.get("additionalContext"):
        verdict.context.append(run.mask(clip(str(context), MAX_OUTPUT)))
    if isinstance(specific.get("updatedInput"), dict):
        verdict.input = specific["updatedInput"]
    if (updated := specific.get("updatedToolOutput")) is not None:
        verdict.output = str(updated.get("stdout", json.dumps(updated)) if isinstance(updated, dict) else updated)
    if decision in ("ask", "defer"):
        verdict.ask = reason or "a hook asks for it"
    return reason if decision in ("deny", "block") else None


def _common(run: Run, event: str) -> dict[str, Any]:
    fields = {
        "session_id": run.top.id,
        "transcript_path": str(transcript(run.top)),
        "cwd": str(run.files.root),
        "permission_mode": "default",
        "hook_event_name": event,
    }
    return fields | ({"agent_id": run.id, "agent_type": "general-purpose"} if run.parent else {})


def transcript(run: Run) -> Path:
    """The conversation in Claude Code's format, where the sandbox can read it."""
    path = run.files.outputs / f"transcript-{state.key(run.id)}.jsonl"
    lines = (
        {
            "type": role,
            "uuid": f"{run.id}-{index}",
            "sessionId": run.top.id,
            "message": {"role": role, "content": content},
        }
        for index, (role, content) in enumerate(_messages(run))
    )
    draft = path.with_suffix(".new")
    draft.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return draft.replace(path)


def _messages(run: Run) -> Iterator[tuple[str, Any]]:
    for message in run.history.messages:
        if isinstance(message, Note):
            yield "user", message.text
        elif isinstance(message, Reply):
            blocks: list[dict[str, Any]] = [{"type": "text", "text": message.text}] if message.text else []
            for call in message.calls:
                name, input = to_claude(call.name, call.input, run.files.root)
                blocks.append({"type": "tool_use", "id": call.id, "name": name, "input": input})
            yield "assistant", blocks
        else:
            yield (
                "user",
                [
                    {"type": "tool_result", "tool_use_id": call.id, "content": result.text, "is_error": result.is_error}
                    for call, result in message.answers
                ],
            )
