"""The bodies of requests and answers. A request has no field for a path, a model, an address or the sandbox."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictBool

from sprag.core.events import Asked, Scope
from sprag.core.history import Summary
from sprag.core.messages import Usage

Status = Literal["queued", "running", "waiting", "completed", "stopped", "failed", "cancelled"]
Number = Annotated[int, Field(ge=0, le=2**31 - 1)]
Words = Annotated[str, Field(min_length=1, max_length=200_000)]
Short = Annotated[str, Field(max_length=2000)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Submission(Body):
    task: Words


class Message(Body):
    text: Words = Field(validation_alias=AliasChoices("text", "message"))


class Approval(Body):
    approve: StrictBool = Field(validation_alias=AliasChoices("approve", "approved"))
    message: Short = ""
    question: Number | None = Field(None, description="The `seq` of the question shown. Any other is then refused.")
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

    @classmethod
    def of(cls, run: Summary, **more: Any) -> Self:
        # A served run whose process died will be resumed. Any other has failed, until someone resumes it.
        status = run.status if run.status != "interrupted" else "queued" if run.queue else "failed"
        own = {name: getattr(run, name) for name in cls.model_fields if hasattr(run, name)}
        return cls.model_validate(own | {"status": status, "served": bool(run.queue)} | more)


class RunPage(BaseModel):
    runs: list[RunView]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


PROBLEMS: dict[int | str, dict[str, Any]] = {
    code: {"model": Problem} for code in (400, 401, 403, 404, 409, 413, 422, 429)
}
