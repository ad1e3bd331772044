"""The commands that make the agent work."""

import sys
from functools import partial
from typing import Any

import click

from sprag.cli import options


@click.command()
@click.argument("task")
@options.workspace
@click.option("--id", "run_id", help="Name the run. Repeating the command then never repeats the work.")
@click.option("--branch", metavar="NAME", help="Work in a git worktree, and leave the result on this new branch.")
@options.overrides
@options.as_json
def run(task: str, workspace: str | None, run_id: str | None, as_json: bool, **overrides: Any) -> None:
    """Do one task. With `-` as the task, read it from stdin."""
    from sprag.cli.foreground import agent_for, run_in_foreground
    from sprag.core.runner import checked_id, checked_message
    from sprag.project import Options, RunSettings

    task = checked_message(sys.stdin.buffer.read().decode("utf-8-sig", "replace") if task == "-" else task)
    id = checked_id(run_id)
    with agent_for(
        RunSettings(options.find_project(workspace), Options(**overrides)), id, options.the_journal()
    ) as agent:
        sys.exit(run_in_foreground(agent, id, lambda listen: agent.run(task, id=id, on_event=listen), as_json=as_json))


@click.command()
@options.run_name
@click.argument("message", required=False)
@click.option("--approve", is_flag=True, help="Allow the call that the run waits on, with the arguments shown.")
@click.option("--deny", is_flag=True, help="Refuse it. MESSAGE can say why.")
@options.overrides
@options.as_json
def resume(run_name: str, message: str | None, approve: bool, deny: bool, as_json: bool, **overrides: Any) -> None:
    """Continue a run, with its stored settings. RUN is an id, the start of one, or `last`."""
    from sprag.cli.foreground import agent_for, find_run, run_in_foreground
    from sprag.project import Options, RunSettings

    if approve and deny:
        raise click.UsageError("Give either --approve or --deny.")
    journal = options.the_journal()
    found = find_run(journal, run_name)
    with agent_for(RunSettings.of(journal, found, Options(**overrides)), found.id, journal) as agent:
        resuming = partial(agent.resume, found.id, message, approve=approve if approve or deny else None)
        sys.exit(run_in_foreground(agent, found.id, lambda listen: resuming(on_event=listen), as_json=as_json))


@click.command()
@options.model
def demo(model: str | None) -> None:
    """See a hook catch a bug, and a mistake become a rule. It needs no key."""
    from sprag.cli.demo import play

    sys.exit(play(model))


COMMANDS = [run, resume, demo]
