"""Whether a guard fires on an incident or an example."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sprag.core.effects import Effect, foreseen
from sprag.core.errors import SpragError
from sprag.core.guard import Guard
from sprag.core.hook import Hook, HookEvent
from sprag.project import Project
from sprag.project.probing import try_command
from sprag.project.rules import Example
from sprag.ratchet.cases import Case
from sprag.ratchet.scratch import write_all
from sprag.ratchet.stage import staged

# Examples are judged as in an empty project, so that their verdict doesn't depend on today's files.
_NOWHERE = Path("/nonexistent/project")


def effect_of(example: Example) -> Effect:
    return foreseen(example.tool, example.input, _NOWHERE, _NOWHERE)


def example(guard: Guard, expect: str, text: str, path: str) -> Example:
    """From a line of code, a command or a path, whichever the guard looks at."""
    if guard.command:
        return Example.model_validate({"expect": expect, "tool": "run_bash", "input": {"command": text}})
    input = {"path": text, "content": ""} if guard.protects else {"path": path, "content": text.rstrip("\n") + "\n"}
    return Example.model_validate({"expect": expect, "tool": "write_file", "input": input})


def fires(guard: Guard, effect: Effect, project: Project, case: Case | None) -> bool:
    """A guard that breaks proves nothing, so that raises. A `run` guard runs on a scratch copy of the case."""
    if not guard.run:
        hits = guard.hits(effect)
        if hits and hits[0].broke:
            raise SpragError(hits[0].evidence)
        return bool(hits)
    if (files := guard.arguments(effect)) is None:
        return False
    hook = Hook.for_guard(guard, None)
    with staged(case, project, at_the_mistake=True, guard=guard) as stage:
        base = stage.project.moved(project.base)
        if guard.on != "before_tool":
            write_all(base, {file.path: file.after for file in effect.files})
        event = HookEvent(hook.on, "check", effect.tool, effect.input, files=files)
        whole = replace(stage.project, workspace=project.base)
        output = asyncio.run(try_command(whole, guard.run, event, base, sandbox=stage.sandbox))
    if hook.is_broken(output):
        raise SpragError(f"The guard's command broke: {output.text.strip()} {' '.join(output.notes)}")
    return output.exit_code != 0


def wrong_examples(guard: Guard | None, examples: Sequence[Example], project: Project, case: Case | None) -> list[str]:
    problems = []
    for given in examples:
        effect = effect_of(given)
        if not (effect.command or effect.files or (guard and guard.run)):
            problems.append(f"This example does nothing that a guard could see: {given.tool} {given.input}")
        elif (guard is not None and fires(guard, effect, project, case)) != (given.expect == "block"):
            verb = "lets through what it should block" if given.expect == "block" else "blocks what it should allow"
            problems.append(f"The guard {verb}: {given.tool} {given.input}")
    return problems
