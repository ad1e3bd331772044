"""Learning on the terminal: draft, prove, show, confirm, save."""

import asyncio
import textwrap
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from sprag.cli.terminal import can_prompt, confirm, one_line, print_json, say
from sprag.core.history import Summary
from sprag.core.messages import Model
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.layers.budget import MAX_COST
from sprag.project import Options, Project
from sprag.project.loading import connect
from sprag.ratchet.ablate import STEPS, TRIES_TO_REPRODUCE, Ablator
from sprag.ratchet.backtest import Backtest, RecordedRun
from sprag.ratchet.cases import load_cases
from sprag.ratchet.instructions import file_for_lines
from sprag.ratchet.learn import Learner, Lesson, Proposal
from sprag.ratchet.records import trial_journal
from sprag.ratchet.rules import find_rule
from sprag.ratchet.trials import CostLimit, TrialRunner
from sprag.util.text import counted, some

_HITS_SHOWN = 10


def learn_from(
    journal: Journal,
    run: Summary,
    proposal: Proposal,
    *,
    drafted: bool,
    model: str | Model | None = None,
    project: Project | None = None,
    yes: bool = False,
    reproduce: bool = False,
    as_json: bool = False,
) -> None:
    project = project or Project.find()
    if run.parent or Path(run.project) != project.root:
        raise UsageError(f"The run {run.id} belongs to {run.parent or run.project}. Learn from it there.")
    learner = Learner(project, RecordedRun(journal, run, project.base))
    if drafted:
        drafter = _drafter(project, model, run) if model is None or isinstance(model, str) else model
        say(f"{drafter.name} is reading the run…", err=True, dim=True)
        proposal = asyncio.run(learner.drafted(drafter, proposal, proposal.incident))
    lesson = learner.prove(proposal)
    _show(lesson, project, err=as_json)
    confirm("Save this?", yes=yes)
    learner.save(lesson)
    say(f"Saved {lesson.id}. Commit it with the rest of the project.", fg="green", err=as_json)
    question = f"Reproduce it on {run.model}, for `ablate`? That takes up to {TRIES_TO_REPRODUCE * STEPS} steps."
    if lesson.guard and (reproduce or (not yes and can_prompt() and click.confirm(question, err=True))):
        _reproduce(journal, Project(project.root, project.workspace), lesson.id, err=as_json)
    if as_json:
        step = lesson.mistake.step if lesson.mistake else None
        files = list(lesson.cut.files)
        print_json({"id": lesson.id, "line": lesson.line, "step": step, "files": files, "backtest": lesson.backtest})


def _drafter(project: Project, name: str | None, run: Summary) -> Model:
    """The model that drafts a rule: the usual choice, or if there is none, the run's own."""
    try:
        return connect(Options(name), project.settings)
    except UsageError as error:
        if name:
            raise
        with suppress(UsageError):
            if ":" in run.model:
                return connect(Options(run.model), project.settings)
        by_hand = "With no model, give the rule yourself: --id NAME --rule TEXT, and a guard such as --command REGEX."
        raise UsageError(f"{error}\n{by_hand}") from None


def _show(lesson: Lesson, project: Project, *, err: bool) -> None:
    tell = partial(say, err=err)
    if lesson.mistake:
        tell(f"The mistake is at step {lesson.mistake.step}: {one_line(lesson.mistake.call.describe(), 100)}")
    if lesson.line:
        marked = lesson.existing and f"{lesson.existing.place} says it already, and gets only the marker:"
        tell(f"\n{marked or f'{file_for_lines(project).name} gets:'}", bold=True)
        tell(f"+ {lesson.line}", fg="green")
        tell(f"\n.sprag/rules/{lesson.id}.toml:", bold=True)
        tell(textwrap.indent(lesson.rule_file.strip(), "  "))
    tell(f"\n.sprag/cases/{lesson.id}/ holds:", bold=True)
    for name, data in lesson.cut.files.items():
        tell(f"  {name} ({len(data):,} bytes)")
    if lesson.cut.paths:
        tell(f"  Its patches hold: {', '.join(lesson.cut.paths)}")
    for lack in lesson.cut.lacks:
        tell(f"  ! {lack}", fg="yellow")
    if lesson.backtest:
        allowed = sum(example.expect == "allow" for example in lesson.examples)
        tell(f"\n✓ The guard fires on the incident{', and on no allowed example' if allowed else ''}.", fg="green")
        show_backtest(lesson.backtest, most=_HITS_SHOWN, err=err)
        if lesson.backtest.warning:
            tell(f"! {lesson.backtest.warning}", fg="yellow")
    elif lesson.line:
        tell("\nThis rule has no guard: the agent is told, but nothing stops it.", fg="yellow")


def show_backtest(found: Backtest, *, most: int | None = None, err: bool = False) -> None:
    searched = f"{counted(found.calls, 'call')} of {counted(found.runs, 'run')}"
    say(f"Backtest: {counted(len(found.hits), 'hit')} in {searched}.", bold=True, err=err)
    for hit in found.hits[-most:] if most else found.hits:
        where = f"{hit.time.astimezone():%Y-%m-%d} {hit.run} step {hit.step}"
        say(f"  {where} {some(hit.rules)}: {one_line(hit.evidence, 100)}", err=err)
    for rule, why in found.skipped.items():
        say(f"  ! {rule} was skipped: {why}", fg="yellow", err=err)


def _reproduce(journal: Journal, project: Project, id: str, *, err: bool) -> None:
    runner = TrialRunner(trial_journal(), CostLimit(project.settings.limits.max_cost or MAX_COST))
    ablator = Ablator(project, journal, runner, show=partial(say, err=True, dim=True))
    why_not = asyncio.run(ablator.reproduce(find_rule(project, id), load_cases(project)[id]))
    say(f"The mistake was not reproduced. {why_not}" if why_not else "The mistake was reproduced.", err=err)
