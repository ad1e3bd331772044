"""A run as a trajectory in ATIF 1.8, which Harbor reads. What the format has no field for goes under `extra`."""

from importlib.metadata import version
from typing import Any

from sprag.core import events
from sprag.core.history import Summary
from sprag.core.messages import Note
from sprag.core.protocols import Journal

Json = dict[str, Any]
_DECISIONS = (events.HookRan, events.GuardFired, events.Asked, events.Answered, events.Notice, events.Undone)


def trajectory(journal: Journal, run: Summary) -> Json:
    """The totals include subagents, whose own trajectories are inside this one."""
    steps = _Steps()
    for event in journal.read(run.id):
        steps.take(event)
    children = filter(None, map(journal.summary, steps.children))
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": run.id.partition("~")[0],
        "trajectory_id": run.id,
        "agent": {
            "name": "sprag",
            "version": version("sprag-harness"),
            "model_name": run.model or None,
            "tool_definitions": list(steps.tools.values()),
        },
        "steps": steps.all,
        "final_metrics": {
            "total_prompt_tokens": run.usage.input_tokens,
            "total_completion_tokens": run.usage.output_tokens,
            "total_cached_tokens": run.usage.cache_read_tokens,
            "total_cost_usd": run.cost,
            "total_steps": len(steps.all),
        },
        "subagent_trajectories": [trajectory(journal, child) for child in children],
        "extra": {"status": run.status, "reason": run.reason, "unchecked": run.unchecked},
    }


class _Steps:
    def __init__(self) -> None:
        self.all: list[Json] = []
        self.tools: dict[str, Json] = {}
        self.children: dict[str, None] = {}
        self._system = ""
        self._called: Json = {}
        self._results: dict[str | None, Json] = {}
        self._latest_reply: Json = {}

    def take(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(task=text) | events.RunResumed(message=str(text)):
                self._add(event, "user", text + "".join(part.text for part in event.attached))
            case events.TaskPrefaced():
                self.all[0]["message"] = f"{event.text} {self.all[0]['message']}"
            case events.NoteAdded(note=note):
                self._add(event, "user" if note.source == "user" else "system", note.text, extra={"from": note.source})
            case events.PrefixStarted():
                self._new_prompt(event)
            case events.ModelCalled(child=None):
                self._called = {"model_name": event.model, "metrics": _metrics(event), "llm_call_count": 1}
                if event.error or event.purpose != "step":
                    self._add(
                        event, "agent", "", **self._called, extra={"purpose": event.purpose, "error": event.error}
                    )
            case events.Replied(reply=reply):
                calls = [{"tool_call_id": it.id, "function_name": it.name, "arguments": it.input} for it in reply.calls]
                self._latest_reply = self._add(event, "agent", reply.text, **self._called, tool_calls=calls or None)
                self._results, self._called = {}, {}
            case events.CallFinished(result=result):
                details = {"is_error": result.is_error, "exit_code": result.exit_code, "changed": result.changed}
                self._result(event.call_id).update(content=result.text, extra=details)
            case events.ChildStarted() if event.child not in self.children:
                self.children[event.child] = None
                reference = {"subagent_trajectory_ref": [{"trajectory_id": event.child}]}
                if event.call_id:
                    self._result(event.call_id).update(reference)
                else:
                    self._add(event, "system", f"{event.name}: {event.task}", observation={"results": [reference]})
            case _ if isinstance(event, _DECISIONS) and self.all:
                decision = event.model_dump(mode="json", exclude={"run", "seq", "version"})
                (self._latest_reply or self.all[-1]).setdefault("extra", {}).setdefault("checks", []).append(decision)

    def _add(self, event: events.Event, source: str, message: str, **fields: Any) -> Json:
        step = {"step_id": len(self.all) + 1, "timestamp": event.time.isoformat(), "source": source, "message": message}
        self.all.append(step | fields)
        return self.all[-1]

    def _result(self, call_id: str) -> Json:
        if call_id not in self._results:
            self._results[call_id] = {"source_call_id": call_id}
            self._latest_reply.setdefault("observation", {"results": []})["results"].append(self._results[call_id])
        return self._results[call_id]

    def _new_prompt(self, event: events.PrefixStarted) -> None:
        for tool in event.tools:
            function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            self.tools[tool.name] = {"type": "function", "function": function}
        if event.system != self._system:
            self._system = event.system
            self._add(event, "system", event.system)
        if event.cause == "compaction":
            notes = [message for message in event.messages or () if isinstance(message, Note)]
            summary = "".join(note.text for note in notes if note.source == "summary")
            self._add(event, "system", summary, extra={"context_management": {"type": "compaction"}})
        elif event.cause == "attempt" and event.messages and isinstance(note := event.messages[-1], Note):
            self._add(event, "system", note.text, extra={"context_management": {"type": "attempt"}})


def _metrics(call: events.ModelCalled) -> Json:
    return {
        "prompt_tokens": call.usage.input_tokens,
        "completion_tokens": call.usage.output_tokens,
        "cached_tokens": call.usage.cache_read_tokens,
        "cost_usd": call.cost,
        "extra": {"cache_write_tokens": call.usage.cache_write_tokens, "seconds": call.seconds},
    }
