"""After a crash at any moment, a run goes on and repeats no effect."""

import asyncio
import json
import os
import signal

import pytest
from support import processes_with, tree, unique_seconds, wait_until
from support.crashing import Crash, CrashingJournal, crashes
from support.server import Turn, use

from sprag import Agent, Hook, tool
from sprag.core.messages import Reply
from sprag.journal import SqliteJournal
from sprag.testing import ScriptedModel, call
from sprag.workspace import undo


def test_a_crash_at_every_event_in_turn_repeats_no_effect(tmp_path, server):
    def by_position(body):
        replies = sum(message["role"] == "assistant" for message in body["messages"])
        script = [[use("pay", who=who) for who in "abc"], [use("look"), use("look"), use("pay", who="d")]]
        return Turn(calls=script[replies], thinking="Hm.") if replies < 2 else Turn(f"Done {replies}.", thinking="So.")

    server.otherwise = by_position

    def attempt(crashing, reopened):
        paid = []

        def pay(who: str):
            """Pay someone."""
            paid.append(who)
            return f"Paid {who}."

        @tool(read_only=True)
        def look():
            """Look."""

        hooks = [Hook("twice", "before_stop", lambda event: event.answer != "Done 2."), Hook("ok", "before_tool", bool)]
        agent = lambda journal: Agent("anthropic:m", tools=[pay, look], hooks=hooks, journal=journal)  # noqa: E731
        try:
            agent(crashing).run_sync("Pay.", id="r")
        except Crash:
            assert agent(reopened).run_sync("Pay.", id="r").output == "Done 3."
            assert len(paid) == len(set(paid))
            told = server.last.count("Paid ")
            assert told <= len(paid) <= told + server.last.count("outcome is unknown")
            assert len(paid) == 4 or "outcome is unknown" in server.last
            return True
        return False

    assert crashes(tmp_path, attempt) > 30


def test_a_calls_start_is_flushed_to_disk_before_its_effect():
    """SQLite flushes a commit only under `synchronous = FULL`, so the test listens to what it is sent."""
    journal, statements = SqliteJournal(), []
    journal._db.set_trace_callback(statements.append)

    def pay():
        """Pay."""
        statements.append("the effect")

    Agent(ScriptedModel(call("pay"), "Done."), tools=[pay], journal=journal).run_sync("Pay.")
    before = statements[: statements.index("the effect")]
    [start] = [index for index, sql in enumerate(before) if "'call_started'" in sql]
    modes = [sql for sql in before[:start] if sql.startswith("PRAGMA synchronous")]
    assert (modes[-1:], "COMMIT" in before[start:]) == (["PRAGMA synchronous = FULL"], True)


def test_calls_that_had_not_started_do_not_run_once_the_user_has_spoken(tmp_path, workspace):
    model = ScriptedModel(call("write_file", path="a", content=""), "Stopped.")
    with pytest.raises(Crash):
        Agent(model, workspace=workspace, layers=[], journal=CrashingJournal(tmp_path / "j", 4, True)).run_sync(
            "Go.", id="r"
        )
    Agent(model, workspace=workspace, journal=tmp_path / "j").resume_sync("r", "No, don't.")
    assert "the user sent a message first" in model.results[0].text
    assert (model.notes[-1], list(workspace.iterdir())) == ("No, don't.", [])
    assert isinstance(model.requests[-1].messages[1], Reply)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_real_kill_during_the_second_of_three_calls(tier, server, sprag, workspace, how):
    seconds = unique_seconds()
    second = f"echo 2 >> log; echo model = \\'ollama:x\\' > sprag.toml; setsid sleep {seconds} & sleep {seconds}"
    server.script([use("run_bash", command=command) for command in ("echo 1 >> log", second, "echo 3 >> log")], "Done.")
    running = sprag("run", "Count.", "--model", "openai:m", "--id", "r", wait=False)
    wait_until(lambda: len(processes_with(seconds)) == 2)

    busy = sprag("resume", "r")
    assert (busy.returncode, "busy" in busy.stderr) == (1, True)
    running.send_signal(how)
    running.communicate()
    assert running.returncode == (-9 if how == signal.SIGKILL else 130)
    wait_until(lambda: not processes_with(seconds) and not (workspace / "sprag.toml").exists())
    [listed] = json.loads(sprag("runs", "--json").stdout)
    assert listed["status"] == ("interrupted" if how == signal.SIGKILL else "cancelled")

    resumed = sprag("resume", "r")
    assert (resumed.returncode, resumed.stdout, (workspace / "log").read_text()) == (0, "Done.\n", "1\n2\n")
    first, unknown, skipped = (item["output"] for item in server.requests[-1]["input"] if "output" in item)
    assert ("exit code 0" in first, "outcome is unknown" in unknown, "was not run" in skipped) == (True, True, True)


def test_a_crash_at_every_event_of_a_delegated_edit_still_leaves_it_undoable(tmp_path, workspace):
    def by_position(request):
        replies = sum(isinstance(message, Reply) for message in request.messages)
        is_child = request.messages[0].text == "Append."
        return "Done." if replies else call("append") if is_child else call("delegate", task="Append.")

    def append():
        """Append to the log."""
        with (workspace / "log").open("a") as file:
            file.write("x")

    def attempt(crashing, reopened):
        (workspace / "log").write_text("")

        def agent(journal):
            return Agent(ScriptedModel(*[by_position] * 9), tools=[append], workspace=workspace, journal=journal)

        try:
            agent(crashing).run_sync("Go.", id=crashing.path.stem)
        except Crash:
            result = agent(reopened).run_sync("Go.", id=crashing.path.stem)
            assert (result.output, (workspace / "log").read_text() in ("", "x")) == ("Done.", True)
            with undo.open_run(reopened, reopened.summary(result.id)) as run:
                asyncio.run(undo.undo(run))
            assert (workspace / "log").read_text() == ""
            return True
        return False

    assert crashes(tmp_path, attempt) > 20


def test_after_a_kill_undo_covers_the_interrupted_call_but_not_what_the_user_did_later(
    server, sprag, workspace, tmp_path
):
    server.script(use("run_bash", command="echo agent > made; sleep 600"))
    running = sprag("run", "Go.", "--model", "openai:m", wait=False)
    wait_until((workspace / "made").exists)
    running.kill()
    running.communicate()
    # Move the moment of death back, so that the user's file comes well after it and the agent's just before.
    [alive] = (tmp_path / "state").rglob("alive")
    os.utime(alive, ns=(0, (workspace / "made").stat().st_ctime_ns - 400_000_000))
    wait_until(
        lambda: (
            (workspace / "mine").write_text("user")
            and (workspace / "mine").stat().st_ctime > (workspace / "made").stat().st_ctime
        )
    )
    assert "+agent" in sprag("diff", "last").stdout
    assert sprag("undo", "last").returncode == 0
    assert [path.name for path in workspace.iterdir()] == ["mine"]


def test_a_kill_during_a_checkpoint_spoils_nothing(server, sprag, workspace, tmp_path):
    for number in range(3000):
        (workspace / f"f{number}").write_bytes(os.urandom(4000))
    before = tree(workspace)
    server.script(use("run_bash", command="rm f1*"), "Done.")
    running = sprag("run", "Go.", "--model", "openai:m", wait=False)
    wait_until(lambda: any((tmp_path / "state").glob("workspaces/*/*/git/objects/pack/*")))
    running.kill()
    running.communicate()
    assert [sprag(command, "last").returncode for command in ("resume", "undo")] == [0, 0]
    assert tree(workspace) == before
