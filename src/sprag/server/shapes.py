"""The bodies of requests and answers. A request has no field for a path, a model, an address or the sandbox."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictBool

from sprag.core.events import Asked, Scope
from sprag.core.history import Summary
from sprag.core.messages import Usage
from sprag.layers.budget import LimitReached
from sprag.ratchet.records import TRIAL_IDS
from sprag.workspace.diffs import FileDiff

Status = Literal["queued", "running", "waiting", "completed", "stopped", "failed", "cancelled"]
Number = Annotated[int, Field(ge=0, le=2**31 - 1)]
Words = Annotated[str, Field(min_length=1, max_length=200_000)]
Short = Annotated[str, Field(max_length=2000)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Submission(Body):
    task: Words
    replaces: Short = Field("", description="The `Idempotency-Key` of an earlier try. Its run is cancelled.")


class Message(Body):
    text: Words = Field(validation_alias=AliasChoices("text", "message"))
    only_steer: StrictBool = Field(False, description="It is then no answer to a question, and adds no allowance.")


class Resumption(Body):
    """Limits in place of those that stopped the run. They count what it has spent since its last message."""

    max_steps: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    max_cost: Annotated[float, Field(gt=0, le=100_000)] | None = None


class Acceptance(Body):
    version: Number | None = Field(None, description="The `version` of the changes shown. Any other is then refused.")


class Approval(Body):
    approve: StrictBool = Field(validation_alias=AliasChoices("approve", "approved"))
    message: Annotated[str, Field(max_length=200_000)] = ""
    question: Number | None = Field(
        None, description="The `seq` of the question shown, or of a plan's end. No other gets it."
    )
    scope: Scope = Field("run", description="How long a yes to a host or a path holds.")


class LessonRequest(Body):
    """A rule to draft or prove. With `id` and `rule`, no model is asked. Nothing is written without `save`."""

    step: Number | None = None
    complaint: Short = ""
    id: Short = ""
    rule: Short = ""
    files: Short = ""
    adds: Short = ""
    command: Short = ""
    protects: Short = ""
    removes: Short = ""
    requires: Short = ""
    before: Short = ""
    changes_with: Short = ""
    commit_message: Short = ""
    unless: Short = ""
    action: Short = ""
    line: Short = ""
    allow: list[Short] = Field(default=[], max_length=50)
    block: list[Short] = Field(default=[], max_length=50)
    save: StrictBool = False


class Problem(BaseModel):
    detail: str


class RunView(BaseModel):
    id: str
    task: str
    status: Status
    reason: str
    unchecked: bool = Field(description="The run completed, and no stop check passed its work.")
    planning: bool = Field(description="Nothing can be written until an approval accepts the plan.")
    model: str
    steps: int
    usage: Usage
    cost: float | None = Field(description="Dollars, or null if a price is unknown.")
    started: datetime | None
    parent: str | None
    served: bool = Field(description="False for a run that the command line or a program started.")
    output: Any = None
    question: Asked | None = None
    can_apply: bool = False
    limit: LimitReached | None = Field(None, description="The limits that stopped it, if some did.")
    unread: list[str] = Field([], description="Messages that the agent has yet to read.")
    is_a_trial: bool = Field(False, description="A trial of a case, or the drafting of a rule. It can only be read.")

    @classmethod
    def of(cls, run: Summary, **more: Any) -> Self:
        # A served run whose process died will be resumed. Any other has failed, until someone resumes it.
        status = run.status if run.status != "interrupted" else "queued" if run.queue else "failed"
        own = {name: getattr(run, name) for name in cls.model_fields if hasattr(run, name)}
        return cls.model_validate(
            own | {"status": status, "served": bool(run.queue), "is_a_trial": run.id.startswith(TRIAL_IDS)} | more
        )


class RunPage(BaseModel):
    runs: list[RunView]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class Changes(BaseModel):
    """For a run that works in a copy, what applying it would do now. For any other, all that it has changed."""

    version: int
    total: int
    files: list[FileDiff]
    folders: list[str] = Field(description="Folders that are made, removed or changed with no file in them.")
    left: list[str] = Field(description="What applying would leave out.")


PROBLEMS: dict[int | str, dict[str, Any]] = {
    code: {"model": Problem} for code in (400, 401, 403, 404, 409, 413, 422, 429)
}
