"""The commands for stored runs: listing, showing, diffing, undoing and pruning them."""

import shutil
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from sprag.cli import options
from sprag.cli.terminal import can_prompt, confirm, one_line, print_json, say, show_diff

if TYPE_CHECKING:
    from sprag.session import Session
    from sprag.workspace.undo import Outcome


@click.command()
@click.option("--all", "everywhere", is_flag=True, help="Include the runs of other projects.")
@click.option("--limit", default=20, type=click.IntRange(1, 1_000_000), show_default=True)
@options.as_json
def runs(everywhere: bool, limit: int, as_json: bool) -> None:
    """List this project's runs, the latest first. Outside a project with runs, list all."""
    from sprag.cli.progress import dollars

    journal = options.the_journal()
    own = [] if everywhere else journal.runs(project=str(options.find_project().root), limit=limit)
    found = own or journal.runs(limit=limit)
    if as_json:
        print_json(found)
    elif not found:
        say('There are no runs yet. Try `sprag demo`, or `sprag run "TASK"`.', err=True)
    else:
        width = max(len(run.id) for run in found)
        say(f"{'RUN':{width}}  {'STARTED':16}  {'STATUS':11}  STEPS  {'COST':>8}  TASK", bold=True)
        for run in found:
            started = f"{run.started.astimezone():%Y-%m-%d %H:%M}" if run.started else ""
            cost = dollars(run.cost).removeprefix("cost ")
            row = f"{run.id:{width}}  {started:16}  {run.status:11}  {run.steps:5}  {cost:>8}  "
            say(row + one_line(run.task, max(20, shutil.get_terminal_size((140, 24)).columns - len(row))))


@click.command()
@options.run_name
@options.as_json
@click.option("--atif", is_flag=True, help="Print it as a trajectory, in the format that Harbor reads.")
def show(run_name: str, as_json: bool, atif: bool) -> None:
    """Print all that happened in a run. RUN is an id, the start of one, or `last`."""
    from dataclasses import asdict

    from sprag.atif import trajectory
    from sprag.cli.foreground import find_run
    from sprag.cli.progress import Progress, closing_line
    from sprag.ratchet.records import TRIAL_IDS, trial_journal

    journal = options.the_journal()
    if run_name.startswith(TRIAL_IDS) and not journal.summary(run_name):
        journal = trial_journal()
    run = find_run(journal, run_name)
    if as_json or atif:
        print_json(trajectory(journal, run) if atif else {**asdict(run), "events": list(journal.read(run.id))})
        return
    say(" · ".join(filter(None, [run.model, run.workspace])), dim=True)
    progress = Progress(whole=True)
    for event in journal.read(run.id):
        progress(event)
    say(f"\n{closing_line(run)}", bold=True)


@click.command()
@options.run_name
@click.option("--since", type=click.IntRange(min=0), default=0, metavar="STEP", help="Only changes after this step.")
@options.as_json
def diff(run_name: str, since: int, as_json: bool) -> None:
    """Print what a run has changed, less what has been undone."""
    import asyncio

    from sprag.util.text import valid

    session = _session(run_name)
    files = list(asyncio.run(session.diff(since=since)))
    if as_json:
        print_json({"files": [{"path": file.path, "status": file.status, "diff": valid(file.diff)} for file in files]})
    elif not files:
        say(f"The run {session.id} has no changes on record.", err=True)
    elif sys.stdout.isatty():
        show_diff("".join(file.diff for file in files))
    else:
        sys.stdout.buffer.write("".join(file.diff for file in files).encode(errors="surrogateescape"))


@click.command()
@options.run_name
@click.option(
    "--to",
    "step",
    type=click.IntRange(min=0),
    default=0,
    metavar="STEP",
    help="Keep the changes up to and including this step.",
)
@click.option(
    "--keep", multiple=True, metavar="PATH", help="Leave this file or folder as it is; .git keeps the commits."
)
@click.option("--yes", is_flag=True, help="Don't ask about files that someone else may have changed.")
@click.option("--redo", is_flag=True, help="Take back the last undo.")
@options.as_json
def undo(run_name: str, step: int, keep: tuple[str, ...], yes: bool, redo: bool, as_json: bool) -> None:
    """Take back a run's changes to files, its unpushed commits and its branch switch. Your own work stays."""
    import asyncio

    if redo and (step or keep):
        raise click.UsageError("--redo takes no --to or --keep.")
    session = _session(run_name)
    outcome = asyncio.run(
        session.redo() if redo else session.undo(to_step=step, keep=keep, review=partial(review, yes=yes))
    )
    if as_json:
        print_json(outcome)
    elif redo:
        report(outcome, "", "redid")
    else:
        report(outcome, f"To take this back: sprag undo {session.id} --redo")


def review(paths: Sequence[str], *, yes: bool = False) -> None:
    say("These changed while the agent was at work, and it isn't known who changed them:", err=True, fg="yellow")
    say("\n".join(f"  {path}" for path in paths), err=True)
    confirm("Undo them?", yes=yes or not can_prompt())


def _session(run_name: str) -> "Session":
    from sprag.cli.foreground import find_run
    from sprag.session import Session

    journal = options.the_journal()
    return Session(journal, find_run(journal, run_name).id)


def report(outcome: "Outcome", hint: str, verb: str = "undid") -> None:
    say("\n".join(outcome.lines(verb)))
    if hint and (outcome.restored or outcome.git):
        say(hint, dim=True)


@click.command()
@click.option("--older-than", "days", type=click.FloatRange(0, 36500), default=30, show_default=True, metavar="DAYS")
@click.option("--transcripts", is_flag=True, help="Delete the runs from the journal too.")
@click.option("--unapplied", is_flag=True, help="Also served runs whose changes were never applied. Those are lost.")
@click.option("--yes", is_flag=True, help="Don't ask.")
@options.as_json
def prune(days: float, transcripts: bool, unapplied: bool, yes: bool, as_json: bool) -> None:
    """Delete the checkpoints and offloaded output of old runs, in every project. They can then not be undone."""
    from datetime import UTC, datetime, timedelta

    from sprag.prune import disk_use, old_runs, prune
    from sprag.ratchet.records import trial_journal

    journal, cutoff = options.the_journal(), datetime.now(UTC) - timedelta(days=days)
    runs = old_runs(journal, cutoff, unapplied_too=unapplied)
    if runs:
        confirm(f"Prune {len(runs)} runs{', transcripts included' if transcripts else ''}?", yes=yes)
    before = disk_use()
    left = prune(journal, runs, transcripts=transcripts)
    if transcripts and runs:
        trials = trial_journal()
        for trial in old_runs(trials, cutoff):
            trials.delete(trial.id)
    freed = max(0, before - disk_use())
    if as_json:
        print_json({"runs": [run.id for run in runs], "bytes_freed": freed, "left": left})
    else:
        say("\n".join([f"{len(runs)} runs are older than {days:g} days. Freed {freed / 1e6:.1f} MB.", *left]))


COMMANDS = [runs, show, diff, undo, prune]
