"""`sprag` alone: a conversation. It is one run, resumed with each message."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from sprag import undo
from sprag.cli.changing import report
from sprag.cli.lessons import teach
from sprag.cli.live import LiveProgress
from sprag.cli.progress import closing_line
from sprag.cli.prompts import ask_in_place, message_prompt
from sprag.cli.session import find_run, introduce
from sprag.cli.terminal import can_prompt, complain, one_line, say, show_diff
from sprag.core.errors import SpragError, UsageError
from sprag.core.events import ModelCalled, RunResumed, RunStarted
from sprag.core.files import merged
from sprag.core.history import Summary
from sprag.core.layer import stack
from sprag.core.protocols import Journal
from sprag.core.runner import checked_id
from sprag.core.steps import call_model
from sprag.diffs import diffs
from sprag.journal import open_journal
from sprag.layers.compaction import Compaction
from sprag.project import Options, Project, Stored
from sprag.ratchet.learn import Proposal
from sprag.workspace.checkpoints import objects_of

_KEYS = "Enter sends. Alt-Enter, Ctrl-J or a final \\ starts a new line. Ctrl-C interrupts a step. Ctrl-D leaves."


def converse(workspace: str | None, run_name: str | None, overrides: dict[str, Any]) -> None:
    if not can_prompt():
        raise click.UsageError('A conversation needs a terminal. For one task, use: sprag run "TASK"')
    journal = open_journal()
    found = find_run(journal, run_name) if run_name else None
    options = Options(**overrides)
    stored = Stored.of(journal, found, options) if found else Stored(Project.find(workspace), options)
    if stored.options.branch:
        raise UsageError("That run works on a branch. Continue it with `sprag resume`.")
    with asyncio.Runner() as runner:
        Conversation(stored, journal, found.id if found else checked_id(None), runner).hold()


class Conversation:
    """A method named `do_NAME` is the command `/NAME`, and its docstring is its help."""

    def __init__(self, stored: Stored, journal: Journal, id: str, runner: asyncio.Runner) -> None:
        self.stored = stored
        self.journal = journal
        self.id = id
        self.runner = runner
        self.agent = stored.agent(journal=journal, person=ask_in_place)
        self.progress = LiveProgress(stored.project.workspace)
        self.commands: dict[str, Callable[[str], None]] = {
            f"/{name[3:]}": getattr(self, name) for name in vars(type(self)) if name.startswith("do_")
        }

    def hold(self) -> None:
        introduce(self.agent, self.stored.project)
        if earlier := self.journal.summary(self.id):
            say(f"Going on with: {one_line(earlier.task, 80)} ({earlier.status})", dim=True)
        say("Type a message, or /help.", dim=True)
        prompt = message_prompt(self.stored.project.root, self.commands)
        while True:
            try:
                self.take(prompt.prompt().strip())
            except KeyboardInterrupt:
                continue
            except EOFError:
                break
            except SpragError as error:
                complain(str(error))
        if self.journal.summary(self.id):
            say(f"To come back: sprag --resume {self.id}", dim=True)

    def take(self, line: str) -> None:
        if command := re.fullmatch(r"(/[a-z]+)(?:\s+(.*))?", line, re.DOTALL | re.IGNORECASE):
            if command[1].lower() not in self.commands:
                raise UsageError(f"There is no command {command[1]}. There are: {', '.join(self.commands)}.")
            self.commands[command[1].lower()](command[2] or "")
        elif line:
            self.send(line)

    def send(self, message: str | None) -> None:
        """Settings are read afresh, so that what the user has just edited or learned applies at once."""
        project = Project(self.stored.project.root, self.stored.project.workspace)
        options = replace(self.stored.options, model=self.agent.setup.model.name)
        self.agent = replace(self.stored, project=project, options=options).agent(
            journal=self.journal, person=ask_in_place
        )
        if message is None or self.journal.summary(self.id):
            self.wait_for(self.agent.resume(self.summary.id, message, on_event=self.progress))
        else:
            self.wait_for(self.agent.run(message, id=self.id, on_event=self.progress))

    def wait_for(self, work: Coroutine[Any, Any, Any]) -> None:
        try:
            self.runner.run(work)
        except (KeyboardInterrupt, asyncio.CancelledError):
            self.progress.line("Interrupted. Say what to do instead, or /continue.", fg="yellow")
        finally:
            self.progress.end_stream()
            say()

    @property
    def summary(self) -> Summary:
        if (summary := self.journal.summary(self.id)) is None:
            raise UsageError("Nothing has been said yet.")
        return summary

    def do_undo(self, _: str) -> None:
        """Take back the changes made for your last message that led to any."""
        starts, steps = [0], 0
        for event in self.journal.read(self.summary.id, only=[RunStarted, RunResumed, ModelCalled]):
            steps += isinstance(event, ModelCalled)
            starts += [steps] if isinstance(event, RunResumed) and event.message else []
        with undo.visit(self.journal, self.summary) as run:
            ledger = run.view(undo.Ledger)
            changed = [start for start in starts if any(change.reversible for change in merged(ledger.since(start)))]
            report(self.runner.run(undo.undo(run, to_step=max(changed, default=0))), "/redo takes this back.")

    def do_redo(self, _: str) -> None:
        """Take back the last undo."""
        with undo.visit(self.journal, self.summary) as run:
            report(self.runner.run(undo.redo(run)), "", "redid")

    def do_diff(self, _: str) -> None:
        """Show all that this conversation has changed."""
        changes = merged(undo.Ledger.read(self.journal, self.id).since(0))
        show_diff(
            "".join(file.diff for file in diffs(objects_of(self.stored.project.workspace), changes)) or "No changes."
        )

    def do_cost(self, _: str) -> None:
        """Show the steps, tokens and cost so far."""
        say(closing_line(self.summary).partition(" · ")[2])

    def do_compact(self, _: str) -> None:
        """Replace the earlier steps with a summary now."""
        layers = self.agent.setup.layers
        found = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, Compaction)]
        if not found:
            raise UsageError("This conversation runs without the compaction layer.")
        [(index, compaction)] = found

        async def compact() -> None:
            with self.agent.holding(self.summary.id, self.progress) as run:
                ask = stack([layer.wrap_model for layer in layers[index + 1 :]], call_model)
                if not await compaction.compact(run, ask, await run.setup.model.window()):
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
            teach(self.journal, self.summary, proposal, drafted=True, model=self.agent.setup.model, project=project)

    def do_continue(self, _: str) -> None:
        """Go on after an interruption or a failure, with no new message."""
        self.send(None)

    def do_new(self, _: str) -> None:
        """Start a fresh conversation."""
        self.id = checked_id(None)
        say("This is a fresh conversation.", dim=True)

    def do_help(self, _: str) -> None:
        """Show this."""
        for name, command in self.commands.items():
            say(f"{name:10} {command.__doc__}")
        say(_KEYS, dim=True)

    def do_exit(self, _: str) -> None:
        """Leave."""
        raise EOFError
