"""On real PostgreSQL and Temporal, with workers that share no folder."""

import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import cluster
import pytest
from support import ROOT, needed, wait_until
from support.server import by_position, use

from sprag import Run, events
from sprag.journal import open_journal

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def temporal():
    needed(cluster.program("temporal"), cluster.REMEDIES["temporal"])
    with cluster.Temporal() as running:
        yield running.address


class Cluster:
    def __init__(self, serve, folder, address, held):
        self.serve, self.folder, self.held = serve, folder, held
        self.shared = ["--temporal", address, "--queue", folder.name]
        self.effects = folder / "effects.log"
        self.effects.touch()
        self.machines = 0

    def machine(self):
        self.machines += 1
        (folder := self.folder / f"machine{self.machines}" / "project").mkdir(parents=True)
        return {"cwd": folder, "env": {"SPRAG_HOME": str(folder.parent / "state"), "EFFECTS": str(self.effects)}}

    def server(self, agent, files=None):
        machine = self.machine()
        for name, text in (files or {}).items():
            (machine["cwd"] / name).write_text(text)
        return self.serve(*self.shared, "--agent", f"support.apps:{agent}", **machine)

    def worker(self, agent, concurrency=20):
        machine = self.machine()
        command = [sys.executable, "-m", "sprag", "worker", *self.shared, "--agent", f"support.apps:{agent}"]
        options = {"cwd": machine["cwd"], "env": os.environ | machine["env"], "stdout": subprocess.PIPE}
        process = self.held.enter_context(subprocess.Popen([*command, "--concurrency", str(concurrency)], **options))
        self.held.callback(cluster.stop, process)
        assert process.stdout.readline().startswith(b"Working")
        return process

    def done(self):
        """Each effect as its run, its name and the process that had it."""
        return [tuple(line.split()) for line in self.effects.read_text().splitlines()]

    def open_the_gate(self):
        self.effects.with_suffix(".open").touch()


@pytest.fixture
def machines(serve, database, temporal, tmp_path, monkeypatch):
    monkeypatch.setenv("SPRAG_JOURNAL", database)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    with ExitStack() as held:
        yield Cluster(serve, tmp_path, temporal, held)


def test_200_runs_over_two_workers_one_of_which_is_killed(machines, server):
    def script(task):
        files = [use("write_file", path="a", content=task), use("edit_file", path="given", old="x", new=task)]
        return [
            files[0],
            use("effect", name="one"),
            use("effect", name="two", hold=int(task) >= 100),
            files[1],
            "Done.",
        ]

    server.otherwise = by_position(script)
    api, doomed, survivor = (
        machines.server("with_files", {"given": "x"}),
        *(machines.worker("with_files") for _ in range(2)),
    )
    ids = {api.submit(str(number)): number for number in range(200)}
    # Midway, every slot holds a run that has written one file, has one still to edit, and is inside a call.
    wait_until(lambda: sum(ids[run] >= 100 and name == "two" for run, name, _ in machines.done()) >= 40, 400)
    doomed.kill()
    machines.open_the_gate()

    assert [api.until(id, seconds=400)["status"] for id in ids] == ["completed"] * 200
    assert Counter((run, name) for run, name, _ in machines.done()) == Counter(
        (id, name) for id in ids for name in ("one", "two")
    )
    for id, number in ids.items():
        diffs = {file["path"]: file["diff"] for file in api.http.get(f"/api/runs/{id}/diff").json()}
        assert (f"+{number}\n" in diffs["a"], f"+{number}\n" in diffs["given"], len(diffs)) == (True, True, 2)
    moved = [id for id in ids if len(list(open_journal().read(id, only=[events.WorkspaceBuilt]))) == 2]
    assert (len(moved), {int(pid) for _, _, pid in machines.done()}) == (20, {doomed.pid, survivor.pid})


def test_a_frozen_worker_that_wakes_can_neither_append_nor_start_a_tool(machines, server):
    making = use("run_bash", command="echo kept > a; mkdir node_modules; touch node_modules/x; seq 100000")
    looking = use("run_bash", command="cat a; ls node_modules")
    server.script(making, [use("effect", name="held", hold=True), use("effect", name="next")], looking, "Done.")
    api, frozen = machines.server("with_files"), machines.worker("with_files")
    id = api.submit("Go.")
    wait_until(machines.done)
    frozen.send_signal(signal.SIGSTOP)
    machines.worker("with_files")
    assert api.until(id)["status"] == "completed"
    stored = list(open_journal().read(id))
    assert (
        "could not be carried over, so make them again if you need them: node_modules" in server.last,
        "kept\\nls: cannot" in server.last,
    ) == (True, True)
    [offloaded] = machines.folder.glob("machine3/state/runs/*/outputs/*")
    assert offloaded.read_text().endswith("100000\n[exit code 0]\nCreated a.")

    machines.open_the_gate()
    frozen.send_signal(signal.SIGCONT)
    # It gives the run up when its first append is refused, and only then deletes its scratch folder.
    wait_until(lambda: not any(machines.folder.glob("machine2/state/scratch/*")))
    assert (list(open_journal().read(id)), [name for _, name, _ in machines.done()]) == (stored, ["held"])


def test_postgres_restarts_under_load_and_loses_no_acknowledged_event(machines, server, postgres):
    server.otherwise = by_position(lambda task: [*(use("effect", name=f"e{n}") for n in range(25)), "Done."])
    api, _ = machines.server("plain"), machines.worker("plain")
    journal, acknowledged, finished = open_journal(), [], threading.Event()

    def write():
        with journal.claim("writer") as owner:
            run = Run("writer", journal, owner)
            while not finished.wait(0.002):
                run.record(events.Notice(text=str(len(acknowledged))))
                acknowledged.append(str(len(acknowledged)))

    ids = [api.submit(f"Task {number}") for number in range(30)]
    with ThreadPoolExecutor(31) as pool:
        writing, clients = pool.submit(write), pool.map(api.follow, ids)
        try:
            for progress in (100, 300):
                wait_until(lambda progress=progress: len(machines.done()) > progress)
                postgres.crash()
                postgres.start()
            streams = list(clients)
        finally:
            finished.set()
        writing.result()
    assert [event.text for event in open_journal().read("writer")] == acknowledged
    for id, streamed in zip(ids, streams, strict=True):
        assert (streamed, streamed[-1]["status"]) == (
            [event.model_dump(mode="json") for event in journal.read(id)],
            "completed",
        )
    assert len({(run, name) for run, name, _ in machines.done()}) == len(machines.done())


def test_a_workflow_killed_midway_repeats_no_finished_agent_run(machines, server):
    server.otherwise = by_position(
        lambda task: [use("effect", name=task.split()[0], hold="hold" in task), task.split()[0]]
    )
    api, doomed = machines.server("team"), machines.worker("team")
    id = api.submit("Go.")
    wait_until(lambda: len(machines.done()) == 3 and api.get(f"{id}~left")["status"] == "completed")
    doomed.kill()
    machines.worker("team")
    assert api.until(id)["output"] == "first left right"
    assert (len(machines.done()), Counter(request["input"][0]["content"] for request in server.requests)) == (
        3,
        {"first": 2, "left": 2, "right hold": 2},
    )


def test_orders_cross_machines_a_waiting_run_holds_no_worker_and_any_server_streams(machines, server):
    scripts = {
        "ask": [use("write_file", path="AGENTS.md", content="Rule."), "Written."],
        "hold": [use("effect", name="h", hold=True), "Done."],
    }
    server.otherwise = by_position(scripts.get)
    one, other, worker = (
        machines.server("with_files"),
        machines.server("with_files"),
        machines.worker("with_files", concurrency=1),
    )
    one.until(asking := one.submit("ask"), "waiting")
    cancelled = one.submit("hold")
    wait_until(machines.done)
    other.post(cancelled, "cancel")
    assert one.until(cancelled)["status"] == "cancelled"

    steered = one.submit("hold")
    wait_until(lambda: len(machines.done()) == 2)
    other.post(steered, "messages", text="A word from elsewhere.")
    live = ""
    for number, event in other.frames(steered):
        machines.open_the_gate()
        live += "" if number else event["text"]
    assert (live, "A word from elsewhere." in server.last) == ("Done.", True)

    machines.worker("with_files")
    cluster.stop(worker)
    other.post(asking, "approvals", approve=True)
    assert (one.until(asking)["output"], one.post(asking, "apply").json()["applied"], worker.returncode) == (
        "Written.",
        ["AGENTS.md"],
        0,
    )


def test_the_command_copies_an_embedded_journal(sprag, database, tmp_path):
    sprag("demo", env={"TMPDIR": "."})
    assert "Copied" in sprag("copy-journal", database).stdout
    assert sprag("runs", "--json", env={"SPRAG_JOURNAL": database}).stdout == sprag("runs", "--json").stdout != "[]\n"
    wrong = sprag("runs", env={"SPRAG_JOURNAL": database.replace("sprag:", "sprag:wrong-password")})
    assert (wrong.returncode, "authentication failed" in wrong.stderr, "wrong-password" in wrong.stderr) == (
        2,
        True,
        False,
    )
