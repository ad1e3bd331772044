"""The shape of a rule's file, `.sprag/rules/ID.toml`."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from sprag.checks.guard import Guard
from sprag.checks.hook import Hook
from sprag.util.documents import AnyCase, Table, Version
from sprag.util.errors import UsageError

Day = Annotated[date, Field(strict=False)]


def checked_name(name: str) -> str:
    """The id of a rule or a case, which is also a file's name."""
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
