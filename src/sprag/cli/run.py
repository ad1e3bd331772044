"""The commands that make the agent work."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from sprag.cli import options
from sprag.cli.terminal import say

_attach = click.option(
    "--attach",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Text, an image or a PDF.",
)


@click.command()
@click.argument("task")
@options.workspace
@click.option("--id", "run_id", help="Name the run. Repeating the command then never repeats the work.")
@click.option("--branch", metavar="NAME", help="Work in a git worktree, and leave the result on this new branch.")
@click.option("--plan", is_flag=True, help="Only look and answer. `resume --approve` then carries the plan out.")
@_attach
@options.overrides
@options.as_json
def run(
    task: str,
    workspace: str | None,
    run_id: str | None,
    plan: bool,
    attach: tuple[Path, ...],
    as_json: bool,
    **overrides: Any,
) -> None:
    """Do one task. @PATH attaches a file, and so does a pipe. With `-` as the task, read it from stdin."""
    from sprag.cli.attachments import mentioned, piped
    from sprag.cli.foreground import agent_for, run_in_foreground
    from sprag.core.runner import checked_id, checked_message
    from sprag.project import Options, RunSettings

    project, journal = options.find_project(workspace), options.the_journal()
    attached = [] if task == "-" else [*mentioned(journal, task, project.workspace, anywhere=False), *piped(journal)]
    task = checked_message(sys.stdin.buffer.read().decode("utf-8-sig", "replace") if task == "-" else task)
    id = checked_id(run_id)
    with agent_for(RunSettings(project, Options(**overrides)), id, journal) as agent:
        running = partial(agent.run, [task, *attach, *attached], id=id, plan=plan)
        sys.exit(run_in_foreground(agent, id, lambda listen: running(on_event=listen), as_json=as_json))


@click.command()
@options.run_name
@click.argument("message", required=False)
@click.option("--approve", is_flag=True, help="Allow the call that the run waits on, or accept its plan.")
@click.option("--once", "scope", flag_value="once", help="Allow a host or a path for this call, not the whole run.")
@click.option("--always", "scope", flag_value="always", help="Remember the host, path or command for this project.")
@click.option("--deny", is_flag=True, help="Refuse it. MESSAGE can say why.")
@_attach
@options.overrides
@options.as_json
def resume(
    run_name: str,
    message: str | None,
    approve: bool,
    deny: bool,
    scope: str | None,
    attach: tuple[Path, ...],
    as_json: bool,
    **overrides: Any,
) -> None:
    """Continue a run, with its stored settings. RUN is an id, the start of one, or `last`."""
    from sprag.cli.attachments import mentioned
    from sprag.cli.foreground import agent_for, find_run, run_in_foreground
    from sprag.project import Options, RunSettings

    if approve and deny:
        raise click.UsageError("Give either --approve or --deny.")
    if (scope and not approve) or (attach and not message):
        raise click.UsageError(f"--{scope} goes with --approve." if scope else "--attach goes with a MESSAGE.")
    journal = options.the_journal()
    found = find_run(journal, run_name)
    stored = RunSettings.of(journal, found, Options(**overrides))
    content = message and [message, *attach, *mentioned(journal, message, stored.project.workspace, anywhere=False)]
    with agent_for(stored, found.id, journal) as agent:
        answer: dict[str, Any] = {"approve": approve if approve or deny else None, "scope": scope or "run"}
        resuming = partial(agent.resume, found.id, content, **answer)
        sys.exit(run_in_foreground(agent, found.id, lambda listen: resuming(on_event=listen), as_json=as_json))


@click.command()
@options.run_name
@click.argument("message")
@_attach
def send(run_name: str, message: str, attach: tuple[Path, ...]) -> None:
    """Steer a run that is at work, in any terminal or server. It reads the message before its next step."""
    from sprag.cli.attachments import mentioned
    from sprag.cli.foreground import find_run
    from sprag.session import Session

    found = find_run(journal := options.the_journal(), run_name)
    named = mentioned(journal, message, Path.cwd(), anywhere=False)
    Session(journal, found.id).steer([message, *attach, *named])
    say(f"Sent to the run {found.id}.", err=True)


@click.command()
@options.model
def demo(model: str | None) -> None:
    """See a hook catch a bug, and a mistake become a rule. It needs no key."""
    from sprag.cli.demo import play

    sys.exit(play(model))


@click.command()
@options.overrides
def acp(**overrides: Any) -> None:
    """Work inside an editor, over the Agent Client Protocol on stdin and stdout."""
    import asyncio
    from contextlib import suppress
    from importlib.util import find_spec

    from sprag.cli.foreground import until_signalled
    from sprag.project import Options

    if find_spec("acp") is None:
        raise click.UsageError("This needs Sprag's `acp` extra, which is not installed.")
    from sprag.acp.server import serve

    with suppress(asyncio.CancelledError):
        asyncio.run(until_signalled(serve(options.the_journal(), Options(**overrides))))


COMMANDS = [run, resume, send, acp, demo]
