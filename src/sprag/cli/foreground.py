"""Carrying out one run on the terminal: progress, signals, the answer, the closing line and the exit status."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import click

from sprag.agent import Agent
from sprag.checks.people import Questions
from sprag.checks.permits import named_by
from sprag.cli.progress import Progress, closing_line
from sprag.cli.terminal import can_prompt, inert, print_json, say
from sprag.core.events import Event, TextDelta
from sprag.core.history import Summary
from sprag.core.protocols import Journal
from sprag.core.run import Listener
from sprag.core.runner import Result
from sprag.errors import BudgetSpent, RunBusy, RunError, RunWaiting, Stuck, UsageError
from sprag.project import Project, RunSettings
from sprag.project.branch import Branch
from sprag.ratchet.records import SESSION_IDS
from sprag.workspace.boundary import check_workspace
from sprag.workspace.sandbox import choose_tier

T = TypeVar("T")
Start = Callable[[Listener], Awaitable[Result]]


def find_run(journal: Journal, name: str) -> Summary:
    """Find a run by its id, a unique prefix of one, or `last`: this project's latest if it has any."""
    if name == "last":
        found = journal.runs(project=str(Project.find().root), limit=1) or journal.runs(limit=1)
    else:
        if name.startswith(SESSION_IDS):
            from sprag.ratchet.importer import import_named

            import_named(journal, Project.find().root, name)
        found = [run] if (run := journal.summary(name)) else journal.runs(prefix=name, limit=5) if name else []
    if not found:
        raise UsageError("There are no runs yet." if name == "last" else f"No run is named {name!r}. See `sprag runs`.")
    if len(found) > 1:
        raise UsageError(f"{name!r} could be any of: {', '.join(run.id for run in found)}.")
    return found[0]


def introduce(agent: Agent, project: Project) -> None:
    """Say what the run will use, and refuse before anything is spent if commands couldn't run."""
    assert agent.workspace
    check_workspace(agent.workspace)
    tier = choose_tier(agent.sandbox.tier, agent.workspace)
    say(f"{agent.setup.model.name} · sandbox: {tier.name} · {agent.workspace}", err=True, dim=True)
    if tier.name != "off" and not tier.has_namespaces and not agent.sandbox.network:
        say(
            "This sandbox can't allow the network by host, so each command that needs it is asked for.",
            err=True,
            dim=True,
        )
    for warning in project.warnings:
        say(f"! {warning}", err=True, fg="yellow")


@contextmanager
def agent_for(stored: RunSettings, run_id: str, journal: Journal) -> Iterator[Agent]:
    """The agent for a run, in its own worktree if it has a branch."""
    agent = stored.agent(journal=journal)
    branch = Branch(stored.project, stored.options.branch, run_id) if stored.options.branch else None
    if branch:
        before = journal.summary(run_id)
        if before and before.status == "running":
            raise RunBusy(f"The run {run_id} is busy: another process is working on it.")
        agent = replace(stored, project=branch.open(new=before is None)).agent(journal=journal)
        if before is None and branch.has_uncommitted_work():
            say("! The branch starts from your last commit, without your uncommitted changes.", err=True, fg="yellow")
    introduce(agent, stored.project)
    try:
        yield agent
    finally:
        if branch and (run := journal.summary(run_id)) and run.status != "running":
            say(branch.close(run.task, run.status, agent.sandbox), err=True)


def how_to_continue(journal: Journal, run_id: str) -> str:
    questions = Questions.read(journal, run_id)
    if questions.pending is None:
        return f"Continue with: sprag resume {run_id}"
    if questions.pending.kind == "question":
        return f'Answer with: sprag resume {run_id} "YOUR ANSWER"'
    named = named_by(questions.pending.permits)
    always = f" Add --always to allow `{named}` in this project from now on." if named else ""
    return f"Continue with: sprag resume {run_id} --approve (or --deny){always and '.'}{always}"


def run_in_foreground(agent: Agent, run_id: str, start: Start, *, as_json: bool = False) -> int:
    progress = Progress()
    if sys.stderr.isatty() and agent.workspace:
        from sprag.cli.live import LiveProgress

        progress = LiveProgress(agent.workspace)
    if can_prompt():
        from sprag.cli.prompts import ask_in_place

        agent.person = ask_in_place

    def listen(event: Event) -> None:
        progress(event)
        if as_json and not isinstance(event, TextDelta):
            print_json(event)

    # Nearly all that is allocated from here to the first reply is the SDK's modules, which never become garbage.
    gc.set_threshold(100_000)
    try:
        result = asyncio.run(until_signalled(start(listen)))
    except (RunError, asyncio.CancelledError, KeyboardInterrupt) as error:
        progress.end_stream()
        say(str(error) or "Interrupted.", err=True, fg="yellow" if isinstance(error, RunWaiting) else "red")
        higher = " --max-steps N --max-cost DOLLARS" if isinstance(error, BudgetSpent) else ""
        hint = ' "A HINT"' if isinstance(error, Stuck) else ""
        say(how_to_continue(agent.journal, run_id) + higher + hint, err=True)
        code = error.exit_code if isinstance(error, RunError) else 130
    else:
        code = 0
        # Progress goes to stderr, which a terminal or a log shares with stdout.
        just_streamed = os.path.sameopenfile(1, 2) and progress.last_text == str(result.output)
        if not (as_json or just_streamed):
            click.echo(inert(str(result.output)))
    if summary := agent.journal.summary(run_id):
        if summary.planning and code == 0:
            say(f"To carry this out: sprag resume {run_id} --approve. A message instead goes on planning.", err=True)
        say(closing_line(summary), err=True, fg="red" if code else "green")
    gc.freeze()
    return code


async def until_signalled(running: Awaitable[T]) -> T:
    task = asyncio.ensure_future(running)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await task
