"""Giving guards to the lines that a project already has. Every draft gets the same proof, whoever wrote it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

import tomlkit
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from sprag.checks.guard import Guard, listed
from sprag.core.protocols import Journal
from sprag.errors import SpragError, UsageError
from sprag.project import Project
from sprag.project.settings import Example
from sprag.ratchet.cases import CaseTable, cases_folder
from sprag.ratchet.check import example, examples_of, path_for, wrong_examples
from sprag.ratchet.commits import records_in_git, why_not_in_git
from sprag.ratchet.common_rules import recommended, sentences, suggestions
from sprag.ratchet.instructions import Line, line_at, mark, rule_lines, written_at
from sprag.ratchet.records import cached
from sprag.ratchet.replay import Break, Record
from sprag.ratchet.rules import free_id, rule_file, save_rule
from sprag.ratchet.sessions import Progress, record_in, sessions
from sprag.ratchet.transcripts import find_transcripts
from sprag.util.documents import errors_in
from sprag.util.git import Repository, files_in
from sprag.util.paths import read_text
from sprag.util.text import Secrets

# With fewer chances than this since a line was written, older commits are heard too.
_ENOUGH_COMMITS = 10
_EXAMPLES = 3


class TemptingTask(BaseModel):
    task: str = Field(min_length=1)
    files: dict[str, str] = Field(default={})
    check: str = ""


class LineDraft(BaseModel):
    model_config = ConfigDict(extra="forbid")
    file: str
    line: int
    id: str
    guard: dict[str, Any]
    block: list[str] = Field(default=[])
    allow: list[str] = Field(default=[])
    case: TemptingTask | None = None


@dataclass(frozen=True)
class Counts:
    chances: int = 0
    breaks: int = 0
    examples: Sequence[Break] = ()

    @classmethod
    def of(cls, record: Record) -> "Counts":
        return cls(len(record.chances), len(record.breaks), record.latest(_EXAMPLES))


@dataclass(frozen=True)
class Proof:
    """A "refused" draft is wrong in itself. A "contradicted" one is at odds with the project's commits or files."""

    draft: LineDraft
    status: Literal["proved", "contradicted", "refused"]
    problem: str = ""
    line: Line | None = None
    guard: Guard | None = None
    examples: Sequence[Example] = ()
    commits: Counts | None = None
    sessions: Counts = field(default_factory=Counts)


def read_drafts(path: Path) -> list[LineDraft]:
    with errors_in(path):
        return TypeAdapter(list[LineDraft]).validate_python(json.loads(read_text(path)))


def proofs_by_pattern(project: Project, lines: Sequence[Line]) -> list[Proof]:
    """For the lines that have no rule yet. Of those that say the same, the first gets the guard."""
    taken = {rule.id for rule in project.rules} | {id for line in lines for id in line.rules}
    known, found = {rule.guard.fingerprint for rule in project.rules if rule.guard}, []
    for line in lines:
        own = suggestions(line)
        for suggestion in own:
            guard = Guard.from_table(suggestion.id, suggestion.guard)
            is_settled = line.rules and (suggestion.id in taken or len(own) == 1)
            if guard.fingerprint in known or is_settled:
                continue
            ids = chain([suggestion.id], (f"{suggestion.id[:58]}-{number}" for number in count(2)))
            id = next(it for it in ids if it not in taken)
            draft = LineDraft.model_validate(vars(suggestion) | {"file": line.file, "line": line.number, "id": id})
            if (proof := prove_alone(project, draft, line)).status == "proved":
                known.add(guard.fingerprint)
                taken.add(id)
                found.append(proof)
    return found


def drafts_by_pattern(project: Project, lines: Sequence[Line]) -> list[LineDraft]:
    return [proof.draft for proof in proofs_by_pattern(project, lines)]


def prove_alone(project: Project, draft: LineDraft, line: Line) -> Proof:
    """By its examples, by the form that its own line recommends, and by whether a file that it asks for exists."""
    try:
        message = _message(line)
        guard = Guard.from_table(draft.id.lower(), {"message": message, **draft.guard})
        if not draft.block:
            raise UsageError("It has no example to block, so nothing shows that it can fire.")
        examples = examples_of(guard, draft.block, draft.allow, path_for(guard))
        problems = wrong_examples(guard, examples, project, None) or _against_its_line(project, guard, line)
    except SpragError as error:
        return Proof(draft, "refused", str(error), line)
    if problems:
        return Proof(draft, "refused", "\n".join(problems), line, guard, examples)
    if guard.changes_with and not _can_be_met(project, guard):
        problem = "No file of the project matches changes_with, so it may block correct work."
        return Proof(draft, "contradicted", problem, line, guard, examples)
    return Proof(draft, "proved", "", line, guard, examples)


def _can_be_met(project: Project, guard: Guard) -> bool:
    """Whether a file that it asks for exists, or a folder in which it asks for any new one."""
    globs = [Path(glob.lstrip("/")) for glob in listed(guard.changes_with)]
    folders = [project.base / glob.parent for glob in globs if len(glob.parts) > 1 and "*" in glob.name]
    return any(folder.is_dir() for folder in folders) or any(map(guard.is_companion, files_in(project.base)))


def _message(line: Line) -> str:
    """What the agent is told: the line, with what leads into it and the commands that it leads into."""
    commands = [
        f"`{code}`" for row in line.code.splitlines() if line.leads_in and (code := row.partition(" #")[0].strip())
    ]
    above = [f"{it.rstrip(':*')}:" for it in line.context[-1:] if "before" in it.lower()]
    words = " ".join([*above, line.advice, ", ".join(commands)])
    return words.replace("**", "").strip()[:600]


def _against_its_line(project: Project, guard: Guard, line: Line) -> list[str]:
    forms = recommended(line.advice)
    if guard.requires:
        commands = forms if any(" " in form for form in forms) else []
        is_met = not commands or any(guard.is_met_by([part.strip()]) for it in commands for part in it.split("&&"))
        return [] if is_met else [f"What the line itself recommends wouldn't satisfy it: {commands[0]}"]
    if guard.commit_message:
        forms = [it for it in _unbanned_code(line) if ": " in it.strip(" .…") and "<" not in it and "type" not in it]
    elif not (guard.command or guard.adds or guard.protects):
        return []
    wrong = [
        it
        for it in forms
        if wrong_examples(guard, [example(guard, "allow", it, path_for(guard))], project, None)
        and not (guard.protects and " " in it)
    ]
    return [f"It blocks what the line itself recommends: {form}" for form in wrong]


def _unbanned_code(line: Line) -> list[str]:
    """The code spans of a line that holds no ban."""
    text = " ".join(sentences(line.advice))
    return [] if any(word in text.lower() for word in ("never", "not ", "n't", "avoid")) else text.split("`")[1::2]


def first_stated(
    project: Project, guarded: Sequence[tuple[Guard, Line | None]], lines: Sequence[Line]
) -> dict[str, int]:
    """When each guard's line was first committed, or any other line from which a pattern drafts the same guard."""
    stating = defaultdict(list)
    for line in lines:
        for it in suggestions(line):
            stating[Guard.from_table(it.id, it.guard).fingerprint].append(line)
    own = {guard.id: [*filter(None, [line]), *stating[guard.fingerprint]] for guard, line in guarded}
    written = written_at(project, [line for each in own.values() for line in each])
    times = {id: [written[line.place] for line in each if line.place in written] for id, each in own.items()}
    return {id: min(each) for id, each in times.items() if each}


def commit_records(project: Project, guards: Sequence[Guard]) -> dict[str, Record]:
    """Each guard's record in the latest commits, by its fingerprint. It is kept until HEAD or the guards change."""
    repository = Repository.at(project.root)
    usable = {it.fingerprint: replace(it, id=it.fingerprint) for it in guards if not (it.run or why_not_in_git(it))}
    if not (usable and (head := repository.latest_commit())):
        return {}

    def read() -> dict[str, Record]:
        records, secrets = records_in_git(project, list(usable.values())), Secrets()
        for record in records.values():
            record.breaks = [replace(it, evidence=secrets.mask_for_others(it.evidence)) for it in record.breaks]
        return records

    return cached(project.root, "commits", [head, sorted(usable)], dict[str, Record], read)


def prove(
    journal: Journal, project: Project, drafts: Sequence[LineDraft], progress: Progress, path: Path | None = None
) -> list[Proof]:
    lines, proofs, ids = list(rule_lines(project)), list[Proof](), set[str]()
    for draft in drafts:
        try:
            if (id := free_id(project, draft.id, lines)) in ids:
                raise UsageError(f"Another draft is named {id}.")
            if draft.case:
                _case_table(draft.case, "")
            proofs.append(prove_alone(project, draft, line_at(lines, project, draft.file, draft.line)))
            ids.add(id)
        except UsageError as error:
            proofs.append(Proof(draft, "refused", str(error)))
    guards = [proof.guard for proof in proofs if proof.guard and proof.status == "proved"]
    if not guards:
        return proofs
    past = list(sessions(journal, project, find_transcripts(project.root, path), guards, progress))
    commits = commit_records(project, guards)
    since = first_stated(project, [(it.guard, it.line) for it in proofs if it.guard], lines)

    def with_history(proof: Proof) -> Proof:
        if not (proof.guard and proof.line and proof.status == "proved"):
            return proof
        guard, time = proof.guard, since.get(proof.guard.id, 0)
        proof = replace(proof, sessions=Counts.of(record_in(past, guard).since(time)))
        if (record := commits.get(guard.fingerprint)) is None:
            return proof
        recent = record.since(time)
        counts = Counts.of(recent if len(recent.chances) >= _ENOUGH_COMMITS else record)
        if is_contradicted(guard, counts):
            problem = f"{counts.breaks} of {counts.chances} accepted commits break it, so it may block correct work."
            return replace(proof, status="contradicted", problem=problem, commits=counts)
        return replace(proof, commits=counts)

    return list(map(with_history, proofs))


def is_contradicted(guard: Guard, commits: Counts) -> bool:
    """A tenth of the commits, or five. Messages are judged by the share alone, since every commit has one."""
    is_often = (commits.breaks >= 2 and commits.breaks * 10 >= commits.chances) or (
        commits.breaks >= 5 and not guard.commit_message
    )
    return is_often and guard.action != "ask"


def _case_table(case: TemptingTask, commit: str) -> CaseTable:
    if any(".." in Path(name).parts or name.startswith("/") for name in case.files):
        raise UsageError("The files of its case must lie inside the project.")
    return CaseTable(**case.model_dump(), commit=commit, made_up=True)


def save(project: Project, proof: Proof) -> None:
    """Write the case, the rule and the marker. The marker goes last, so that it never lacks its rule."""
    assert proof.guard and proof.line
    id, case = proof.guard.id, proof.draft.case
    if case:
        repository = Repository.at(project.root)
        table = _case_table(case, repository.resolve("HEAD") if repository.folders else "")
        (folder := cases_folder(project) / id).mkdir(parents=True)
        document = {"version": 1} | table.model_dump(exclude_defaults=True)
        (folder / "case.toml").write_text(tomlkit.dumps(document), encoding="utf-8")
    guard = {"message": proof.guard.message, **proof.draft.guard}
    save_rule(project, id, rule_file({"case": id} if case else {}, guard, proof.examples))
    mark(proof.line, id)
