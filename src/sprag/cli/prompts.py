"""Reading from the person at the terminal: their messages, and their answers to a run's questions."""

import asyncio
import glob
import re
import shutil
import signal
import sys
import termios
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import StdoutProxy

from sprag.checks.permits import lasting, named_by
from sprag.cli.terminal import inert, say
from sprag.core.events import Answered, Asked
from sprag.core.run import Answer
from sprag.project import Project
from sprag.util.git import Repository
from sprag.util.paths import private_folder, state_folder
from sprag.util.text import Secrets, short_hash

_DECISIONS = {"y": "y", "yes": "y", "n": "n", "no": "n", "o": "o", "once": "o", "a": "a", "always": "a"}
_SHORTEST_REASON = 4
_MOST_FILES, _MOST_COMPLETIONS, _PREVIEW_LINES = 50_000, 30, 6


def choices_for(asked: Asked) -> str:
    if asked.kind == "question":
        return "Your answer: "
    if lasting(asked.permits):
        return "Allow it? y (this run), o (once), a (always), n, or what to do instead: "
    if asked.permits:
        return f"Allow it? y, a (always `{inert(named_by(asked.permits))}`), n, or what to do instead: "
    return "Allow it? y, n, or what to do instead: "


def answer_in(typed: str, asked: Asked) -> Answer:
    """What the user means, or None if it may be a slip of the finger."""
    decision = _DECISIONS.get(typed.lower())
    if asked.kind == "question":
        return typed or None
    if decision in ("y", "n"):
        return decision == "y"
    if decision and asked.permits:
        return Answered(approved=True, scope="once" if decision == "o" else "always")
    # Text is a denial, which "yes, but" may or may not be.
    is_unclear = len(typed) < _SHORTEST_REASON or re.match(
        r"(?i)(y|yes|yeah|yep|ok|okay|sure|always)\b|go ahead", typed
    )
    return None if decision or is_unclear else typed


async def ask_in_place(asked: Asked) -> Answer:
    """Ask on the terminal. Ctrl-D leaves the run waiting, and Ctrl-C interrupts it."""
    say(asked.describe(), err=True, fg="yellow")
    # What was typed before the question appeared is no answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    try:
        while (
            answer := answer_in((await session.prompt_async(choices_for(asked), handle_sigint=False)).strip(), asked)
        ) is None:
            continue
    except EOFError:
        return None
    except KeyboardInterrupt:
        signal.raise_signal(signal.SIGINT)
        return await asyncio.Future[Answer]()
    return answer


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        super().store_string(Secrets().scrub(string))


class _Completer(Completer):
    """Completes a command after /, and a path after @."""

    def __init__(self, workspace: Path, commands: Callable[[], Iterable[str]]) -> None:
        self._workspace, self._commands = workspace, commands
        self.files: list[str] | None = None
        self.commands: list[str] | None = None

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        word = document.get_word_before_cursor(WORD=True)
        if word.startswith("/") and word == document.text:
            self.commands = self.commands or list(self._commands())
            yield from (Completion(name, -len(word)) for name in self.commands if name.startswith(word))
        elif word.startswith("@"):
            part = word[1:].lower()
            found = sorted(
                (it for it in self._names() if part in it.lower()),
                key=lambda it: (not it.lower().startswith(part), len(it)),
            )
            yield from (Completion("@" + name.replace(" ", "\\ "), -len(word)) for name in found[:_MOST_COMPLETIONS])

    def _names(self) -> list[str]:
        if self.files is None:
            walked = glob.iglob("**", root_dir=self._workspace, recursive=True)
            names = islice(Repository.at(self._workspace).files() or walked, _MOST_FILES)
            self.files = [name for name in names if name.isprintable()]
        return self.files


class MessagePrompt:
    """The conversation's prompt, which stays while the agent works. A question takes it over until it is answered.

    `state` gives the prompt's sign, and any text to show above it.
    """

    def __init__(
        self,
        project: Project,
        commands: Callable[[], Iterable[str]],
        state: Callable[[], tuple[str, str]],
        interrupt: Callable[[], None],
    ) -> None:
        self._state = state
        self._question: tuple[Asked, asyncio.Future[Answer]] | None = None
        # A message that was being typed when a question came is still a message.
        self._is_drafting = False
        self._completer = _Completer(project.workspace, commands)
        self._session: PromptSession[str] = PromptSession(
            self._message,
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_keys(interrupt),
            history=_History(private_folder(state_folder() / "history") / short_hash(project.root)),
            completer=ThreadedCompleter(self._completer),
            reserve_space_for_menu=4,
            erase_when_done=True,
        )
        # How long Esc waits to see whether it is the start of Alt-Enter or an arrow key.
        self._session.app.ttimeoutlen = self._session.app.timeoutlen = 0.05

    async def read(self) -> str:
        """The next message or command. Answers go to their questions meanwhile."""
        while True:
            self._completer.files = self._completer.commands = None
            with StdoutProxy(0.02, raw=True) as above, redirect_stdout(above), redirect_stderr(above):
                typed = (await self._session.prompt_async(handle_sigint=False)).strip()
                above.flush()
            question, self._is_drafting = None if self._is_drafting else self._question, False
            if question is None or re.match(r"!|/[a-z]+$", typed):
                if typed:
                    say("> " + typed.replace("\n", "\n  "), bold=True)
                return typed
            say(choices_for(question[0]) + typed)
            if (answer := answer_in(typed, question[0])) is not None:
                self._question = None
                question[1].set_result(answer)

    async def ask(self, asked: Asked) -> Answer:
        say(asked.describe(), err=True, fg="yellow")
        answered: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._question, self._is_drafting = (asked, answered), bool(self._session.default_buffer.text)
        self.redraw()
        try:
            return await answered
        finally:
            self._question = None

    def redraw(self) -> None:
        self._session.app.invalidate()

    def _message(self) -> StyleAndTextTuples:
        self._is_drafting &= bool(self._session.default_buffer.text)
        if self._question and not self._is_drafting:
            return [("bold ansiyellow", choices_for(self._question[0]))]
        sign, above = self._state()
        if self._question:
            above = "The question above waits until you have sent or cleared this."
        width = shutil.get_terminal_size().columns - 1
        lines = [part for line in inert(above[-2000:]).splitlines() for part in textwrap.wrap(line, width)]
        return [
            ("ansibrightblack", "".join(f"{line}\n" for line in lines[-_PREVIEW_LINES:])),
            ("bold ansicyan", f"{sign} "),
        ]


def _keys(interrupt: Callable[[], None]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("escape")
    def close_menu_or_interrupt(event: KeyPressEvent) -> None:
        if event.current_buffer.complete_state:
            event.current_buffer.cancel_completion()
        else:
            interrupt()

    @keys.add("c-c")
    def clear_and_interrupt(event: KeyPressEvent) -> None:
        event.current_buffer.reset()
        interrupt()

    return keys
