"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")
model = click.option("--model", metavar="PROTOCOL:NAME", help="Such as anthropic:claude-sonnet-5-6 or ollama:NAME.")
workspace = click.option("--workspace", metavar="DIR", help="The folder to work in. Default: this one.")
run_name = click.argument("run_name", metavar="RUN")

_OVERRIDES = [
    model,
    click.option("--max-steps", type=click.IntRange(min=1), help="Stop after this many model calls."),
    click.option("--max-cost", type=click.FloatRange(min=0, min_open=True), help="Stop at this many dollars."),
    click.option("--context-window", type=click.IntRange(min=1000), metavar="TOKENS", help="The model's window."),
    click.option("--without", multiple=True, metavar="NAME", help="Leave out a layer, a hook or the sandbox."),
]


def overrides(command: F) -> F:
    """The fields of `project.Options`."""
    for option in reversed(_OVERRIDES):
        command = option(command)
    return command
