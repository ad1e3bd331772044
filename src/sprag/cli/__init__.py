"""The command line: parsing and printing only. Commands import what they need when they run, so `--help` is quick."""

import os
import sys
from typing import Any

import click

from sprag.cli import options, rules, run, runs, serve, setup, trials


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            context.exit(130)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("SPRAG_DEBUG"):
                raise
            from sprag.cli.terminal import complain
            from sprag.errors import SpragError

            known = isinstance(error, SpragError)
            complain(str(error) if known else f"{type(error).__name__}: {error} (SPRAG_DEBUG=1 shows the traceback)")
            context.exit(getattr(error, "exit_code", 1))


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="sprag-harness")
@options.workspace
@click.option("--resume", "run_name", metavar="RUN", help="Go on with an earlier run or conversation.")
@click.option("--continue", "-c", "go_on", is_flag=True, help="Go on with this project's last conversation.")
@options.overrides
@click.pass_context
def cli(context: click.Context, /, workspace: str | None, run_name: str | None, go_on: bool, **overrides: Any) -> None:
    """Sprag gives a model a task, and keeps the work sandboxed, budgeted, undoable and resumable.

    With no command it starts a conversation, which is what the options here are for.

    \b
    Exit status: 0 completed, 1 failed, 2 wrong usage or settings,
    3 stopped by a limit, 4 waiting for a person, 130 cancelled.
    """
    if context.invoked_subcommand is None:
        from sprag.cli.conversation import converse

        converse(workspace, run_name, overrides, the_last=go_on)
    elif workspace or run_name or go_on or any(overrides.values()):
        raise click.UsageError(f"Put the options after `{context.invoked_subcommand}`.")


for module in (run, runs, rules, trials, serve, setup):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    cli(prog_name="sprag")
