"""The commands that make the agent work."""

import sys
from typing import Any

import click

from sprag.cli import options


@click.command()
@click.argument("task")
@options.workspace
@click.option("--id", "run_id", help="Name the run. Repeating the command then never repeats the work.")
@options.overrides
@options.as_json
def run(task: str, workspace: str | None, run_id: str | None, as_json: bool, **overrides: Any) -> None:
    """Do one task. With `-` as the task, read it from stdin."""
    from sprag.cli.session import attend
    from sprag.core.runner import checked_id, checked_message
    from sprag.project import Options, Project, load_agent

    task = checked_message(sys.stdin.buffer.read().decode("utf-8-sig", "replace") if task == "-" else task)
    agent = load_agent(Project.find(workspace), Options(**overrides))
    id = checked_id(run_id)
    sys.exit(attend(agent, id, lambda listen: agent.run(task, id=id, on_event=listen), as_json=as_json))


@click.command()
@options.run_name
@click.argument("message", required=False)
@options.overrides
@options.as_json
def resume(run_name: str, message: str | None, as_json: bool, **overrides: Any) -> None:
    """Continue a run, with its stored settings. RUN is an id, the start of one, or `last`."""
    from sprag.cli.session import attend, find_run
    from sprag.journal import SqliteJournal
    from sprag.project import Options, agent_for_run

    journal = SqliteJournal()
    found = find_run(journal, run_name)
    agent = agent_for_run(journal, found, Options(**overrides))
    sys.exit(attend(agent, found.id, lambda listen: agent.resume(found.id, message, on_event=listen), as_json=as_json))


@click.command()
@options.model
def demo(model: str | None) -> None:
    """Watch a hook catch a bug. It needs no key."""
    from sprag import demo
    from sprag.cli.session import attend
    from sprag.cli.terminal import say
    from sprag.core.runner import checked_id
    from sprag.project import Options, load_agent

    if model is None:
        say("The model is scripted: its replies are fixed. The sandbox, tools and hooks are real.", err=True, bold=True)
    project = demo.scratch_project()
    agent = load_agent(project, Options(model), model=None if model else demo.scripted_model())
    say(f"> {demo.TASK}", err=True, bold=True)
    id = checked_id(None)
    sys.exit(attend(agent, id, lambda listen: agent.run(demo.TASK, id=id, on_event=listen)))


COMMANDS = [run, resume, demo]
