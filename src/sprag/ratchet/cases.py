"""The shape of a case, `.sprag/cases/ID/`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, Field, StringConstraints

from sprag.checks.guard import STOP
from sprag.checks.trail import Trail
from sprag.core.effects import Effect, FileEffect
from sprag.core.messages import Message
from sprag.errors import UsageError
from sprag.project import Project
from sprag.tools.effects import effect_of
from sprag.util.documents import OneOrMore, Table, Text, Version, errors_in
from sprag.util.paths import child, place_for
from sprag.util.text import map_strings

# Stands for the folder that the run worked in, which differs in every clone and trial.
HERE = "<<workspace>>"
Relative = Annotated[str, StringConstraints(pattern=r"^[^/]")]


class CaseTable(Table):
    """The workspace starts as `commit`, with `start.patch`, the `files/` folder and `files` on top."""

    version: Version = 1
    task: Text
    then: Annotated[list[Text], OneOrMore] = Field(default=[])
    check: Annotated[str, StringConstraints(strip_whitespace=True)] = ""
    commit: Annotated[str, StringConstraints(pattern=r"^([0-9a-fA-F]{7,64})?$")] = ""
    workspace: Relative = "."
    files: dict[Relative, str] = Field(default={})
    model: str = ""
    step: int | None = None
    lacks: list[str] = Field(default=[])
    made_up: bool = False


class Conversation(BaseModel):
    version: Version = 1
    messages: list[Annotated[Message, Field(discriminator="role")]]


class StoredEffect(BaseModel):
    """With no `tool`, it is a stop."""

    tool: str
    input: dict[str, Any]
    files: list[FileEffect]

    def whole(self) -> Effect:
        effect = effect_of(self.tool, self.input) if self.tool else STOP
        return effect.with_files(self.files)


class Incident(BaseModel):
    """The mistake itself, so that `sprag check` needs neither the run nor the commit.

    For a guard about order, `changed` has its files that had changed by then.
    """

    version: Version = 1
    effect: StoredEffect
    changed: list[str] = Field(default=[])

    @property
    def trail(self) -> Trail:
        return Trail.of_changed(self.changed)


class Reproduction(BaseModel):
    """A record that a fork of the case showed the mistake. `guard` is the fingerprint of the guard that saw it."""

    version: Version = 1
    guard: str
    model: str
    date: str


Part = TypeVar("Part", Conversation, Incident, Reproduction)


@dataclass(frozen=True)
class Case:
    id: str
    folder: Path
    table: CaseTable

    @classmethod
    def load(cls, folder: Path) -> Self:
        if (path := child(folder, "case.toml")) is None:
            raise UsageError(f"The case {folder} has no case.toml.")
        return cls(folder.name.lower(), folder, CaseTable.load(path))

    def part(self, kind: type[Part], workspace: Path | None = None) -> Part | None:
        if (path := child(self.folder, file_of(kind))) is None:
            return None
        with errors_in(path):
            data = json.loads(path.read_bytes())
            return kind.model_validate(placed(data, workspace) if workspace else data)


def file_of(kind: type[BaseModel]) -> str:
    return f"{kind.__name__.lower()}.json"


def placed(value: Any, workspace: Path) -> Any:
    return map_strings(value, lambda text: text.replace(HERE, str(workspace)))


def cases_folder(project: Project) -> Path:
    return place_for(project.base, ".sprag/cases")


def load_cases(project: Project) -> dict[str, Case]:
    folders = sorted(cases_folder(project).glob("[!.]*/"))
    return {case.id: case for case in map(Case.load, folders)}
