"""Tells the model where it is: the date, the machine, git's state, the files, and what the sandbox allows."""

import asyncio
import os
import platform
import shlex
from bisect import bisect
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import Any

from sprag.core.events import Event, NoteAdded, PrefixStarted, TaskPrefaced
from sprag.core.layer import Layer, NextModel, NextRun
from sprag.core.messages import Reply, Request
from sprag.core.run import Run, Setup, View
from sprag.errors import UsageError
from sprag.util.paths import HARNESS_FILES
from sprag.workspace.checkpoints import repository_of
from sprag.workspace.commands import shell_of

SANDBOX = (
    "Commands run in a sandbox. They have the user's toolchains, package caches and git settings, but no credentials. "
    "They can write in the workspace; what they write under ~ or $TMPDIR stays in the sandbox. "
    "Secret files such as .env, and the rest of the user's files, are hidden. {network}"
)
BY_HOST = (
    "Use the network as usual: the user is asked about each new host. "
    "Your commands and jobs have a loopback of their own."
)
BY_COMMAND = "There is no network{loopback} unless you set network=true, and the user is asked each time."
OPEN = "The network is open."
NO_SANDBOX = "Commands run unconfined, with a home folder of their own."
FACTS = """Date: {date}
Platform: {platform}
Workspace: {root}
{git}"""
PREFACE = """{facts}{virtualenv}
Files: {listing}

Task:"""
_ROOM = 800  # characters
_MOST_CHANGES = 15
_SOURCE_FIRST = ("./src/", "./lib/", "./app/")
_THE_HARNESS = {name.lower() for name in HARNESS_FILES}


class _Told(View):
    """What the model was last told of where it is, and whether compaction has dropped that since."""

    sees = (TaskPrefaced, NoteAdded, PrefixStarted)

    def __init__(self) -> None:
        self.facts = ""
        self.is_forgotten = False

    def apply(self, event: Event) -> None:
        if isinstance(event, TaskPrefaced):
            self.facts = event.text
        elif isinstance(event, NoteAdded) and event.note.source == "orientation":
            self.facts, self.is_forgotten = event.note.text, False
        elif isinstance(event, PrefixStarted) and event.cause == "compaction":
            self.is_forgotten = True


class Orientation(Layer):
    """What changes from run to run goes in a message, so that the system prompt stays the same and stays cached."""

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace is None:
            return await next(run, setup)
        if not run.history.model:
            run.record(TaskPrefaced(text=await asyncio.to_thread(_preface, run)))
        elif not run.history.final_reply:
            facts = await asyncio.to_thread(_facts, run)
            # The date and the branch, which may have changed since the last message.
            if (told := run.view(_Told).facts) and facts.splitlines()[:4] != told.splitlines()[:4]:
                run.tell(facts, source=self.name)
        return await next(run, setup.adding(_sandbox(run)))

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if run.workspace and run.view(_Told).is_forgotten:
            run.tell(await asyncio.to_thread(_facts, run), source=self.name)
        return await next(run, request)


def _sandbox(run: Run) -> str:
    try:
        tier = shell_of(run).tier
    except UsageError:
        return ""
    if tier.name == "off":
        return NO_SANDBOX
    by_command = BY_COMMAND.format(loopback="" if tier.has_loopback else ", not even loopback,")
    return SANDBOX.format(
        network=OPEN if shell_of(run).sandbox.network else BY_HOST if tier.has_namespaces else by_command
    )


def _preface(run: Run) -> str:
    listing = _listing(run.files.root) or "none yet"
    return PREFACE.format(facts=_facts(run), virtualenv=_virtualenv(run), listing=listing)


def _facts(run: Run) -> str:
    system = f"{platform.system().replace('Darwin', 'macOS')} {platform.machine()}, bash"
    return run.mask(
        FACTS.format(date=f"{datetime.now():%Y-%m-%d}", platform=system, root=run.files.root, git=_git(run))
    )


def _virtualenv(run: Run) -> str:
    """Without this, `pip` and `python` look like the project's own."""
    for path in (folder / name for folder in (run.files.root, run.files.project) for name in (".venv", "venv")):
        if (path / "pyvenv.cfg").exists():
            is_active = Path(os.environ.get("VIRTUAL_ENV", "/")).resolve() == path.resolve()
            return f"\nVirtualenv: {os.path.relpath(path, run.files.root)}, {'on' if is_active else 'not on'} the PATH"
    return ""


def _git(run: Run) -> str:
    if not (repository := repository_of(run)).folders:
        return "Git: no repository"
    here = ["-C", str(run.files.root), "-c", "color.status=false"]
    status = ["status", "--short", "--branch", "--ignore-submodules=dirty", "--no-ahead-behind"]
    branch, *changes = repository.without_programs().ask(*here, *status).splitlines() or ["unknown"]
    shown = [line[:200] for line in changes[:_MOST_CHANGES]]
    shown += [f"and {len(changes) - len(shown):,} more"] if len(changes) > len(shown) else []
    name, _, upstream = branch.removeprefix("## ").partition(" [")[0].partition("...")
    return "\n".join(
        [
            f"Git branch: {name}{f', tracking {upstream}' if upstream else ''}",
            f"Git status:{'' if shown else ' clean'}",
            *shown,
        ]
    )


def _listing(root: Path) -> str:
    """List files breadth first, opening a folder only if all of it fits. Hidden names are left out, as by `ls`."""
    top = _entries(root, "./")
    shown = top[: bisect(list(accumulate(len(name) + 1 for name in top)), _ROOM)]
    more = f" and {len(top) - len(shown):,} more" if shown != top else ""
    pending = sorted((name for name in shown if name.endswith("/")), key=lambda name: name not in _SOURCE_FIRST)
    while pending:
        inside = _entries(root, folder := pending.pop(0))
        opened = [*(name for name in shown if name != folder), *inside]
        if inside and len(" ".join(opened)) < _ROOM:
            shown = opened
            below = [name for name in inside if name.endswith("/")]
            pending = [*below, *pending] if folder in _SOURCE_FIRST else [*pending, *below]
    return " ".join(map(shlex.quote, sorted(shown))) + more


def _entries(root: Path, folder: str) -> list[str]:
    try:
        with os.scandir(root / folder) as found:
            return sorted(
                folder + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else "")
                for entry in found
                if entry.name.isprintable() and not entry.name.startswith(".")
                if entry.name.lower() not in _THE_HARNESS
            )
    except OSError:
        return []
