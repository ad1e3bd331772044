"""Options that several commands share, and what they name. That is imported only when a command runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from sprag.journal import SqlJournal
    from sprag.project import Project

F = TypeVar("F", bound=Callable[..., Any])

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")
model = click.option("--model", metavar="PROTOCOL:NAME", help="Such as anthropic:claude-sonnet-5-6 or ollama:NAME.")
workspace = click.option("--workspace", metavar="DIR", help="The folder to work in. Default: this one.")
run_name = click.argument("run_name", metavar="RUN")

_OVERRIDES = [
    model,
    click.option("--effort", metavar="LEVEL", help="How much the model reasons: low, medium, high, xhigh or max."),
    click.option("--max-steps", type=click.IntRange(min=1), help="Stop after this many model calls."),
    click.option("--max-cost", type=click.FloatRange(min=0, min_open=True), help="Stop at this many dollars."),
    click.option(
        "--attempts", type=click.IntRange(min=1), metavar="N", help="If the model fails, undo and try afresh."
    ),
    click.option("--context-window", type=click.IntRange(min=1000), metavar="TOKENS", help="The model's window."),
    click.option("--without", multiple=True, metavar="NAME", help="Leave out a layer, hook, rule or the sandbox."),
]


def overrides(command: F) -> F:
    """The fields of `project.Options`."""
    for option in reversed(_OVERRIDES):
        command = option(command)
    return command


def find_project(workspace: str | None = None) -> "Project":
    from sprag.project import Project

    return Project.find(workspace)


def the_journal() -> "SqlJournal":
    from sprag.journal import open_journal

    return open_journal()
