"""A project's rules: saving one, their status, and retiring one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any

import tomlkit

from sprag.agent import default_layers
from sprag.core.events import GuardFired
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.project import Project
from sprag.project.settings import Example, Rule, checked_name
from sprag.ratchet.backtest import project_runs
from sprag.ratchet.cases import cases_folder
from sprag.ratchet.instructions import Line, rule_lines
from sprag.ratchet.records import recall
from sprag.ratchet.shared_verdicts import stored_verdicts
from sprag.util.edits import in_style_of, rewrite
from sprag.util.markers import without_marker, without_rules
from sprag.util.paths import child, place_for, read_text


def free_id(project: Project, name: str, lines: Sequence[Line]) -> str:
    id = checked_name(name)
    taken = {id for line in lines for id in line.rules} | {rule.id for rule in project.rules}
    if id in taken or child(cases_folder(project), id):
        raise UsageError(f"A rule or case named {id} exists already. Choose another id.")
    names = [name for layer in default_layers() for name in layer.names()]
    if id in ("sandbox", *names, *(hook.name for hook in project.settings.hooks)):
        raise UsageError(f"{id} is the name of a layer or a hook. Choose another id.")
    return id


def rule_file(facts: dict[str, Any], guard: dict[str, Any], examples: Sequence[Example]) -> str:
    document: dict[str, Any] = {"version": 1, "added": date.today(), **facts}
    if guard:
        document["guard"] = {key: _plain(value) for key, value in guard.items()}
    for given in examples:
        input = tomlkit.inline_table()
        input.update(given.input)
        document.setdefault("examples", []).append({"expect": given.expect, "tool": given.tool, "input": input})
    return tomlkit.dumps(document)


def _plain(value: Any) -> Any:
    """Make a regular expression a literal string, so that it has no doubled backslashes."""
    literal = isinstance(value, str) and "\\" in value and "'" not in value and value.isprintable()
    return tomlkit.string(value, literal=True) if literal else value


def save_rule(project: Project, id: str, text: str) -> None:
    (folder := place_for(project.base, ".sprag/rules")).mkdir(parents=True, exist_ok=True)
    (folder / f"{id}.toml").write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class Firing:
    time: datetime
    model: str
    # Only while the journal has the run.
    run: str = field(default="", compare=False)
    step: int = field(default=0, compare=False)
    evidence: str = field(default="", compare=False)


@dataclass(frozen=True)
class RuleStatus:
    """A rule's record. `tokens` is roughly what its line adds to each request; `verdicts` are by model."""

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
    """Each rule's firings: in real runs, pruned ones too, and in other agents."""
    found = defaultdict(list)
    for run in project_runs(journal, project):
        for event in journal.read(run.id, only=[GuardFired]):
            found[event.rule].append(Firing(event.time, event.model, run.id, event.step, event.evidence))
    for entry in recall(project.root, "firings"):
        firing = Firing(datetime.fromisoformat(entry["time"]), entry.get("model") or entry.get("agent", "claude-code"))
        if "model" not in entry or firing not in found[entry["rule"]]:
            found[entry["rule"]].append(firing)
    return found


def rule_statuses(journal: Journal, project: Project) -> list[RuleStatus]:
    fired, marked = firings(journal, project), {id: line for line in rule_lines(project) for id in line.rules}
    verdicts: dict[str, dict[str, Any]] = defaultdict(dict)
    for entry in sorted([*recall(project.root, "verdicts"), *stored_verdicts(project)], key=lambda it: it["time"]):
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
    lines = [line for line in rule_lines(project) if rule.id in line.rules]
    is_shared = any(len(line.rules) > 1 for line in lines)
    for path in dict.fromkeys(line.path for line in lines):
        rewrite(path, lambda text: without_marker(text, rule.id) if is_shared else without_rules(text, [rule.id]))
    line = "the marker, since other rules share the line," if is_shared else "the line"
    if guard:
        rule.path.unlink()
        return f"Removed {line} and the guard of {rule.id}. Its case stays."
    if not rule.table.retired:
        document = tomlkit.parse(read_text(rule.path))
        document["retired"] = date.today()
        rewrite(rule.path, lambda before: in_style_of(before, tomlkit.dumps(document)))
    return f"Removed {line} of {rule.id}. Its guard and its case stay."
