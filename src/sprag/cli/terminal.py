"""Writing to the terminal. Text from models and tools stays text: it can't move the cursor or pose as markup."""

import json
import re
import sys
from typing import Any

import click

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    text = text.replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int) -> str:
    line = " ".join(inert(text).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def say(text: str = "", *, err: bool = False, nl: bool = True, **style: Any) -> None:
    click.secho(inert(text), err=err, nl=nl, **style)


def show_diff(diff: str, *, err: bool = False) -> None:
    colours = {"+": "green", "-": "red", "@": "cyan"}
    for line in diff.removesuffix("\n").split("\n"):
        heading = line.startswith(("diff --git", "--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null"))
        say(line.removesuffix("\r"), err=err, bold=heading, fg=None if heading else colours.get(line[:1]))


def complain(text: str) -> None:
    say(f"sprag: {text}", err=True, fg="red")


def print_json(value: Any) -> None:
    from pydantic_core import to_jsonable_python

    click.echo(json.dumps(to_jsonable_python(value)))


def can_prompt() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, *, yes: bool) -> None:
    """Go on only with the user's consent. With no terminal nothing prompts, so that takes `--yes`."""
    if yes:
        return
    if not can_prompt():
        raise click.UsageError("There is no terminal to confirm this on. Add --yes.")
    click.confirm(question, abort=True, err=True)
