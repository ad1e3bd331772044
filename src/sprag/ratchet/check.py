"""Proving guards on incidents and examples, for `sprag learn` and `sprag check`. No model is called."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from sprag.checks.foresight import foreseen, rebased
from sprag.checks.guard import STOP, Guard, Hit, listed
from sprag.checks.trail import Trail, passed_in
from sprag.core.effects import Effect
from sprag.errors import SpragError
from sprag.project import Project
from sprag.project.offline_hooks import run_guard
from sprag.project.settings import Example, Rule
from sprag.ratchet.cases import Case, Incident, load_cases
from sprag.ratchet.instructions import instruction_files, rule_lines
from sprag.ratchet.trial_copy import gone, trial_copy
from sprag.tools.effects import EDIT, SHELL, WRITE, effect_of
from sprag.util.git import Repository
from sprag.util.paths import read_text
from sprag.util.text import some

MOST_LINES = 60


@dataclass(frozen=True)
class Finding:
    subject: str
    name: str
    status: Literal["passed", "failed", "warning"]
    detail: str = ""


def check(project: Project) -> list[Finding]:
    cases = load_cases(project)
    found = [result for rule in project.rules for result in _check_rule(project, rule, cases)]
    repository = Repository.at(project.root)
    for case in cases.values():
        if case.table.commit and not repository.has_commit(case.table.commit):
            found.append(Finding(case.id, "case", "warning", f"It can't be rerun, because {gone(case.table.commit)}"))
    return [*found, *_check_instructions(project)]


def _check_rule(project: Project, rule: Rule, cases: dict[str, Case]) -> Iterator[Finding]:
    case = cases.get(rule.table.case)

    def attempt(name: str, problems: Callable[[], Sequence[str]]) -> Finding:
        try:
            detail = "\n".join(problems())
        except SpragError as error:
            detail = str(error)
        return Finding(rule.id, name, "failed" if detail else "passed", detail)

    if incident := case and case.part(Incident):
        unblocked = ["The guard no longer blocks the incident." if rule.guard else "The rule has lost its guard."]
        effect, trail = incident.effect.whole(), incident.trail
        yield attempt(
            "incident", lambda: [] if rule.guard and fires(rule.guard, effect, project, case, trail) else unblocked
        )
    elif rule.table.case and not case:
        # A rule that was written by hand may name a case that nobody has cut, and still prove itself by its examples.
        proved = not rule.guard or any(example.expect == "block" for example in rule.table.examples)
        yield Finding(
            rule.id, "incident", "warning" if proved else "failed", f"Its case, {rule.table.case}, is missing."
        )
    for number, example in enumerate(rule.table.examples, start=1):
        yield attempt(
            f"example {number} ({example.expect})", partial(wrong_examples, rule.guard, [example], project, case)
        )


def _check_instructions(project: Project) -> Iterator[Finding]:
    rules, found = {rule.id: rule for rule in project.rules}, list(rule_lines(project))
    for path in instruction_files(project):
        name, own = os.path.relpath(path, project.root), [line for line in found if line.path == path]
        if (count := len(read_text(path).splitlines())) > MOST_LINES:
            yield Finding(
                name, "length", "warning", f"It has {count} lines, over {MOST_LINES}. Every turn pays for them."
            )
        for line in own:
            for id in (id for id in line.rules if id not in rules):
                yield Finding(
                    name, "marker", "warning", f"Line {line.number} is marked {id}, but there is no such rule."
                )
        if bare := [str(line.number) for line in own if line.is_directive and not line.rules]:
            detail = f"These lines give an order that no rule backs: {some(bare)}. `sprag adopt` drafts guards."
            yield Finding(name, "no rule", "warning", detail)
    for rule in rules.values():
        if not rule.table.retired and not any(rule.id in line.rules for line in found):
            yield Finding(rule.id, "line", "warning", "It has no line in AGENTS.md, so the agent isn't told.")


def junit(checks: Sequence[Finding]) -> bytes:
    counts = {"failures": "failed", "skipped": "warning"}
    totals = {name: str(sum(found.status == status for found in checks)) for name, status in counts.items()}
    suite = ElementTree.Element("testsuite", {"name": "sprag check", "tests": str(len(checks)), **totals})
    for found in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=found.subject, name=found.name)
        if found.status != "passed":
            message = "".join(char if char.isprintable() else " " for char in found.detail)
            ElementTree.SubElement(case, "failure" if found.status == "failed" else "skipped", message=message)
    return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))


# Examples are judged as in an empty project, so that their verdict doesn't depend on today's files.
_NOWHERE = Path("/nonexistent/project")


def example(guard: Guard, expect: str, text: str, path: str) -> Example:
    """Make an example from a line of code, a command, a path, a commit's message or a list of changed files."""
    if guard.command or guard.requires:
        tool, input = SHELL, {"command": text}
    elif guard.commit_message:
        tool, input = (
            SHELL,
            {"command": text if text.startswith("git commit ") else f"git commit -m {shlex.quote(text)}"},
        )
    elif guard.changes_with:
        tool, input = SHELL, {"command": shlex.join(["touch", *text.replace(",", " ").split()])}
    elif guard.protects:
        tool, input = WRITE, {"path": text, "content": ""}
    elif guard.removes:
        tool, input = EDIT, {"path": path, "old": text.rstrip("\n") + "\n", "new": ""}
    else:
        tool, input = WRITE, {"path": path, "content": text.rstrip("\n") + "\n"}
    return Example.model_validate({"expect": expect, "tool": tool, "input": input})


def examples_of(guard: Guard, block: Sequence[str], allow: Sequence[str], path: str) -> list[Example]:
    texts = [*(("block", text) for text in block), *(("allow", text) for text in allow)]
    return [example(guard, expect, text, path) for expect, text in dict.fromkeys(texts)]


def path_for(guard: Guard) -> str:
    """A made-up path that the guard covers."""
    globs = (re.sub(r"\[(.)[^]]*\]", r"\1", glob).replace("**/", "").lstrip("/") for glob in listed(guard.files))
    names = [
        re.sub(r"\*+", "example", glob).replace("?", "x").rstrip("/") + end
        for glob in globs
        for end in ("", "/example")
    ]
    return next(filter(guard.covers, names), "example.txt")


def _example_fires(guard: Guard, effect: Effect, project: Project, case: Case | None) -> bool:
    """For a guard about order, the example is all that was done: its files changed, and its command passed."""
    if guard.requires:
        return not guard.is_met_by(passed_in(effect, 0))
    if guard.changes_with:
        return fires(guard, STOP, project, case, Trail.of_changed(effect.paths))
    return fires(guard, effect, project, case)


def fires(guard: Guard, effect: Effect, project: Project, case: Case | None, trail: Trail | None = None) -> bool:
    """Whether the guard fires. One that breaks proves nothing, so that raises."""
    hits = _run_on_a_copy(guard, effect, project, case) if guard.run else guard.hits(effect, trail)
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
        elif (guard is not None and _example_fires(guard, effect, project, case)) != (given.expect == "block"):
            verb = "lets through what it should block" if given.expect == "block" else "blocks what it should allow"
            what = (
                f"a change to {some(effect.paths)}" if guard and guard.changes_with else f"{given.tool} {given.input}"
            )
            problems.append(f"The guard {verb}: {what}")
    return problems
