"""Reading from the person at the terminal."""

import asyncio
import sys
import termios
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from sprag.cli.terminal import say
from sprag.core.events import Asked
from sprag.core.run import Answer
from sprag.util.paths import private_folder, state_folder
from sprag.util.text import Secrets, short_hash


async def ask_in_place(asked: Asked) -> Answer:
    """Ask on the terminal. Ctrl-D leaves the run waiting, and Ctrl-C interrupts it."""
    say(asked.describe(), err=True, fg="yellow")
    # What was typed before the question appeared is no answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    prompt = "Your answer: " if asked.kind == "question" else "Allow it? y, n, or what to do instead: "
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    try:
        while not (typed := (await session.prompt_async(prompt, handle_sigint=False)).strip()):
            continue
    except EOFError:
        return None
    except KeyboardInterrupt:
        task = asyncio.current_task()
        assert task
        task.cancel()
        raise asyncio.CancelledError from None
    decisions = {"y": True, "yes": True, "n": False, "no": False}
    return decisions.get(typed.lower(), typed) if asked.kind == "approval" else typed


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        super().store_string(Secrets().scrub(string))


def message_prompt(project: Path, commands: Iterable[str]) -> PromptSession[str]:
    keys = KeyBindings()

    @keys.add("enter")
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession(
        [("bold ansicyan", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        history=_History(private_folder(state_folder() / "history") / short_hash(project)),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
    )
