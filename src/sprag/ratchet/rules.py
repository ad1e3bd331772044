"""A project's rules: their lines in AGENTS.md, their status, and retiring one.

Adding or removing a line leaves every other byte of the file as it was.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

import tomlkit

from sprag.core.events import GuardFired
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.project import Project
from sprag.project.settings import Rule
from sprag.ratchet.backtest import project_runs
from sprag.ratchet.records import recall
from sprag.util.markers import Item, items, without_rules
from sprag.util.paths import from_root, instructions_file, read_text

_LONGEST = 400


@dataclass(frozen=True)
class Line(Item):
    path: Path


def instruction_files(project: Project) -> list[Path]:
    found = (instructions_file(folder) for folder in from_root(project.root, project.workspace))
    return [path for path in found if path and path.is_file()]


def rule_lines(project: Project) -> Iterator[Line]:
    """Each marked line, and each list item outside code blocks."""
    for path in instruction_files(project):
        for item in items(read_text(path)):
            yield Line(item.lines, item.text, item.advice, item.rule, path)


def line_for(id: str, advice: str) -> str:
    text = " ".join(advice.split()).removeprefix("- ")
    if not text or len(text) > _LONGEST or "<!--" in text or "-->" in text or not text.isprintable():
        raise UsageError(f"A rule is one line of at most {_LONGEST} printable characters, with no HTML comment in it.")
    return f"- {text} <!-- sprag:{id} -->"


def file_for_lines(project: Project) -> Path:
    """The file for new lines. A new AGENTS.md would hide a CLAUDE.md, so if there is only that, they go there."""
    path = instructions_file(project.base) or project.base / "AGENTS.md"
    if not path.resolve().is_relative_to(project.root):
        raise UsageError(f"{path} is a link that leads out of the project, so Sprag won't write to it.")
    if path.exists():
        read_text(path)
    return path


def append_line(path: Path, line: str) -> None:
    before = path.read_bytes() if path.exists() else b""
    newline = "\r\n" if b"\r\n" in before else "\n"
    ends_open = before.removeprefix(b"\xef\xbb\xbf") and not before.endswith(b"\n")
    with path.open("ab") as file:
        file.write((newline + line if ends_open else line + newline).encode())


def _remove_line(path: Path, id: str) -> None:
    real = path.resolve()
    draft = real.with_name(f".{real.name}.new")
    draft.write_bytes(without_rules(real.read_bytes().decode(), [id]).encode())
    draft.chmod(real.stat().st_mode)
    draft.replace(real)


@dataclass(frozen=True)
class Firing:
    time: datetime
    model: str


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
    """Each rule's firings: in real runs, pruned ones too, and under Claude Code."""
    found = defaultdict(list)
    for run in project_runs(journal, project):
        for event in journal.read(run.id, only=[GuardFired]):
            found[event.rule].append(Firing(event.time, event.model))
    for entry in recall(project.root, "firings"):
        firing = Firing(datetime.fromisoformat(entry["time"]), entry.get("model", "claude-code"))
        if "model" not in entry or firing not in found[entry["rule"]]:
            found[entry["rule"]].append(firing)
    return found


def rule_statuses(journal: Journal, project: Project) -> list[RuleStatus]:
    fired, marked = firings(journal, project), {line.rule: line for line in rule_lines(project)}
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
    for path in dict.fromkeys(line.path for line in rule_lines(project) if line.rule == rule.id):
        _remove_line(path, rule.id)
    if guard:
        rule.path.unlink()
        return f"Removed the line and the guard of {rule.id}. Its case stays."
    if not rule.table.retired:
        document = tomlkit.parse(read_text(rule.path))
        document["retired"] = date.today()
        rule.path.write_text(tomlkit.dumps(document), encoding="utf-8")
    return f"Removed the line of {rule.id}. Its guard and its case stay."
