import asyncio
import signal
import socket
from urllib.request import urlopen

import pytest
from cluster import free_port
from support import processes_with, unique_seconds, wait_until
from support.server import use
from support.sharing import notices, read, shell, take_back, write
from support.web import User

from sprag import Agent, Guard, RunWaiting, tool
from sprag.journal import SqliteJournal
from sprag.session import Session
from sprag.testing import ScriptedModel, call

WAIT = call("job", id=1, wait=60)


def job(command):
    return call("run_bash", command=command, background=True)


def waiting_for(condition):
    """The tool `until`, during which jobs and the user go on, as they do while a model thinks."""

    def until() -> str:
        """Wait."""
        wait_until(condition)
        return "Waited."

    return [tool(read_only=True)(until)]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_server_answers_the_next_call_and_the_user_and_then_stops(namespaces, play, workspace, address):
    write(workspace, {"page": "SERVED"})
    port, opened = free_port(), []

    def opens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0 and not opened.append(urlopen(url).read())

    url = f"http://localhost:{port}/page"
    steps = [
        job(f"python -m http.server -b {address} {port}"),
        call("job", id=1, until="Serving"),
        shell(f"curl -s {url}"),
    ]
    model = play(
        *steps,
        call("until"),
        call("job", id=1),
        call("job", id=1, stop=True),
        shell(f"curl -s {url}"),
        tools=waiting_for(opens),
    )
    started, ready, got, _, log, stopped, gone = model.results
    assert ("job 1" in started.text, "[still running]" in ready.text, got.output, opened) == (
        True,
        True,
        "SERVED",
        [b"SERVED"],
    )
    assert (log.text.count("GET /page"), "Serving" in log.text, f"localhost:{port}" in notices(model)) == (
        2,
        False,
        True,
    )
    assert ("It was stopped." in stopped.text, gone.is_error, opens()) == (True, True, False)


def test_a_port_that_the_user_has_taken_is_offered_under_another_number(namespaces, play):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        steps = [job(f"python -m http.server {port}"), call("job", id=1, until="Serving"), call("job", id=1, wait=1.5)]
        told = play(*steps).results[-1].text
    assert ("The user can open http://localhost:" in told, str(port) in told) == (True, False)


def test_the_model_hears_of_a_job_that_ends_and_nothing_outlives_the_run(any_observer, play):
    seconds = unique_seconds()
    steps = [job("echo early; exit 3"), job(f"setsid sleep {seconds} & sleep {seconds}"), call("job", id=2, wait=2)]
    model = play(*steps, call("job", id=1), call("job", id=9))
    assert "Job 1 (`echo early; exit 3`) has ended with exit code 3" in model.notes[-1]
    assert (model.results[3].text, "running: 2" in model.results[4].text) == ("early\n[exit code 3]", True)
    assert processes_with(seconds) == []


def test_a_killed_runs_jobs_end_and_what_they_wrote_is_undone(tier, sprag, server, workspace):
    seconds = unique_seconds()
    write(workspace, {"a": "old\n"})
    command = f"sleep 0.5; echo new > a; echo b > b; sleep 0.3; setsid sleep {seconds} & sleep {seconds}"
    server.script(use("run_bash", command=command, background=True), use("job", id=1, wait=600))
    running = sprag("run", "Go.", wait=False)
    wait_until(lambda: len(processes_with(seconds)) == 2)
    running.send_signal(signal.SIGKILL)
    running.communicate()
    wait_until(lambda: not processes_with(seconds))
    write(workspace, {"mine": "kept"})
    assert sprag("undo", "last").returncode == 0
    assert read(workspace, "a", "b", "mine") == ["old\n", None, "kept"]


def test_what_a_job_writes_is_undone_and_what_the_user_saves_meanwhile_is_not(tier, play, workspace):
    write(workspace, {"a": "old\n", "mine": "old\n"})
    logging = job("exec > log; for n in $(seq 1000); do echo $n; echo $n > a; sleep 0.03; done")

    def user_saves():
        return (workspace / "log").exists() and (workspace / "mine").write_text("new\n")

    pause = call("job", id=1, wait=0.3)
    model = play(logging, call("until"), pause, shell("echo x > b; sleep 0.2"), pause, tools=waiting_for(user_saves))
    assert not [name for result in model.results for name in result.changed if name != "b"]
    take_back(model)
    assert read(workspace, "a", "b", "log", "mine") == ["old\n", None, None, "new\n"]


def test_a_file_that_a_job_and_a_call_both_write_is_undone(tier, play, workspace):
    write(workspace, {"a": "old\n"})
    model = play(
        job("while true; do echo job >> a; sleep 0.1; done"),
        shell("sleep 0.4; echo call >> a; sleep 0.4"),
        call("job", id=1, wait=0.3),
    )
    take_back(model)
    assert read(workspace, "a") == ["old\n"]


def test_a_guard_takes_back_what_a_job_writes_and_stops_that_job_alone(tier, play, workspace):
    write(workspace, {"a.py": "x = 1\n"})
    steps = [job("sleep 0.3; echo 'print(1)' >> a.py; echo ok > b.py; sleep 600"), job("sleep 600"), call("until")]
    model = play(
        *steps,
        call("job", id=1),
        call("job", id=2),
        guards=[Guard("no-print", adds="print")],
        tools=waiting_for((workspace / "b.py").exists),
    )
    assert read(workspace, "a.py", "b.py") == ["x = 1\n", "ok\n"]
    assert any("background job wrote" in note and "no-print" in note for note in model.notes)
    assert ["[still running]" in result.text for result in model.results[-2:]] == [False, True]


def test_where_writes_are_not_tracked_a_job_reverts_nothing_of_the_users(untracked, play, workspace):
    tools = waiting_for(lambda: (workspace / "mine.py").write_text("print(1)"))
    model = play(
        job("sleep 600"),
        call("job", id=1, wait=0.3),
        call("until"),
        guards=[Guard("no-print", adds="print")],
        tools=tools,
    )
    assert (read(workspace, "mine.py"), any("not the user" in note for note in model.notes)) == (["print(1)"], True)


def test_a_job_cannot_write_the_harness_or_read_a_secret_that_the_user_saves_anew(tier, play, workspace):
    write(workspace, {".env": "A=first-value-123", "AGENTS.md": "Rules."})

    def user_saves():
        if (workspace / "ready").exists():
            for name, text in ((".env", "A=second"), ("AGENTS.md", "New rules.")):
                (workspace / "draft").write_text(text)
                (workspace / "draft").replace(workspace / name)
            return (workspace / "go").write_text("x")
        return False

    late = job("touch ready; until [ -e go ]; do sleep 0.05; done; rev .env; echo x >> AGENTS.md")
    model = play(late, call("until"), WAIT, tools=waiting_for(user_saves))
    assert ("dnoces" in model.results[-1].text, read(workspace, "AGENTS.md")) == (False, ["New rules."])


def test_a_host_that_a_job_needs_is_asked_for_when_the_model_looks(internet, play):
    model = play(
        job("curl -sf http://files.test"),
        WAIT,
        job("curl -sf http://files.test"),
        call("job", id=2, wait=60),
        person=(user := User()),
    )
    assert (user.permits, "now allowed" in model.results[1].text, model.results[3].output) == (
        ["host:files.test"],
        True,
        "SERVED",
    )


def test_a_resumed_run_is_told_that_its_jobs_have_ended(workspace):
    agent = Agent(
        model := ScriptedModel(job("sleep 600"), call("ask_user", question="Go on?"), "Done."), workspace=workspace
    )
    with pytest.raises(RunWaiting):
        agent.run_sync("Go.", id="r")
    agent.resume_sync("r", "Yes.")
    assert "ended when the run was paused" in model.notes[-1]


def test_in_a_conversation_a_job_lasts_from_message_to_message(workspace):
    seconds = unique_seconds()
    steps = [
        job(f"sleep 0.5; echo x > late; sleep {seconds}"),
        "Started.",
        shell("touch a"),
        call("job", id=1),
        "Running.",
    ]
    agent = Agent(model := ScriptedModel(*steps), workspace=workspace)

    async def converse():
        session = Session(SqliteJournal(), "c", lambda: agent)
        await session.send("Start it.")
        await asyncio.to_thread(wait_until, lambda: processes_with(seconds))
        await session.send("Is it up?")
        outcome = await session.undo()
        assert (sorted(outcome.restored), bool(processes_with(seconds))) == (["a", "late"], True)
        await session.close()

    asyncio.run(converse())
    assert ("[still running]" in model.results[-1].text, processes_with(seconds)) == (True, [])


def test_waiting_on_for_a_silent_job_is_not_going_in_circles(play):
    assert play(job("sleep 600"), *[call("job", id=1, wait=0.7)] * 8).result.output == "Done."
