"""`sprag audit` and `sprag adopt` on the terminal."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from sprag.cli.changes import SHALLOW
from sprag.cli.terminal import can_prompt, one_line, print_json, say
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.journal import SqliteJournal, open_journal
from sprag.project import Options, Project
from sprag.project.loading import connect
from sprag.ratchet import adopt
from sprag.ratchet.adopt import Counts, LineDraft, Proof
from sprag.ratchet.audit import NO_VERDICT, Audit
from sprag.ratchet.commits import is_shallow, why_not_in_git
from sprag.ratchet.drafting import HOW_TO_DRAFT, draft_for_lines
from sprag.ratchet.instructions import Line, rule_lines
from sprag.ratchet.sessions import Progress
from sprag.util.paths import state_folder
from sprag.util.text import counted

_SHOWN = 5
_MARKS = {"proved": ("✓", "green"), "contradicted": ("!", "yellow"), "refused": ("✗", "red")}


@contextmanager
def progress() -> Iterator[Progress]:
    """A count that rewrites itself on a terminal. Elsewhere it is one line."""

    def show(done: int, total: int) -> None:
        if sys.stderr.isatty():
            click.echo(f"\rReading session {done + 1} of {total}, then git's history…\x1b[K", err=True, nl=False)
        elif done == 0:
            say(f"Reading {counted(total, 'session')}…", err=True)

    try:
        yield show
    finally:
        if sys.stderr.isatty():
            click.echo("\r\x1b[K", err=True, nl=False)


@contextmanager
def any_journal() -> Iterator[Journal]:
    """The journal, or an empty one where Sprag's state is read-only, as it is in another agent's sandbox."""
    state = state_folder()
    if os.access(next(it for it in (state, *state.parents) if it.exists()), os.W_OK):
        yield open_journal()
        return
    say(f"! {state} is read-only here, so Sprag's own runs are left out.", err=True, fg="yellow")
    with TemporaryDirectory() as stand_in:
        os.environ["SPRAG_HOME"] = stand_in
        yield SqliteJournal()


def show_audit(audit: Audit) -> None:
    if audit.tokens:
        each = ", ".join(f"{tokens:,} in {agent}" for agent, tokens in audit.tokens_by_agent.items())
        say(f"Your instructions cost about {audit.tokens:,} tokens a turn.", bold=True)
        say(f"  {each}. {audit.source}", dim=True)
    else:
        say(f"This project has no AGENTS.md, CLAUDE.md or GEMINI.md. {audit.source}")
    _heading(audit.rules, "Rules, counted from when each was written")
    for rule in audit.rules:
        found = " and ".join(words for _, words in rule.tallies)
        mark, colour = ("✗", "red") if rule.breaks else ("·", None)
        say(f"{mark} {rule.id}: {f'broken in {found}' if found else 'it has not come up'}", fg=colour)
        say(f"    {f'{rule.file}:{rule.line} ' if rule.file else ''}{one_line(rule.text, 100)}", dim=True)
        for counts, _ in rule.tallies:
            _show_examples(counts, 2)
    if any(not rule.breaks for rule in audit.rules):
        say(f"  {NO_VERDICT}", dim=True)
    _heading(audit.stale, f"Gone, but still named in {counted(audit.stale_lines, 'line')}")
    for stale in audit.stale:
        say(f"  {stale.file}:{stale.line} {stale.name}: {stale.why}")
    _heading(audit.failures, "Failures that recur")
    for failure in audit.failures[:_SHOWN]:
        say(f"  {failure.times} times in {failure.runs} sessions: {one_line(failure.example, 100)}")
    rest = f". The latest {_SHOWN}" if len(audit.corrections) > _SHOWN else ""
    _heading(audit.corrections, f"You stepped in {counted(len(audit.corrections), 'time')}{rest}")
    for lead in audit.corrections[:_SHOWN]:
        say(f"  {date.fromtimestamp(lead.time)} you {lead.how} at: {one_line(lead.doing, 80) or 'a reply'}")
        say(f"    {lead.learn}", fg="cyan")
    steps = []
    if ready := sum(not rule.adopted for rule in audit.rules):
        steps.append(f"{counted(ready, 'guard')} drafted and ready")
    if audit.unguarded:
        steps.append(f"{counted(audit.unguarded, 'other line')} for a model or your own agent to draft")
    if steps:
        say(f"\nNext, `sprag adopt`: {', and '.join(steps)}.", bold=True)


def _heading(items: Sequence[object], text: str) -> None:
    if items:
        say(f"\n{text}:", bold=True)


def _show_examples(counts: Counts, most: int, *, err: bool = False) -> None:
    for it in counts.examples[:most]:
        step = f" step {it.step}" if it.step else ""
        say(f"    {date.fromtimestamp(it.time)} {it.place}{step}: {one_line(it.evidence, 110)}", err=err)


def list_lines(project: Project, *, as_json: bool) -> None:
    lines = [line for line in rule_lines(project) if line.code or not line.is_heading or line.rules]
    if as_json:
        print_json({"lines": list(map(_listed, lines)), "how": HOW_TO_DRAFT})
        return
    for line in lines:
        say(
            f"{line.place} {''.join(f'[{id}] ' for id in line.rules)}{one_line(line.advice, 110)}",
            dim=not line.is_directive,
        )


def _listed(line: Line) -> dict[str, Any]:
    facts = {"file": line.file, "line": line.number, "text": line.advice, "directive": line.is_directive}
    more = {"under": line.context, "code": line.code, "scope": line.scope, "rules": line.rules}
    return facts | {key: value for key, value in more.items() if value}


def adopt_rules(
    journal: Journal,
    project: Project,
    *,
    drafts_file: Path | None = None,
    model: str | None = None,
    by_patterns: bool = False,
    transcripts: Path | None = None,
    yes: bool = False,
    as_json: bool = False,
) -> None:
    drafts = adopt.read_drafts(drafts_file) if drafts_file else _drafts(project, model, by_patterns=by_patterns)
    with progress() as show:
        proofs = adopt.prove(journal, project, drafts, show, transcripts)
    if is_shallow(project):
        say(SHALLOW, err=True, fg="yellow")
    saved, asks = [], not (yes or as_json) and can_prompt()
    for proof in proofs:
        _show_proof(proof, err=as_json)
        is_proved = proof.status == "proved"
        if (yes and is_proved) or (
            asks
            and proof.status != "refused"
            and click.confirm("  Adopt it?" if is_proved else "  Adopt it all the same?", is_proved, err=True)
        ):
            adopt.save(project, proof)
            saved.append(proof.draft.id)
    if as_json:
        print_json({"drafts": [_as_json(proof, saved=proof.draft.id in saved) for proof in proofs], "saved": saved})
    elif saved:
        say(f"\nAdopted {counted(len(saved), 'rule')}. Commit .sprag/ and the marked lines.", fg="green", bold=True)
        say("They hold in Sprag now. For the rest: sprag init --claude-code (or --codex, --gemini, --git)")
    elif any(proof.status == "proved" for proof in proofs) and not asks:
        say("\nNothing was saved. Add --yes to save those that were proved.")
    elif not any(rule_lines(project)):
        say("This project has no AGENTS.md, CLAUDE.md or GEMINI.md, so there is nothing to adopt.")
    elif not proofs:
        say("No line got a draft. `sprag init --claude-code` or `--codex` gives your own agent a skill to write them.")


def _drafts(project: Project, name: str | None, *, by_patterns: bool) -> list[LineDraft]:
    lines = list(rule_lines(project))
    drafts = adopt.drafts_by_pattern(project, lines)
    drafted = {(draft.file, draft.line) for draft in drafts}
    rest = [it for it in lines if it.is_directive and not it.rules and (it.file, it.number) not in drafted]
    if by_patterns or not rest:
        return drafts
    try:
        model = connect(Options(name), project.settings)
    except UsageError:
        if name:
            raise
        say(
            f"With no model, only patterns draft. Your own agent can try {counted(len(rest), 'other line')}.",
            err=True,
            dim=True,
        )
        return drafts
    say(f"{model.name} is reading {counted(len(rest), 'line')}…", err=True, dim=True)
    return drafts + asyncio.run(
        draft_for_lines(model, project, rest, lambda text: say(f"! {text}", err=True, fg="yellow"))
    )


def _show_proof(proof: Proof, *, err: bool) -> None:
    mark, colour = _MARKS[proof.status]
    say(f"\n{mark} {proof.draft.id}: {proof.status}", fg=colour, bold=True, err=err)
    said = one_line(proof.guard.message if proof.guard else proof.line.advice if proof.line else "", 100)
    say(f"  {proof.draft.file}:{proof.draft.line} {said}", err=err)
    for key, value in proof.draft.guard.items():
        say(f"    {key} = {value}", dim=True, err=err)
    if proof.draft.case:
        say(f"  With a made-up case: {one_line(proof.draft.case.task, 100)}", err=err)
        say(f"    check = {proof.draft.case.check or 'the guard'}", dim=True, err=err)
    if proof.problem:
        say(f"  {proof.problem}", fg=colour, err=err)
    if proof.status == "refused" or proof.guard is None:
        return
    if proof.commits is None and not proof.problem:
        say(
            f"  It was not tried on commits: {why_not_in_git(proof.guard) or 'there are none to judge'}.",
            dim=True,
            err=err,
        )
    elif proof.commits and not proof.problem:
        say(f"  It fires on {proof.commits.breaks} of {counted(proof.commits.chances, 'accepted commit')}.", err=err)
    _show_examples(proof.commits or Counts(), 3, err=err)
    if proof.sessions.chances:
        say(
            f"  In past sessions it fires at {proof.sessions.breaks} of {counted(proof.sessions.chances, 'chance')}.",
            err=err,
        )
        _show_examples(proof.sessions, 2, err=err)


def _as_json(proof: Proof, *, saved: bool) -> dict[str, Any]:
    evidence = {"status": proof.status, "problem": proof.problem, "commits": proof.commits, "sessions": proof.sessions}
    return proof.draft.model_dump(exclude_none=True) | evidence | {"saved": saved}
