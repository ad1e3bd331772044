"""The commands that look back at runs."""

import shutil

import click

from sprag.cli import options
from sprag.cli.terminal import one_line, print_json, say


@click.command()
@click.option("--all", "everywhere", is_flag=True, help="Include the runs of other projects.")
@click.option("--limit", default=20, type=click.IntRange(1, 1_000_000), show_default=True)
@options.as_json
def runs(everywhere: bool, limit: int, as_json: bool) -> None:
    """List this project's runs, the latest first. Outside a project with runs, list all."""
    from sprag.cli.progress import dollars
    from sprag.journal import open_journal
    from sprag.project import Project

    journal = open_journal()
    own = [] if everywhere else journal.runs(project=str(Project.find().root), limit=limit)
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
def show(run_name: str, as_json: bool) -> None:
    """Print all that happened in a run. RUN is an id, the start of one, or `last`."""
    from dataclasses import asdict

    from sprag.cli.foreground import find_run
    from sprag.cli.progress import Progress, closing_line
    from sprag.journal import open_journal
    from sprag.ratchet.records import trial_journal

    journal = open_journal()
    if run_name.startswith("trial-") and not journal.summary(run_name):
        journal = trial_journal()
    run = find_run(journal, run_name)
    if as_json:
        print_json({**asdict(run), "events": list(journal.read(run.id))})
        return
    say(" · ".join(filter(None, [run.model, run.workspace])), dim=True)
    progress = Progress(whole=True)
    for event in journal.read(run.id):
        progress(event)
    say(f"\n{closing_line(run)}", bold=True)


COMMANDS = [runs, show]
