"""The shapes of `sprag.toml`, and of a rule's file, `.sprag/rules/ID.toml`."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sprag import models
from sprag.agent import BUILT_IN
from sprag.checks.check import HookPoint
from sprag.checks.guard import Guard
from sprag.checks.hook import Hook
from sprag.errors import UsageError
from sprag.layers.budget import MAX_COST, MAX_STEPS
from sprag.util.documents import AnyCase, OneOrMore, Table, Text, Version
from sprag.util.paths import matcher
from sprag.workspace.boundary import TierName
from sprag.workspace.hosts import split_host

Texts = Annotated[list[Text], OneOrMore]
_TOOLS = [tool.name for tool in BUILT_IN] + ["delegate", "ask_user", "load_skill", "job", "todo"]


def _valid_globs(globs: list[str]) -> list[str]:
    matcher(globs)
    return globs


def _valid_host(pattern: str) -> str:
    split_host(pattern)
    return pattern.strip().lower()


def _known_tool(name: str) -> str:
    """Refuse a mistyped tool, whose hook would never run."""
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
    max_cost: float | None = Field(default=None, gt=0)
    context_window: int | None = Field(default=None, ge=1000)
    silence: float = Field(default=300, gt=0)


class Price(Table):
    input: float = Field(ge=0)
    output: float = Field(ge=0)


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
    hosts: Annotated[list[Annotated[str, AfterValidator(_valid_host)]], OneOrMore] = Field(default=[])
    read: Texts = Field(default=[])
    write: Texts = Field(default=[])
    env: Texts = Field(default=[])
    tier: Annotated[TierName, AnyCase] = "auto"


class ToolTable(Table):
    description: Text


class Settings(Table):
    model: ModelName | None = None
    fallback: Annotated[list[ModelName], OneOrMore] = Field(default=[])
    effort: Annotated[models.Effort, AnyCase] | None = None
    summary_model: ModelName | None = None
    limits: Limits = Field(default_factory=Limits)
    prices: dict[ModelName, Price] = Field(default={})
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

    def price_of(self, model: str) -> tuple[float, float] | None:
        given = next((price for name, price in self.prices.items() if name.lower() == model.strip().lower()), None)
        return (given.input, given.output) if given else None

    def unsafe(self) -> dict[str, Any]:
        """What a cloned project may not give itself: a wider sandbox, fewer approvals, more money, request fields."""
        found = {"sandbox": self.sandbox.model_dump(exclude_defaults=True), "request": self.request}
        found["approvals"] = {"allow": self.approvals.allow} if self.approvals.allow else {}
        found["limits"] = {"max_cost": self.limits.max_cost} if (self.limits.max_cost or 0) > MAX_COST else {}
        return {key: value for key, value in found.items() if value}

    def made_safe(self) -> Self:
        approvals = ApprovalsTable(ask=self.approvals.ask)
        limits = self.limits.model_copy(
            update={"max_cost": self.limits.max_cost and min(self.limits.max_cost, MAX_COST)}
        )
        safe = {"sandbox": SandboxTable(), "request": {}, "approvals": approvals, "limits": limits}
        return self.model_copy(update=safe)


Day = Annotated[date, Field(strict=False)]


def checked_name(name: str) -> str:
    """Validate the id of a rule or a case, which is also a file's name."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name.lower()):
        raise UsageError(f"{name!r} can't be an id. Use up to 64 letters, digits, - and _, as in no-legacy-routes.")
    return name.lower()


class Example(Table):
    expect: Annotated[Literal["allow", "block"], AnyCase]
    tool: Annotated[str, AnyCase]
    input: dict[str, Any]


class RuleTable(Table):
    version: Version = 1
    added: Day | None = None
    retired: Day | None = None
    incident: str = ""
    case: Annotated[str, AnyCase] = ""
    keep: bool = False
    guard: dict[str, Any] | None = None
    examples: list[Example] = Field(default=[])


@dataclass(frozen=True)
class Rule:
    id: str
    path: Path
    table: RuleTable
    guard: Guard | None

    @classmethod
    def load(cls, path: Path) -> Self:
        table = RuleTable.load(path)
        try:
            if not table.model_fields_set:
                raise UsageError("it is empty. Restore it, or delete it if the rule is to go.")
            guard = None if table.guard is None else Guard.from_table(path.stem.lower(), table.guard)
            if guard and guard.run:
                Hook.for_guard(guard)
            return cls(checked_name(path.stem), path, table, guard)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
