"""Whether a guard fires on an incident or an example."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sprag.checks.guard import Guard, Hit
from sprag.checks.texts import foreseen, rebased
from sprag.core.effects import Effect
from sprag.project import Project
from sprag.project.offline_hooks import run_guard
from sprag.project.rules import Example
from sprag.ratchet.cases import Case
from sprag.ratchet.trial_copy import trial_copy
from sprag.tools.effects import SHELL, WRITE, effect_of
from sprag.util.errors import SpragError

# Examples are judged as in an empty project, so that their verdict doesn't depend on today's files.
_NOWHERE = Path("/nonexistent/project")


def example(guard: Guard, expect: str, text: str, path: str) -> Example:
    """Make an example from a line of code, a command or a path, whichever the guard looks at."""
    if guard.looks_at == "command":
        return Example.model_validate({"expect": expect, "tool": SHELL, "input": {"command": text}})
    input = (
        {"path": text, "content": ""}
        if guard.looks_at == "paths"
        else {"path": path, "content": text.rstrip("\n") + "\n"}
    )
    return Example.model_validate({"expect": expect, "tool": WRITE, "input": input})


def fires(guard: Guard, effect: Effect, project: Project, case: Case | None) -> bool:
    """Whether the guard fires. One that breaks proves nothing, so that raises."""
    hits = _run_on_a_copy(guard, effect, project, case) if guard.run else guard.hits(effect)
    if hits and hits[0].broke:
        raise SpragError(f"The guard's command broke: {hits[0].evidence}" if guard.run else hits[0].evidence)
    return bool(hits)


def _run_on_a_copy(guard: Guard, effect: Effect, project: Project, case: Case | None) -> list[Hit]:
    with trial_copy(case, project, at_the_mistake=True, guard=guard) as copy:
        base = copy.project.moved(project.base)
        if guard.on != "before_tool":
            for file in effect.files:
                copy.files.put(base / file.path, None if file.after is None else file.after.encode())
        return run_guard(replace(copy.project, workspace=project.base), guard, effect, base, copy.sandbox)


def wrong_examples(guard: Guard | None, examples: Sequence[Example], project: Project, case: Case | None) -> list[str]:
    problems = []
    for given in examples:
        effect = rebased(foreseen(effect_of(given.tool, given.input), _NOWHERE), ".")
        if not (effect.command or effect.files or (guard and guard.run)):
            problems.append(f"This example does nothing that a guard could see: {given.tool} {given.input}")
        elif (guard is not None and fires(guard, effect, project, case)) != (given.expect == "block"):
            verb = "lets through what it should block" if given.expect == "block" else "blocks what it should allow"
            problems.append(f"The guard {verb}: {given.tool} {given.input}")
    return problems
