"""The shape of `sprag.toml`."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from sprag import models
from sprag.agent import BUILT_IN
from sprag.checks.check import HookPoint
from sprag.checks.hook import Hook
from sprag.layers.budget import MAX_COST, MAX_STEPS
from sprag.util.documents import AnyCase, OneOrMore, Table, Text
from sprag.util.paths import matcher
from sprag.workspace.boundary import TierName

Texts = Annotated[list[Text], OneOrMore]
_TOOLS = [tool.name for tool in BUILT_IN] + ["delegate", "ask_user", "load_skill"]


def _valid_globs(globs: list[str]) -> list[str]:
    matcher(globs)
    return globs


def _known_tool(name: str) -> str:
    """A hook on a mistyped tool would never run."""
    if name.startswith("mcp__") or "*" in name:
        return name
    if name.lower() not in _TOOLS:
        raise ValueError(f"there is no tool named {name}. There are: {', '.join(_TOOLS)}, and mcp__SERVER__TOOL.")
    return name.lower()


Globs = Annotated[Texts, AfterValidator(_valid_globs)]
ModelName = Annotated[str, AfterValidator(lambda name: models.connect(name).name)]
ToolName = Annotated[str, AfterValidator(_known_tool)]


class Limits(Table):
    max_steps: int = Field(default=MAX_STEPS, ge=1)
    max_cost: float = Field(default=MAX_COST, gt=0)
    context_window: int | None = Field(default=None, ge=1000)
    silence: float = Field(default=300, gt=0)


class HookTable(Table):
    name: Text
    on: Annotated[HookPoint, AnyCase]
    run: Text
    files: Globs | None = None
    tool: Annotated[list[ToolName], OneOrMore] | None = None
    ok: Annotated[list[int], OneOrMore] = Field(default=[0], min_length=1)
    timeout: float = Field(default=300, gt=0)
    protects: Texts | None = None
    rollback: bool = False

    @model_validator(mode="after")
    def _makes_a_hook(self) -> Self:
        self.hook(Path())
        return self

    def hook(self, folder: Path) -> Hook:
        return Hook(**self.model_dump(), folder=folder)


class ApprovalsTable(Table):
    ask: Texts = Field(default=[])
    allow: Texts = Field(default=[])


class SandboxTable(Table):
    network: bool = False
    read: Texts = Field(default=[])
    write: Texts = Field(default=[])
    env: Texts = Field(default=[])
    tier: Annotated[TierName, AnyCase] = "auto"


class ToolTable(Table):
    description: Text


class Settings(Table):
    model: ModelName | None = None
    summary_model: ModelName | None = None
    limits: Limits = Field(default_factory=Limits)
    hooks: list[HookTable] = Field(default=[])
    approvals: ApprovalsTable = Field(default_factory=ApprovalsTable)
    sandbox: SandboxTable = Field(default_factory=SandboxTable)
    tools: dict[ToolName, ToolTable] = Field(default={})
    request: dict[str, Any] = Field(default={})

    @model_validator(mode="after")
    def _distinct_hooks(self) -> Self:
        names = [hook.name for hook in self.hooks]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"hooks.name: two hooks are named {repeated[0]}")
        return self

    def unsafe(self) -> dict[str, Any]:
        """What a cloned project may not set for itself: a wider sandbox, fewer approvals, or its own request fields."""
        found = {"sandbox": self.sandbox.model_dump(exclude_defaults=True), "request": self.request}
        found["approvals"] = {"allow": self.approvals.allow} if self.approvals.allow else {}
        return {key: value for key, value in found.items() if value}

    def made_safe(self) -> Self:
        approvals = ApprovalsTable(ask=self.approvals.ask)
        return self.model_copy(update={"sandbox": SandboxTable(), "request": {}, "approvals": approvals})
