"""`sprag check`: each incident is still blocked and each example still judged rightly. No model is called."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal
from xml.etree import ElementTree

from sprag.project import Project
from sprag.project.rules import Rule
from sprag.ratchet.cases import Case, Incident, load_cases
from sprag.ratchet.lines import instruction_files, rule_lines
from sprag.ratchet.proof import fires, wrong_examples
from sprag.ratchet.trial_copy import gone
from sprag.util.errors import SpragError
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
        yield attempt(
            "incident",
            lambda: [] if rule.guard and fires(rule.guard, incident.effect.whole(), project, case) else unblocked,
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
        name, own = (
            str(path.relative_to(project.root) if path.is_relative_to(project.root) else path),
            [line for line in found if line.path == path],
        )
        if (count := len(read_text(path).splitlines())) > MOST_LINES:
            yield Finding(
                name, "length", "warning", f"It has {count} lines, over {MOST_LINES}. Every turn pays for them."
            )
        for line in own:
            if line.rule and line.rule not in rules:
                yield Finding(
                    name, "marker", "warning", f"Line {line.number} is marked {line.rule}, but there is no such rule."
                )
        backed = {id for id, rule in rules.items() if rule.table.incident or rule.table.case}
        if bare := [str(line.number) for line in own if line.rule not in backed and line.rule in (None, *rules)]:
            yield Finding(
                name, "no incident", "warning", f"These rule lines have no incident behind them: {some(bare)}."
            )
    for rule in rules.values():
        if not rule.table.retired and rule.id not in (line.rule for line in found):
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
