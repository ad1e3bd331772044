"""What a person lets the sandbox do: reach a host, read a hidden path, or run a kind of command outside it.

A yes holds once, for the run, or always. "Always" is kept in the user's own state, for this project.
"""

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from sprag.core.events import Answered, Asked
from sprag.core.run import Run
from sprag.shell.line import Command
from sprag.util.paths import private_folder, read_text, state_folder
from sprag.util.text import short_hash, some
from sprag.workspace.boundary import HOST, READ
from sprag.workspace.checkpoints import store_of

NOW_ALLOWED = "The sandbox kept this from {what}. The user has now allowed that, so try again if it is still needed."
REFUSED = "The sandbox kept this from {what}, and the user has not allowed that. Do without, and don't go around it."
NOT_ASKED = "The sandbox kept this from {what}. If that matters, make the same call again, and the user will be asked."
# What follows these verbs can be anything, so only the very same command is remembered.
_OPEN_ENDED = {
    "config",
    "api",
    "exec",
    "run",
    "eval",
    "alias",
    "extension",
    "remote",
    "set",
    "submodule",
    "ssh",
    "sudo",
}
AGAIN = " (it changed no file, and a yes runs it again)"


def in_words(permits: Sequence[str]) -> str:
    hosts = [permit.removeprefix(HOST) for permit in permits if permit.startswith(HOST)]
    paths = [permit.removeprefix(READ) for permit in permits if permit.startswith(READ)]
    return " and ".join(f"{verb} {some(names)}" for verb, names in (("reaching", hosts), ("reading", paths)) if names)


def lasting(permits: Iterable[str]) -> list[str]:
    """Those for a host or a path, which can hold for a whole run."""
    return [permit for permit in permits if permit.startswith((HOST, READ))]


def named_by(permits: Sequence[str]) -> str:
    return some([permit.partition(":")[2] for permit in permits])


def _file(project: str | Path) -> Path:
    return state_folder() / "allowed" / f"{short_hash(project)}.txt"


def remembered(project: str | Path) -> list[str]:
    """What the user has allowed always in a project."""
    return list(dict.fromkeys(read_text(path).splitlines())) if (path := _file(project)).exists() else []


def forget(project: Path) -> None:
    _file(project).unlink(missing_ok=True)


def take_effect(run: Run, asked: Asked, answer: Answered) -> None:
    """Put an answer in force, when it is given."""
    if not answer.approved or answer.scope == "once":
        return
    if run.workspace:
        store_of(run).boundary.granted.update(lasting(asked.permits))
    if answer.scope == "always" and asked.permits:
        private_folder((path := _file(run.top.summary.project)).parent)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(f"{permit}\n" for permit in asked.permits if permit.isprintable())
    elif answer.scope == "always":
        run.notify(
            "That was allowed this once. Only hosts, paths and single plain commands that can be undone are remembered."
        )


def restore(run: Run, answers: Iterable[tuple[Asked, Answered]]) -> None:
    """Put earlier answers in force, when a run starts or resumes."""
    given = [it for asked, answer in answers if answer.approved and answer.scope != "once" for it in asked.permits]
    store_of(run).boundary.granted.update(lasting([*given, *remembered(run.top.summary.project)]))


def as_permit(kind: str, command: Command) -> str:
    """The permit for commands like this one: the same verbs, and no other options. With no verb, for it alone."""
    verbs = list(takewhile(re.compile(r"[a-z][a-z_-]*").fullmatch, command.words[1:3]))
    if not _OPEN_ENDED.isdisjoint(command.words):
        verbs = []
    options = sorted({word.partition("=")[0] for word in command.words if word.startswith("-")})
    return f"{kind}:{shlex.join([command.words[0], *verbs, *options, '...'] if verbs else command.words)}"


def is_remembered(run: Run, permit: str) -> bool:
    def parts(text: str) -> tuple[list[str], set[str]]:
        words = text.split(" ")
        return [word for word in words if word[:1] != "-"], {word for word in words if word[:1] == "-"}

    verbs, options = parts(permit)
    for known in remembered(run.top.summary.project):
        if known == permit or (permit.endswith(" ...") and parts(known)[0] == verbs and options <= parts(known)[1]):
            return True
    return False
