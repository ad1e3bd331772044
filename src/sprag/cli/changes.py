"""The commands for what runs have changed on disk."""

import sys
from typing import TYPE_CHECKING

import click

from sprag.cli import options
from sprag.cli.terminal import confirm, print_json, say, show_diff

if TYPE_CHECKING:
    from sprag.session import Session
    from sprag.workspace.undo import Outcome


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
@click.option("--keep", multiple=True, metavar="PATH", help="Leave this file or folder as it is.")
@click.option("--redo", is_flag=True, help="Take back the last undo.")
@options.as_json
def undo(run_name: str, step: int, keep: tuple[str, ...], redo: bool, as_json: bool) -> None:
    """Take back a run's changes to files. Your own changes, and commits, stay."""
    import asyncio

    if redo and (step or keep):
        raise click.UsageError("--redo takes no --to or --keep.")
    session = _session(run_name)
    outcome = asyncio.run(session.redo() if redo else session.undo(to_step=step, keep=keep))
    if as_json:
        print_json(outcome)
    elif redo:
        report(outcome, "", "redid")
    else:
        report(outcome, f"To take this back: sprag undo {session.id} --redo")


def _session(run_name: str) -> "Session":
    from sprag.cli.foreground import find_run
    from sprag.journal import open_journal
    from sprag.session import Session

    journal = open_journal()
    return Session(journal, find_run(journal, run_name).id)


def report(outcome: "Outcome", hint: str, verb: str = "undid") -> None:
    for path in outcome.restored:
        say(f"{verb} {path}")
    for path in outcome.left:
        say(f"left as it is, since checkpoints can't put it back: {path}", fg="yellow")
    if hint or not outcome.restored:
        say(hint if outcome.restored else "There is nothing to undo.", dim=True)


@click.command()
@click.option("--older-than", "days", type=click.FloatRange(0, 36500), default=30, show_default=True, metavar="DAYS")
@click.option("--transcripts", is_flag=True, help="Delete the runs from the journal too.")
@click.option("--unapplied", is_flag=True, help="Also served runs whose changes were never applied. Those are lost.")
@click.option("--yes", is_flag=True, help="Don't ask.")
@options.as_json
def prune(days: float, transcripts: bool, unapplied: bool, yes: bool, as_json: bool) -> None:
    """Delete the checkpoints and offloaded output of old runs, in every project. They can then not be undone."""
    from datetime import UTC, datetime, timedelta

    from sprag.journal import open_journal
    from sprag.prune import disk_use, old_runs, prune
    from sprag.ratchet.records import trial_journal

    journal, cutoff = open_journal(), datetime.now(UTC) - timedelta(days=days)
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


COMMANDS = [diff, undo, prune]
