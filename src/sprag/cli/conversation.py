"""`sprag` alone: a conversation. It is one run, resumed with each message."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from sprag.agent import Agent
from sprag.cli.foreground import find_run, introduce
from sprag.cli.learn import learn_from
from sprag.cli.live import LiveProgress
from sprag.cli.progress import closing_line
from sprag.cli.prompts import ask_in_place, message_prompt
from sprag.cli.runs import report, review
from sprag.cli.terminal import can_prompt, complain, one_line, say, show_diff
from sprag.core.runner import checked_id
from sprag.errors import SpragError, UsageError
from sprag.journal import SqlJournal, open_journal
from sprag.project import Options, Project, RunSettings
from sprag.ratchet.learn import Proposal
from sprag.session import Session

_KEYS = "Enter sends. Alt-Enter, Ctrl-J or a final \\ starts a new line. Ctrl-C interrupts a step. Ctrl-D leaves."


def converse(workspace: str | None, run_name: str | None, overrides: dict[str, Any]) -> None:
    if not can_prompt():
        raise click.UsageError('A conversation needs a terminal. For one task, use: sprag run "TASK"')
    journal = open_journal()
    found = find_run(journal, run_name) if run_name else None
    options = Options(**overrides)
    stored = RunSettings.of(journal, found, options) if found else RunSettings(Project.find(workspace), options)
    if stored.options.branch:
        raise UsageError("That run works on a branch. Continue it with `sprag resume`.")
    with asyncio.Runner() as runner:
        Conversation(stored, journal, found.id if found else checked_id(None), runner).loop()


class Conversation:
    """The prompt and its commands. A method named `do_NAME` is `/NAME`, and its docstring is its help."""

    def __init__(self, stored: RunSettings, journal: SqlJournal, id: str, runner: asyncio.Runner) -> None:
        self.stored = stored
        self.journal = journal
        self.runner = runner
        self.agent = stored.agent(journal=journal, person=ask_in_place)
        self.progress = LiveProgress(stored.project.workspace)
        self.session = self.new_session(id)
        self.commands: dict[str, Callable[[str], None]] = {
            f"/{name[3:]}": getattr(self, name) for name in vars(type(self)) if name.startswith("do_")
        }

    def new_session(self, id: str) -> Session:
        return Session(self.journal, id, self.reload_agent, self.progress)

    def reload_agent(self) -> Agent:
        """Read the settings afresh, so that what the user has just edited or learned applies at once."""
        project = Project(self.stored.project.root, self.stored.project.workspace)
        options = replace(self.stored.options, model=self.agent.setup.model.name)
        self.agent = replace(self.stored, project=project, options=options).agent(
            journal=self.journal, person=ask_in_place
        )
        return self.agent

    def loop(self) -> None:
        introduce(self.agent, self.stored.project)
        if earlier := self.journal.summary(self.session.id):
            say(f"Going on with: {one_line(earlier.task, 80)} ({earlier.status})", dim=True)
        say("Type a message, or /help.", dim=True)
        prompt = message_prompt(self.stored.project.root, self.commands)
        while True:
            try:
                self.handle(prompt.prompt().strip())
            except KeyboardInterrupt:
                continue
            except EOFError:
                break
            except SpragError as error:
                complain(str(error))
        if self.journal.summary(self.session.id):
            say(f"To come back: sprag --resume {self.session.id}", dim=True)

    def handle(self, line: str) -> None:
        if command := re.fullmatch(r"(/[a-z]+)(?:\s+(.*))?", line, re.DOTALL | re.IGNORECASE):
            if command[1].lower() not in self.commands:
                raise UsageError(f"There is no command {command[1]}. There are: {', '.join(self.commands)}.")
            self.commands[command[1].lower()](command[2] or "")
        elif line:
            self.wait_for(self.session.send(line))

    def wait_for(self, work: Coroutine[Any, Any, Any]) -> None:
        try:
            self.runner.run(work)
        except (KeyboardInterrupt, asyncio.CancelledError):
            self.progress.line("Interrupted. Say what to do instead, or /continue.", fg="yellow")
        finally:
            self.progress.end_stream()
            say()

    def do_undo(self, _: str) -> None:
        """Take back the changes made for your last message that led to any."""
        undoing = self.session.undo(to_step=self.session.last_changing_turn(), review=review)
        report(self.runner.run(undoing), "/redo takes this back.")

    def do_redo(self, _: str) -> None:
        """Take back the last undo."""
        report(self.runner.run(self.session.redo()), "", "redid")

    def do_diff(self, _: str) -> None:
        """Show all that this conversation has changed."""
        show_diff("".join(file.diff for file in self.runner.run(self.session.diff())) or "No changes.")

    def do_cost(self, _: str) -> None:
        """Show the steps, tokens and cost so far."""
        say(closing_line(self.session.summary).partition(" · ")[2])

    def do_compact(self, _: str) -> None:
        """Replace the earlier steps with a summary now."""

        async def compact() -> None:
            if not await self.session.compact():
                say("Nothing was compacted.")

        self.wait_for(compact())

    def do_model(self, name: str) -> None:
        """Show the model, or change it: /model PROTOCOL:NAME."""
        if name:
            stored = replace(self.stored, options=replace(self.stored.options, model=name))
            self.agent, self.stored = stored.agent(journal=self.journal, person=ask_in_place), stored
        say(self.agent.setup.model.name)

    def do_learn(self, complaint: str) -> None:
        """Turn a mistake in this conversation into a rule: /learn WHAT WENT WRONG."""
        project = Project(self.stored.project.root, self.stored.project.workspace)
        with suppress(click.Abort):
            proposal = Proposal("", incident=complaint)
            run, model = self.session.summary, self.agent.setup.model
            learn_from(self.journal, run, proposal, drafted=True, model=model, project=project)

    def do_continue(self, _: str) -> None:
        """Go on after an interruption or a failure, with no new message."""
        self.wait_for(self.session.resume())

    def do_new(self, _: str) -> None:
        """Start a fresh conversation."""
        self.session = self.new_session(checked_id(None))
        say("This is a fresh conversation.", dim=True)

    def do_help(self, _: str) -> None:
        """Show this."""
        for name, command in self.commands.items():
            say(f"{name:10} {command.__doc__}")
        say(_KEYS, dim=True)

    def do_exit(self, _: str) -> None:
        """Leave."""
        raise EOFError
