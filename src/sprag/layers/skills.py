"""Lists skills (`SKILL.md`) by their descriptions, and lets the model load one when it needs it."""

import re
from typing import Any

from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool
from sprag.errors import ToolError
from sprag.workspace.setup_files import Definition, SetupFiles, look_up

LISTING = "These skills hold instructions for particular jobs. Before such a job, call load_skill:\n{skills}"
AS_WRITTEN = "(Run any !`command` above yourself, read any @file, and take $1 and the like from the arguments.)"
LOADED = "{body}\n\n(This skill's files are in {folder}.)"


class Skills(Layer):
    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        found = await look_up(run, SetupFiles.skills) if run.workspace else {}
        skills = {
            name: it for name, it in found.items() if it.document.text("disable-model-invocation").lower() != "true"
        }
        if not skills:
            return await next(run, setup)

        def load_skill(name: str, arguments: str = "") -> str:
            """Read the instructions of one of the listed skills."""
            if name not in skills:
                raise ToolError(f"There is no skill named {name}. The skills are: {', '.join(skills)}.")
            return loaded(skills[name], arguments)

        listing = LISTING.format(skills="\n".join(f"- {name}: {skill.description}" for name, skill in skills.items()))
        return await next(run, setup.adding(listing, tools=[Tool.from_function(load_skill, read_only=True)]))


def loaded(skill: Definition, arguments: str) -> str:
    folder = skill.path.parent.resolve()
    body = skill.document.body.replace("${CLAUDE_SKILL_DIR}", str(folder))
    if arguments:
        body = body.replace("$ARGUMENTS", arguments) if "$ARGUMENTS" in body else f"{body}\n\nArguments: {arguments}"
    if re.search(r"!`|\$\d|(?<!\S)@\w", skill.document.body):
        body += f"\n\n{AS_WRITTEN}"
    return LOADED.format(body=body, folder=folder)
