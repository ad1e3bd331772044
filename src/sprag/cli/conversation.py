"""`sprag` alone: a conversation. It is one run, resumed with each message."""

import asyncio
import os
import re
import subprocess
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from sprag.agent import Agent
from sprag.checks.people import Questions
from sprag.cli.attachments import mentioned
from sprag.cli.foreground import find_run, introduce
from sprag.cli.live import LiveProgress, show_markdown
from sprag.cli.progress import closing_line
from sprag.cli.prompts import MessagePrompt
from sprag.cli.runs import report, review
from sprag.cli.terminal import can_prompt, complain, one_line, say, show_diff
from sprag.core.events import Event, Replied, RunResumed, RunStarted
from sprag.core.history import Summary
from sprag.core.messages import Part, Text
from sprag.core.runner import checked_id
from sprag.errors import SpragError, UsageError
from sprag.journal import SqlJournal, open_journal
from sprag.layers.skills import loaded
from sprag.media import attachment
from sprag.project import Options, Project, RunSettings
from sprag.session import Session
from sprag.util.text import clean, clip, without_colours
from sprag.workspace import Sandbox, open_workspace
from sprag.workspace.boundary import Launch
from sprag.workspace.commands import Capture
from sprag.workspace.setup_files import Definition, SetupFiles

_KEYS = """@PATH attaches a file, and !COMMAND runs one of yours, whose output goes with your next message.
Type while the agent works, and it reads that at its next step. Esc interrupts. Ctrl-D leaves.
Alt-Enter, Ctrl-J or a final \\ starts a new line."""
_AT_ANY_TIME = ("/cost", "/diff", "/help", "/exit")
_LONGEST_OUTPUT = 30_000


def converse(workspace: str | None, run_name: str | None, overrides: dict[str, Any], *, the_last: bool) -> None:
    if not can_prompt():
        raise click.UsageError('A conversation needs a terminal. For one task, use: sprag run "TASK"')
    journal = open_journal()
    found = find_run(journal, run_name) if run_name else None
    if the_last and not found:
        found = _last_conversation(journal, Project.find(workspace))
    options = Options(**overrides)
    stored = RunSettings.of(journal, found, options) if found else RunSettings(Project.find(workspace), options)
    if stored.options.branch:
        raise UsageError("That run works on a branch. Continue it with `sprag resume`.")
    with asyncio.Runner() as runner:
        Conversation(stored, journal, found.id if found else checked_id(None), runner).loop()


def _last_conversation(journal: SqlJournal, project: Project) -> Summary:
    for run in journal.runs(project=str(project.root), limit=1000):
        if any((it.settings or {}).get("conversation") for it in journal.read(run.id, only=[RunStarted])):
            return run
    raise UsageError(
        "This project has no conversation yet. `sprag` starts one, and `sprag --resume last` takes up a run."
    )


class Conversation:
    """The prompt and its commands. A method named `do_NAME` is `/NAME`, and its docstring is its help."""

    def __init__(self, stored: RunSettings, journal: SqlJournal, id: str, runner: asyncio.Runner) -> None:
        self.stored = stored
        self.journal = journal
        self.runner = runner
        self.agent = stored.agent(journal=journal)
        self.progress = LiveProgress(stored.project.workspace)
        self.prompt = MessagePrompt(
            stored.project, lambda: dict.fromkeys([*self.commands, *self.skills()]), self.state, self.interrupt
        )
        self.session = self.new_session(id)
        self.work: set[asyncio.Task[None]] = set()
        self.planning = bool((earlier := journal.summary(id)) and earlier.planning)
        self.outputs: list[Part] = []
        self.commands_of_the_users: list[asyncio.Task[None]] = []
        self.commands: dict[str, Callable[[str], None]] = {
            f"/{name[3:]}": getattr(self, name) for name in vars(type(self)) if name.startswith("do_")
        }

    def new_session(self, id: str) -> Session:
        return Session(self.journal, id, self.reload_agent, self.hear)

    def hear(self, event: Event) -> None:
        self.progress(event)
        self.prompt.redraw()

    def state(self) -> tuple[str, str]:
        if self.work:
            return "…", self.progress.unfinished or "Working. Type to steer, or press Esc to interrupt."
        return ("plan>", "y carries the plan out." if self.has_a_plan else "") if self.planning else (">", "")

    @property
    def has_a_plan(self) -> bool:
        found = self.journal.summary(self.session.id)
        return bool(self.planning and found and found.planning and found.status == "completed")

    def interrupt(self) -> None:
        for task in self.work:
            if not task.cancelling():
                task.cancel()

    def reload_agent(self) -> Agent:
        """Read the settings afresh, so that what the user has just edited or learned applies at once."""
        options = replace(self.stored.options, model=self.agent.setup.model.name)
        stored = replace(self.stored.afresh(self.journal, self.session.id), options=options)
        self.agent = stored.agent(journal=self.journal, person=self.prompt.ask)
        self.agent.settings = {**(self.agent.settings or {}), "conversation": True}
        return self.agent

    def loop(self) -> None:
        introduce(self.agent, self.stored.project)
        if earlier := self.journal.summary(self.session.id):
            self.recall(earlier)
        say("Type a message, or /help.", dim=True)
        try:
            while True:
                try:
                    self.handle(self.runner.run(self.prompt.read()))
                except KeyboardInterrupt:
                    self.interrupt()
                except EOFError:
                    break
                except SpragError as error:
                    complain(str(error))
        finally:
            self.runner.run(self.leave())
        if self.journal.summary(self.session.id):
            say(f"To come back: sprag --continue, or sprag --resume {self.session.id}", dim=True)

    async def leave(self) -> None:
        self.interrupt()
        await asyncio.gather(*self.work)
        await self.session.close()

    def recall(self, run: Summary) -> None:
        """Show how the conversation ended."""
        say(f"Going on with: {one_line(run.task, 80)} ({run.status})", dim=True)
        asked, answer = run.task, ""
        for event in self.journal.read(run.id, only=[RunResumed, Replied]):
            if isinstance(event, Replied):
                answer = event.reply.text
            elif isinstance(event, RunResumed) and event.message:
                asked, answer = event.message, ""
        say(f"> {clip(asked, 1000)}", bold=True)
        show_markdown(clip(answer, 4000))
        if question := Questions.read(self.journal, run.id).pending:
            say(f"{question.describe()}\n/continue asks this again.", fg="yellow")

    def handle(self, line: str) -> None:
        if command := re.fullmatch(r"(/[\w:-]+)(?:\s+(.*))?", line, re.DOTALL):
            name, rest = command[1].lower(), command[2] or ""
            if name not in self.commands:
                self.use_skill(command[1], rest)
            elif self.work and name not in _AT_ANY_TIME:
                raise UsageError(f"{name} must wait until the agent has finished. Esc interrupts it.")
            else:
                self.commands[name](rest)
        elif line.startswith("!"):
            self.commands_of_the_users.append(self.start(self.run_command(line[1:].strip())))
        elif line.lower() in ("y", "yes") and self.has_a_plan and not self.work:
            self.planning = False
            self.start(self.session.answer(True))
        elif line:
            self.send(line)

    def send(self, text: str, *more: Part) -> None:
        attached = [*more, *mentioned(self.journal, text, self.stored.project.workspace, anywhere=True)]

        async def after_the_commands() -> None:
            await asyncio.gather(*self.commands_of_the_users)
            outputs, self.outputs = self.outputs, []
            await self.session.send([text, *attached, *outputs], plan=self.planning)

        self.start(after_the_commands())

    def skills(self) -> dict[str, Definition]:
        """The user's skills, by the commands for them."""
        project = self.stored.project
        with open_workspace(project.workspace, project.root, Sandbox(), f"{self.session.id}~skills") as workspace:
            return {f"/{name.lower()}": it for name, it in SetupFiles(workspace, lambda _: None).skills().items()}

    def use_skill(self, name: str, arguments: str) -> None:
        skills, line = self.skills(), f"{name} {arguments}".strip()
        if name.lower() in skills:
            self.send(line, Text(f"\n\n{loaded(skills[name.lower()], arguments)}"))
        elif arguments and os.path.exists(name):
            self.send(line)
        else:
            raise UsageError(f"There is no command {name}. There are: {', '.join({**self.commands, **skills})}.")

    async def run_command(self, command: str) -> None:
        """Run the user's own command, as their shell would."""
        project, printed = self.stored.project, Capture()
        process = await asyncio.create_subprocess_exec(
            *Launch([os.environ.get("SHELL") or "/bin/sh", "-c", command]).supervised(),
            cwd=project.workspace,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            assert process.stdout
            await printed.read(process.stdout)
        finally:
            if not (process.stdout and process.stdout.at_eof()):
                process.terminate()
            code = await process.wait()
            output = clip(without_colours(printed.text()), _LONGEST_OUTPUT).rstrip()
            say(output := f"{output}\n[exit code {code}]".lstrip() if code else output)
        self.outputs.append(
            attachment(self.journal, "a command that the user ran", clean(f"$ {command}\n{output}").encode())
        )

    def start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[None]":
        """Carry out some work while the prompt stays open."""

        async def carry_out() -> None:
            try:
                await work
            except asyncio.CancelledError:
                self.progress.line("Interrupted. Say what to do instead, or /continue.", fg="yellow")
            except SpragError as error:
                self.progress.end_stream()
                complain(str(error))
            finally:
                self.work.discard(task)
                if not self.work:
                    self.progress.end_stream()
                    say()
                self.prompt.redraw()

        self.work.add(task := self.runner.get_loop().create_task(carry_out()))
        return task

    def do_plan(self, message: str) -> None:
        """Start or stop planning, in which nothing can be written: /plan, or /plan MESSAGE."""
        self.planning = bool(message) or not self.planning
        if message:
            self.send(message)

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

    def do_compact(self, instructions: str) -> None:
        """Replace the earlier steps with a summary now."""
        if instructions:
            raise UsageError("/compact takes no instructions. Your own messages always outlast it.")

        async def compact() -> None:
            if not await self.session.compact():
                say("Nothing was compacted.")

        self.start(compact())

    def do_model(self, name: str) -> None:
        """Show the model, or change it: /model PROTOCOL:NAME."""
        if name:
            stored = replace(self.stored, options=replace(self.stored.options, model=name))
            self.agent, self.stored = stored.agent(journal=self.journal), stored
        say(self.agent.setup.model.name)

    def do_learn(self, complaint: str) -> None:
        """Turn a mistake in this conversation into a rule: /learn WHAT WENT WRONG."""
        from sprag.cli.learn import learn_from
        from sprag.ratchet.learn import Proposal

        project = Project(self.stored.project.root, self.stored.project.workspace)
        with suppress(click.Abort):
            proposal = Proposal("", incident=complaint)
            run, model = self.session.summary, self.agent.setup.model
            learn_from(self.journal, run, proposal, drafted=True, model=model, project=project)

    def do_continue(self, _: str) -> None:
        """Go on after an interruption or a failure, with no new message."""
        self.start(self.session.resume())

    def do_new(self, _: str) -> None:
        """Start a fresh conversation."""
        self.runner.run(self.session.close())
        self.session, self.planning, self.outputs = self.new_session(checked_id(None)), False, []
        say("This is a fresh conversation.", dim=True)

    def do_help(self, _: str) -> None:
        """Show this."""
        for name, command in self.commands.items():
            say(f"{name:10} {command.__doc__}")
        say(_KEYS, dim=True)

    def do_exit(self, _: str) -> None:
        """Leave."""
        raise EOFError
