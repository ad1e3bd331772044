"""Each rule's standing, and retiring one."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import tomlkit

from sprag.core.events import GuardFired
from sprag.core.protocols import Journal
from sprag.project import Project
from sprag.project.rules import Rule
from sprag.ratchet import lines
from sprag.ratchet.backtest import project_runs
from sprag.ratchet.records import recall
from sprag.util.errors import UsageError
from sprag.util.paths import read_text


@dataclass(frozen=True)
class Firing:
    time: datetime
    model: str


@dataclass(frozen=True)
class RuleStatus:
    """`tokens` is a rough count of what the line adds to each request. `verdicts` has the latest for each model."""

    id: str
    line: str | None
    guard: str | None
    incident: str
    age_days: int | None
    keep: bool
    retired: date | None
    firings: int
    last_firing: datetime | None
    tokens: int
    verdicts: dict[str, dict[str, Any]]


def firings(journal: Journal, project: Project) -> dict[str, list[Firing]]:
    """In real runs, and under Claude Code."""
    found = defaultdict(list)
    for run in project_runs(journal, project):
        for event in journal.read(run.id, only=[GuardFired]):
            found[event.rule].append(Firing(event.time, event.model))
    for entry in recall(project.root, "firings"):
        found[entry["rule"]].append(Firing(datetime.fromisoformat(entry["time"]), "claude-code"))
    return found


def rule_statuses(journal: Journal, project: Project) -> list[RuleStatus]:
    fired, marked = firings(journal, project), {line.rule: line for line in lines.rule_lines(project)}
    verdicts: dict[str, dict[str, Any]] = defaultdict(dict)
    for entry in recall(project.root, "verdicts"):
        verdicts[entry["rule"]][entry["model"]] = {key: entry[key] for key in ("verdict", "reason", "time")}
    return [
        RuleStatus(
            rule.id,
            marked[rule.id].advice if rule.id in marked else None,
            rule.guard.kind if rule.guard else None,
            rule.table.incident,
            (date.today() - rule.table.added).days if rule.table.added else None,
            rule.table.keep,
            rule.table.retired,
            len(fired[rule.id]),
            max((firing.time for firing in fired[rule.id]), default=None),
            (len(marked[rule.id].text) + 3) // 4 if rule.id in marked else 0,
            verdicts[rule.id],
        )
        for rule in project.rules
    ]


def find_rule(project: Project, id: str) -> Rule:
    if rule := next((rule for rule in project.rules if rule.id == id.lower()), None):
        return rule
    raise UsageError(f"There is no rule named {id}. There are: {', '.join(r.id for r in project.rules) or 'none'}.")


def retire(project: Project, id: str, *, guard: bool) -> str:
    """Remove the line, and with `guard` the rule's whole file. The case stays."""
    rule = find_rule(project, id)
    if rule.table.keep:
        raise UsageError(f"{rule.id} is marked as a safety rule. To retire it anyway, set keep = false in {rule.path}.")
    for path in dict.fromkeys(line.path for line in lines.rule_lines(project) if line.rule == rule.id):
        lines.remove(path, rule.id)
    if guard:
        rule.path.unlink()
        return f"Removed the line and the guard of {rule.id}. Its case stays."
    if not rule.table.retired:
        document = tomlkit.parse(read_text(rule.path))
        document["retired"] = date.today()
        rule.path.write_text(tomlkit.dumps(document), encoding="utf-8")
    return f"Removed the line of {rule.id}. Its guard and its case stay."
