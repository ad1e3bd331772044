"""Lists skills (`SKILL.md`) by their descriptions, and lets the model load one when it needs it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool
from sprag.errors import ToolError, UsageError
from sprag.util.paths import child, from_root, read_text

LISTING = "These skills hold instructions for particular jobs. Before such a job, call load_skill:\n{skills}"
LOADED = "{body}\n\n(This skill's files are in {folder}.)"
_PLACES = (".claude/skills", ".agents/skills")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)(.*)", re.DOTALL)


@dataclass(frozen=True)
class _Skill:
    description: str
    body: str
    folder: Path


class Skills(Layer):
    """A project's skill wins over one of the same name in the home folder."""

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        skills = dict(sorted(dict(_find(run)).items())) if run.workspace else {}
        if not skills:
            return await next(run, setup)

        def load_skill(name: str) -> str:
            """Read the instructions of one of the listed skills."""
            if name not in skills:
                raise ToolError(f"There is no skill named {name}. The skills are: {', '.join(skills)}.")
            return LOADED.format(body=skills[name].body, folder=skills[name].folder)

        listing = LISTING.format(skills="\n".join(f"- {name}: {skill.description}" for name, skill in skills.items()))
        return await next(run, setup.adding(listing, tools=[Tool.from_function(load_skill, read_only=True)]))


def _find(run: Run) -> Iterator[tuple[str, _Skill]]:
    workspace, home = run.files, Path.home()
    for top in (home, *from_root(workspace.project, workspace.root)):
        for folder in (folder for place in _PLACES for folder in sorted((top / place).glob("*/"))):
            if (path := child(folder, "SKILL.md")) is None:
                continue
            if top is home:
                workspace.allow_reading(folder.resolve())
            try:
                yield from _read(workspace.locate(str(path)), folder.name)
            except (UsageError, ToolError) as error:
                run.notify(f"The skill {folder.name} is left out. {error}")


def _read(path: Path, default_name: str) -> Iterator[tuple[str, _Skill]]:
    import yaml

    parts = _FRONT_MATTER.match(read_text(path))
    if parts is None:
        raise UsageError(f"{path} doesn't start with front matter between two lines of ---.")
    # Other agents accept a colon in an unquoted description, which YAML doesn't, so many skills have one.
    front = re.sub(r"(?im)^(description:)[ \t]+([^\"'|>\s].*: .*)$", r"\1 >\n  \2", parts[1])
    try:
        fields = {str(key).lower(): value for key, value in dict(yaml.safe_load(front) or {}).items()}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"The front matter of {path} is not a YAML mapping: {error}") from None
    if not isinstance(description := fields.get("description"), str):
        raise UsageError(f"{path} has no description.")
    if not fields.get("disable-model-invocation"):
        name = fields["name"] if isinstance(fields.get("name"), str) else default_name
        yield name, _Skill(" ".join(description.split())[:1024], parts[2].strip(), path.parent)
