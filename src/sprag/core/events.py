"""Everything that happens in a run. The journal stores these, and all else is a view of them."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from sprag.core.effects import Change, GitChange
from sprag.core.messages import Call, Message, Note, Part, Reply, ToolResult, ToolSpec, Usage
from sprag.errors import Status

# Format 1 stores a call's key under the name "place".
_CALL_KEY = Field(validation_alias=AliasChoices("call_key", "place"), serialization_alias="place")
Scope = Literal["once", "run", "always"]
_classes: dict[str, type["Event"]] = {}


class Event(BaseModel):
    """Subclass it with a `type` of your own to remember something. `run`, `seq` and `time` are set on recording."""

    # Unknown fields and types are kept, so that a reader never loses what another program wrote.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, serialize_by_alias=True)

    type: str
    version: int = 1
    run: str = ""
    seq: int = 0
    time: datetime = datetime.fromtimestamp(0, UTC)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        _classes[cls.type_name()] = cls

    @classmethod
    def type_name(cls) -> str:
        return str(cls.model_fields["type"].default)


def decode(text: str) -> Event:
    data = json.loads(text)
    return _classes.get(data["type"], Event).model_validate(data)


class RunStarted(Event):
    """The first event. `settings` is what the command line needs to resume the run as it was started.

    With `plan`, nothing can be written until a `RunResumed` ends that. `context` names the type of the run's context.
    """

    type: Literal["run_started"] = "run_started"
    task: str
    attached: tuple[Part, ...] = ()
    plan: bool = False
    context: str = ""
    project: str = ""
    workspace: str | None = None
    parent: str | None = None
    settings: dict[str, Any] | None = None


class RunResumed(Event):
    """With an `order`, the message was left for the run while it was at work. A `key` marks a request as taken."""

    type: Literal["run_resumed"] = "run_resumed"
    message: str | None = None
    attached: tuple[Part, ...] = ()
    plan: bool | None = None
    order: str | None = None
    key: str = ""
    settings: dict[str, Any] | None = None


class RunQueued(Event):
    type: Literal["run_queued"] = "run_queued"
    queue: str


class RunEnded(Event):
    """If a completed run is `unchecked`, no stop check has passed its work: there is only the model's word."""

    type: Literal["run_ended"] = "run_ended"
    status: Status
    reason: str = ""
    output: Any = None
    unchecked: bool = False


class PrefixStarted(Event):
    """A new prompt, which each later request extends. `messages`, if given, replace the history."""

    type: Literal["prefix_started"] = "prefix_started"
    cause: str
    model: str
    agent: str = ""
    system: str
    tools: tuple[ToolSpec, ...]
    messages: tuple[Annotated[Message, Field(discriminator="role")], ...] | None = None


class NoteAdded(Event):
    type: Literal["note_added"] = "note_added"
    note: Note


class TaskPrefaced(Event):
    """What the model reads just ahead of the task, in the same message."""

    type: Literal["task_prefaced"] = "task_prefaced"
    text: str


class ModelCalled(Event):
    """One step, whether or not it gave a reply. A `cost` of None is unknown. `child` took it, if not this run."""

    type: Literal["model_called"] = "model_called"
    model: str
    purpose: str
    usage: Usage
    cost: float | None
    seconds: float
    error: str | None = None
    child: str | None = None


class Replied(Event):
    type: Literal["replied"] = "replied"
    reply: Reply


class CallStarted(Event):
    """The intent, on disk before the effect. `call` has the arguments that really ran."""

    type: Literal["call_started"] = "call_started"
    call: Call


class CallFinished(Event):
    """A call's result. If `interrupted`, it started before a crash, and nobody knows how it ended."""

    type: Literal["call_finished"] = "call_finished"
    call_id: str
    name: str
    result: ToolResult
    interrupted: bool = False


class CallHeld(Event):
    """A call has ended for want of a permit. Its result waits until a person has decided on that."""

    type: Literal["call_held"] = "call_held"
    call_id: str
    result: ToolResult


class HookRan(Event):
    type: Literal["hook_ran"] = "hook_ran"
    name: str
    on: str
    outcome: Literal["passed", "failed", "broke"]
    output: str = ""
    call_id: str | None = None
    seconds: float = 0.0


class CheckpointTaken(Event):
    """The workspace as a git tree, just before `cause` acts on it.

    The first one after each start or resumption has the user's `commits`: HEAD, then the tips of the other refs.
    """

    type: Literal["checkpoint_taken"] = "checkpoint_taken"
    token: str
    tree: str
    commits: tuple[str, ...] = ()
    step: int
    call_key: Annotated[str | None, _CALL_KEY]
    cause: str


class FilesChanged(Event):
    """What the agent changed since the checkpoint before it. If `guessed`, that may include others' changes."""

    type: Literal["files_changed"] = "files_changed"
    changes: tuple[Change, ...]
    git: tuple[GitChange, ...] = ()
    guessed: bool = False
    step: int
    call_key: Annotated[str | None, _CALL_KEY]
    cause: str


class GuardFired(Event):
    """A guard saw its mistake. `action` is "blocked", "put back", "asked", or "watched" if the guard only watches."""

    type: Literal["guard_fired"] = "guard_fired"
    rule: str
    evidence: str
    action: str
    model: str
    step: int
    call_id: str | None


class GuardPassed(Event):
    """For the first time in the run, a guard saw a call that could have been its mistake, and wasn't."""

    type: Literal["guard_passed"] = "guard_passed"
    rule: str


class Overwrote(Event):
    """The text that a file had before a call changed it, in an imported run, which has no checkpoints."""

    type: Literal["overwrote"] = "overwrote"
    call_id: str
    text: str


class Undone(Event):
    """The changes after `to_step` are taken back, except at the `kept` paths. With `redo`, the last undo is.

    That of a failed attempt is `final`: it can't be redone.
    """

    type: Literal["undone"] = "undone"
    to_step: int = 0
    kept: tuple[str, ...] = ()
    redo: bool = False
    final: bool = False


class ChildStarted(Event):
    """A subagent, or an agent of a workflow. `call_id` is the call that started it, if one did."""

    type: Literal["child_started"] = "child_started"
    child: str
    name: str
    task: str
    call_id: str | None = None


class ChildEnded(Event):
    type: Literal["child_ended"] = "child_ended"
    child: str
    status: Status


class StepStarted(Event):
    """A named step of a workflow."""

    type: Literal["step_started"] = "step_started"
    name: str


class StepFinished(Event):
    type: Literal["step_finished"] = "step_finished"
    name: str
    output: Any = None
    error: str = ""
    may_have_acted: bool = False


class WorkspaceShipped(Event):
    """A served run starts from these files. `manifest` is the blob that lists them; `folder` is its workspace."""

    type: Literal["workspace_shipped"] = "workspace_shipped"
    manifest: str
    folder: str
    commit: str
    branch: str | None = None
    left_out: tuple[str, ...]


class WorkspaceBuilt(Event):
    type: Literal["workspace_built"] = "workspace_built"
    workspace: str
    token: str


class OutputKept(Event):
    """A served run's offloaded output, which is in the journal as well as in the file of that name."""

    type: Literal["output_kept"] = "output_kept"
    name: str
    blob: str


class Applied(Event):
    """The changes so far have been made in the original workspace."""

    type: Literal["applied"] = "applied"
    paths: tuple[str, ...]


class Asked(Event):
    """A yes gives the `permits`, which can outlast the call. One asked `mid_call` is void once that has ended."""

    type: Literal["asked"] = "asked"
    kind: Literal["approval", "question"]
    text: str
    tool: str
    input: dict[str, Any]
    call_key: Annotated[str, _CALL_KEY]
    permits: tuple[str, ...] = ()
    mid_call: bool = False

    def describe(self) -> str:
        if self.kind == "question":
            return f"The agent asks: {self.text}"
        arguments = (
            f"  {name}: {value if isinstance(value, str) else json.dumps(value)}" for name, value in self.input.items()
        )
        return "\n".join(
            [f"{self.tool} needs approval, because {self.text}:", *(text.replace("\n", "\n  | ") for text in arguments)]
        )


class Answered(Event):
    type: Literal["answered"] = "answered"
    approved: bool
    scope: Scope = "run"
    text: str = ""


class Retrying(Event):
    """Text streamed since the last reply is void. With a `fallback`, that model takes over."""

    type: Literal["retrying"] = "retrying"
    attempt: int
    wait: float
    reason: str
    fallback: str = ""

    @property
    def next_move(self) -> str:
        return f"Trying {self.fallback}." if self.fallback else f"Trying again in {self.wait:g} s."


class Notice(Event):
    """Something that the user should know. The model doesn't see it."""

    type: Literal["notice"] = "notice"
    text: str


class TextDelta(Event):
    """A piece of a reply as it streams. Live only: it is never stored."""

    type: Literal["text_delta"] = "text_delta"
    text: str
