"""The conversation, in a real terminal."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from support import needed, processes_with, unique_seconds, wait_until
from support.server import Turn, use
from support.sharing import PAUSE, during_the_pause, read, write


class Terminal:
    def __init__(self, socket):
        self.command = ["tmux", "-u", "-f", os.devnull, "-S", socket]

    def tmux(self, *args):
        return subprocess.run([*self.command, *args], capture_output=True, text=True).stdout

    @property
    def screen(self):
        return "\n".join(map(str.rstrip, self.tmux("capture-pane", "-p", "-J", "-S", "-").splitlines()))

    def shows(self, text, then=">"):
        """Wait for the text, and for a prompt after it."""
        try:
            wait_until(lambda: text in (screen := self.screen) and screen.rstrip().endswith(then), 30)
        except AssertionError:
            pytest.fail(f"never saw {text!r} on:\n{self.screen}")

    def type(self, text, *keys):
        self.tmux("send-keys", "-l", "--", text)
        self.tmux("send-keys", *(keys or ["Enter"]))


@pytest.fixture
def terminal(server, monkeypatch):
    needed(shutil.which("tmux"), "tmux is not installed")
    monkeypatch.setenv("SPRAG_MODEL", "openai:gpt-6.2-sol")
    with tempfile.TemporaryDirectory() as folder:
        terminal = Terminal(f"{folder}/s")
        terminal.tmux(
            "new-session",
            "-d",
            "-x",
            "110",
            "-y",
            "40",
            "sh",
            "-c",
            f"{sys.executable} -m sprag; echo left $?; sleep 60",
        )
        try:
            terminal.shows("/help")
            yield terminal
        finally:
            terminal.tmux("kill-server")


def test_a_conversation_edits_shows_diffs_and_undoes(terminal, server, workspace):
    server.script(
        use("write_file", path="a.py", content="x = 1\n"), "It is **written**, as a List<int>.\n\n- one\n- two &#27;[2J"
    )
    terminal.type("Write a.py", "M-Enter")
    terminal.type("with one line.")
    terminal.shows("• two")
    assert ("+x = 1" in terminal.screen, "It is written, as a List<int>." in terminal.screen) == (True, True)
    assert "Write a.py\\nwith one line." in server.last

    server.script(use("run_bash", command="sed -i s/1/2/ a.py"), "Changed.")
    terminal.type("Change it.")
    terminal.shows("Changed.")
    for command, expected in (
        ("/cost", "4 steps"),
        ("/undo", "undid a.py"),
        ("/diff", "+++ b/a.py"),
        ("/nope", "no command"),
    ):
        terminal.type(command)
        terminal.shows(expected)
    assert (workspace / "a.py").read_text() == "x = 1\n"

    server.script("A summary.", "From the other model.")
    for command, expected in (
        ("/compact", "compacted"),
        ("/model openai-chat:other", "other\n"),
        ("Hello.", "From the other"),
    ):
        terminal.type(command)
        terminal.shows(expected)
    assert (server.requests[-1]["model"], "A summary." in server.last, "undid" in server.last) == ("other", True, True)

    terminal.type("", "Up")
    terminal.shows("Hello.", then="> Hello.")
    terminal.type("", "C-u", "C-d")
    terminal.shows("sprag --resume", then="left 0")


def test_approval_is_asked_in_place_and_ctrl_c_keeps_the_conversation(terminal, server, workspace):
    seconds = unique_seconds()
    server.script(use("write_file", path="AGENTS.md", content="Rule."), use("run_bash", command=f"sleep {seconds}"))
    terminal.type("Add a rule.")
    terminal.shows("content: Rule.", then="instead:")
    terminal.type("y")
    wait_until(lambda: processes_with(seconds))
    terminal.type("", "C-c")
    terminal.shows("Interrupted.")
    assert (processes_with(seconds), (workspace / "AGENTS.md").read_text()) == ([], "Rule.")

    server.script(Turn("Streaming so far", fault="silence"), use("ask_user", question="Which port?"), "Still here.")
    terminal.type("Talk.")
    terminal.shows("Streaming so far", then="…")
    terminal.type("", "C-c")
    terminal.shows("far\nInterrupted.")
    terminal.type("/continue")
    terminal.shows("Which port?", then="Your answer:")
    terminal.type("", "C-c")
    terminal.shows("Which port?\nInterrupted.")
    terminal.type("8443")
    terminal.shows("Still here.")
    assert [text in server.last for text in ("Add a rule.", "outcome is unknown", "8443")] == [True] * 3


def test_without_a_terminal_nothing_prompts(sprag):
    done = sprag()
    assert (done.returncode, "needs a terminal" in done.stderr) == (2, True)


def test_a_mistake_is_learned_in_the_conversation_and_guarded_at_once(terminal, server, workspace):
    draft = {"step": 1, "id": "no-todo", "incident": "It left a TODO.", "rule": "Leave no TODO.", "adds": "TODO"}
    server.script(use("write_file", path="a", content="TODO"), "Wrote.", json.dumps(draft))
    terminal.type("Write a.")
    terminal.shows("Wrote.")
    terminal.type("/learn it left a TODO")
    for question, answer in (("Save this?", "y"), ("Reproduce it", "n")):
        terminal.shows(question, then="[y/N]:")
        terminal.type(answer)
    terminal.shows("[y/N]: n")
    server.script(use("write_file", path="b", content="TODO"), "Blocked.")
    terminal.type("Write b.")
    terminal.shows("Blocked.")
    assert ("guard no-todo" in terminal.screen, (workspace / "b").exists()) == (True, False)


def test_typing_steers_escape_interrupts_and_a_slip_is_no_denial(terminal, server, workspace):
    seconds = unique_seconds()
    server.script(
        use("run_bash", command=PAUSE),
        use("write_file", path="AGENTS.md", content="Rule."),
        use("run_bash", command=f"sleep {seconds}"),
    )
    terminal.type("Work.")
    terminal.shows("Type to steer", then="…")
    terminal.type("Use tabs.")
    terminal.shows("> Use tabs.", then="…")
    terminal.type("And half a th", "-l", "o")
    terminal.shows("Use tabs.", then="half a tho")
    during_the_pause(workspace, lambda: None)
    terminal.shows("question above waits", then="half a tho")
    assert "Use tabs." in server.last
    terminal.type("ught.")
    terminal.shows("> And half a thought.", then="instead:")
    terminal.type("a")
    terminal.shows("instead: a\n", then="instead:")
    terminal.type("y")
    wait_until(lambda: processes_with(seconds))
    terminal.type("", "Escape")
    terminal.shows("Interrupted.")
    assert (processes_with(seconds), (workspace / "AGENTS.md").read_text(), "half a thought." in server.last) == (
        [],
        "Rule.",
        True,
    )


def test_files_commands_skills_and_the_to_do_list(terminal, server, workspace):
    write(workspace, {"src/parser.py": "PARSER", ".claude/commands/fix.md": "Mend line $ARGUMENTS."})
    server.script(use("todo", items=["[x] Read", "Mend"]), "Seen.", "Mended.")
    terminal.type("!echo FROM-$((1 + 1))")
    terminal.shows("FROM-2")
    terminal.type("Look at @par", "s")
    terminal.shows("@src/parser.py", then="")
    terminal.type("", "Tab")
    terminal.shows("Look at @src/parser.py", then="")
    terminal.type(" now")
    terminal.shows("Seen.")
    assert ("PARSER" in server.last, "FROM-2" in server.last, "[x] Read\n    [ ] Mend" in terminal.screen) == (
        True,
        True,
        True,
    )
    terminal.type("/fix 12")
    terminal.shows("Mended.")
    assert "Mend line 12." in server.last


def test_a_plan_is_accepted_and_continue_comes_back_to_the_end(terminal, server, workspace, sprag):
    server.script(
        use("write_file", path="a", content="early"),
        "My plan.",
        use("write_file", path="b", content="x"),
        "It is **built**.",
        "Other.",
    )
    terminal.type("/plan Build it.")
    terminal.shows("y carries the plan out.", then="plan>")
    terminal.type("y")
    terminal.shows("It is built.")
    assert read(workspace, "a", "b") == [None, "x"]
    terminal.type("/exit")
    terminal.shows("sprag --continue", then="left 0")
    sprag("run", "Something else.")
    terminal.tmux("new-window", f"{sys.executable} -m sprag --continue")
    terminal.shows("Carry it out.\nIt is built.")
