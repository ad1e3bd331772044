"""Steering a run from elsewhere, plans, and what comes along with a task."""

import os
import subprocess
import sys

import pytest
from support.pictures import image
from support.server import extends, use
from support.sharing import PAUSE, during_the_pause, read, write

from sprag.cli.prompts import answer_in
from sprag.core.events import Asked
from sprag.workspace.setup_files import mentions


def test_send_steers_a_run_in_another_process_and_refuses_one_that_has_ended(sprag, server, workspace):
    (workspace / "a.png").write_bytes(image())
    server.script(use("run_bash", command=PAUSE), "Done.")
    running = sprag("run", "Go.", wait=False)
    during_the_pause(workspace, lambda: sprag("send", "last", "Make it like @a.png instead."))
    assert ("read your message" in running.communicate()[1], "instead." in server.last, '"image"' in server.last) == (
        True,
        True,
        True,
    )
    late = sprag("send", "last", "Too late.")
    assert (late.returncode, "sprag resume" in late.stderr) == (2, True)
    server.script("Again.")
    sprag("resume", "last", "More.")
    assert "Too late." not in server.last


def test_the_dashboard_steers_a_run_in_a_terminal(sprag, serve, server, repository):
    served = serve()
    server.script(use("run_bash", command=PAUSE), "Done.")
    running = sprag("run", "Go.", "--id", "r", wait=False)
    during_the_pause(repository, lambda: served.post("r", "messages", text="Use tabs."))
    running.communicate()
    assert (running.returncode, "Use tabs." in server.last, len(server.requests)) == (0, True, 2)


def test_a_plan_writes_nothing_and_runs_no_stop_hook_until_it_is_accepted(tier, sprag, server, repository, git):
    write(repository, {"sprag.toml": '[[hooks]]\nname = "t"\non = "before_stop"\nrun = "ls a"'})
    writing = [
        use("write_file", path="a", content="x"),
        use("run_bash", command="touch b; git branch c"),
        use("run_bash", command="touch d", background=True),
    ]
    server.script(
        writing, use("delegate", task="Write."), use("run_bash", command="touch e"), "No.", "A plan.", "A better plan."
    )
    planned, revised = sprag("run", "Add a.", "--plan"), sprag("resume", "last", "Shorter.")
    assert (planned.stdout, revised.stdout, "--approve" in revised.stderr) == ("A plan.\n", "A better plan.\n", True)
    assert (git("status", "--short"), git("branch")) == ("?? sprag.toml", "* main")
    before = server.bodies[-1]
    server.script("Too early.", use("write_file", path="a", content="x"), "Done.")
    assert (sprag("resume", "last", "--approve").stdout, read(repository, "a")) == ("Done.\n", ["x"])
    assert extends(server.bodies[-1], before)


def test_files_and_piped_input_join_the_task_without_their_secrets(sprag, server, workspace, home):
    write(workspace, {"a b.txt": "\ufeffFIRST\r\n", ".env": "KEY=tell-nobody"})
    write(home, {"diary": "PRIVATE", "second.txt": "SECOND"})
    server.script("Done.")
    task = "Read @a\\ b.txt, ask @bob, and @~/diary."
    done = sprag(
        "run", task, "--attach", home / "second.txt", stdin="E4711 at https://u:Passw0rd99@h/ @.env tell-nobody\n"
    )
    assert [
        word in server.last for word in (">\\nFIRST\\n<", "SECOND", "E4711", "PRIVATE", "Passw0rd99", "tell-nobody")
    ] == [
        True,
        True,
        True,
        False,
        False,
        False,
    ]
    assert "not attached" in done.stderr
    refused = sprag("run", "Read @.env")
    assert (refused.returncode, "holds secrets" in refused.stderr, len(server.requests)) == (2, True, 1)


def test_a_slow_pipe_is_waited_for_and_one_that_is_merely_open_is_not(server):
    server.script("Done.", "Done.")
    command = [sys.executable, "-m", "sprag", "run", "Go."]
    subprocess.run(["bash", "-c", '(sleep 4; echo LATE) | "$@"', "bash", *command], check=True, capture_output=True)
    assert "LATE" in server.last
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        assert subprocess.run(command, stdin=stdin, capture_output=True, timeout=60).returncode == 0


def test_a_reply_is_printed_once_although_a_notice_comes_with_it(sprag, server):
    server.script("The one answer.")
    done = sprag("run", "Go.", "--model", "anthropic:acme-large")
    assert ("price" in done.stderr, done.stderr.count("The one answer.")) == (True, 1)


def test_the_answer_is_printed_once_in_a_log_that_takes_both_streams(server, tmp_path):
    server.script("The one answer.")
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "sprag", "run", "Go."]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)
    assert (tmp_path / "log").read_text().count("The one answer.") == 1


@pytest.mark.parametrize(
    "text", ["@app/[id]/(a)/p.tsx", "(see @app/[id]/(a)/p.tsx).", "@app/[id]/(a)/p.tsx:12", '"@app/[id]/(a)/p.tsx#L1"']
)
def test_a_name_with_brackets_is_found_among_punctuation(workspace, text):
    write(workspace, {"app/[id]/(a)/p.tsx": ""})
    assert list(mentions(text, workspace).values()) == [workspace / "app/[id]/(a)/p.tsx"]


@pytest.mark.parametrize(
    ("typed", "meant"), [("Y", True), ("no", False), ("a", None), ("yes please", None), ("use uv", "use uv")]
)
def test_only_a_clear_answer_counts(typed, meant):
    assert answer_in(typed, Asked(kind="approval", text="", tool="t", input={}, call_key="k")) == meant
