import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import AsyncMock

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from support import KEY, ROOT, processes_with, stored_bytes, tree, unique_seconds, wait_until
from support.served import TOKEN
from support.server import Turn, by_position, use

from sprag import Agent
from sprag.server import Service
from sprag.testing import ScriptedModel
from sprag.workers.queue import QueueFull


def shell(command):
    return use("run_bash", command=command)


@pytest.fixture
def effects(tmp_path, monkeypatch):
    monkeypatch.setenv("EFFECTS", str(tmp_path / "effects.log"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    (tmp_path / "effects.log").touch()
    return tmp_path / "effects.log"


def test_a_run_streams_works_in_its_own_copy_and_is_applied(tier, serve, server, repository, git):
    for name, text in {
        ".gitignore": "local\n",
        "local": "ignored",
        ".env": "A_KEY=hunter2hunter2",
        "dirty": "uncommitted",
    }.items():
        (repository / name).write_text(text)
    before, released = tree(repository), threading.Event()
    work = shell("cat dirty; git log --format=%s; ls -A; echo new > new; rm README.md; git commit -qam Mine")
    server.script(lambda body: released.wait(30) and Turn("Looking.", [work]), "Done.")
    api = serve()
    id = api.submit("Work.")
    frames = []
    for frame in api.frames(id):
        frames.append(frame)
        released.set()

    assert [number for number, _ in frames if number] == list(range(1, frames[-1][0] + 1))
    assert "".join(event["text"] for number, event in frames if not number) == "Looking.Done."
    assert [event for _, event in api.frames(id, after=frames[-1][0] - 1)] == [frames[-1][1]]
    assert (
        "uncommittedStart\\n.git\\n.gitignore\\nREADME.md\\ndirty\\n[exit code 0]" in server.last,
        "hunter2" in server.last,
    ) == (True, False)
    assert (tree(repository), git("log", "--format=%s")) == (before, "Start")
    assert (api.get(id)["output"], api.get(id)["can_apply"], len(api.http.get(f"/api/runs/{id}/diff").json())) == (
        "Done.",
        True,
        2,
    )

    assert api.post(id, "apply").json() == {"applied": ["README.md", "new"], "conflicts": [], "left": []}
    assert (sorted(tree(repository)), api.post(id, "apply").json()["applied"]) == (
        [".env", ".gitignore", "dirty", "local", "new"],
        [],
    )
    server.script(shell("echo more >> new"), "Added.")
    api.post(id, "messages", text="More.")
    assert (api.until(id)["output"], api.post(id, "apply").status_code, (repository / "new").read_text()) == (
        "Added.",
        200,
        "new\nmore\n",
    )


def test_a_conflict_is_reported_and_changes_nothing(serve, server, repository):
    server.script(shell("echo agent >> README.md; echo new > new"), "Done.")
    api = serve()
    api.until(id := api.submit("Work."))
    (repository / "README.md").write_text("The user's.")
    before, answer = tree(repository), api.post(id, "apply")
    assert (answer.status_code, answer.json()["conflicts"], tree(repository)) == (409, ["README.md"], before)


def test_approving_answering_steering_and_cancelling(serve, server, workspace):
    seconds, asked, steered = unique_seconds(), threading.Event(), threading.Event()

    def slowly(body):
        asked.set()
        return steered.wait(30) and "An early answer."

    server.script(
        use("write_file", path="AGENTS.md", content="Rule."),
        use("ask_user", question="Port?"),
        slowly,
        shell(f"sleep {seconds}"),
    )
    api = serve()
    question = api.until(id := api.submit("Work."), "waiting")["question"]
    assert api.post(id, "approvals", approve=True, question=question["seq"] + 1).status_code == 409
    assert api.post(id, "approvals", approve=True, question=question["seq"]).status_code == 202
    assert api.until(id, "waiting")["question"]["text"] == "Port?"
    assert [api.post(id, "approvals", approve=True).status_code, api.post(id, "messages", text="8443").status_code] == [
        409,
        202,
    ]
    asked.wait(30)
    api.post(id, "messages", text="Also nap.")
    steered.set()
    wait_until(lambda: processes_with(seconds))
    assert ("8443" in server.last, "Also nap." in server.last, api.post(id, "apply").status_code) == (True, True, 409)
    api.post(id, "cancel")
    assert (api.until(id)["status"], processes_with(seconds)) == ("cancelled", [])
    server.script("Awake.")
    api.post(id, "resume")
    assert (api.until(id)["output"], api.post(id, "cancel").status_code) == ("Awake.", 409)


def test_keys_pages_search_a_bounded_queue_and_metrics(serve, server):
    released = threading.Event()
    server.otherwise = lambda body: released.wait(60) and "Done."
    api = serve("--concurrency", "1", "--max-queue", "2")
    key = {"headers": {"Idempotency-Key": "k"}}
    api.until(first := api.submit("Task 0", **key), "running")
    again, other = (api.http.post("/api/runs", json={"task": task}, **key) for task in ("Task 0", "Different"))
    assert (again.status_code, again.json()["id"], other.status_code) == (200, first, 409)
    ids = [first, api.submit("Task 1"), api.submit("Task 2")]
    full = api.http.post("/api/runs", json={"task": "Task 3"})
    assert (full.status_code, full.headers["retry-after"]) == (429, "5")
    assert api.post(ids[1], "cancel").json()["status"] == "cancelled"
    released.set()
    api.until(ids[2])

    def listed(**params):
        return api.http.get("/api/runs", params=params).json()

    page = listed(limit=2)
    assert [run["id"] for run in page["runs"] + listed(limit=2, cursor=page["next"])["runs"]] == ids[::-1]
    assert [[run["id"] for run in listed(**given)["runs"]] for given in ({"q": "task 2"}, {"status": "cancelled"})] == [
        ids[2:],
        ids[1:2],
    ]
    metrics = api.http.get("/metrics").text
    assert ('sprag_runs{status="completed"} 2.0' in metrics, "sprag_cost_dollars_total{" in metrics) == (True, True)
    assert [row["steps"] for row in api.http.get("/api/spending").json()["spending"]] == [4]


def test_it_is_closed_by_default(serve, server, tmp_path):
    api = serve()

    def status(path="/api/runs", **options):
        return api.http.request("POST" if options.keys() & {"json", "content"} else "GET", path, **options).status_code

    paths = ["/api/runs", "/api/runs/x/events", "/api/rules", "/metrics", "/openapi.json"]
    assert {httpx.get(api.url + path).status_code for path in paths} == {401}
    assert [
        status(headers=headers)
        for headers in (
            {"Authorization": "Bearer wrong"},
            {"Host": "evil.example"},
            {"Origin": "http://evil.example"},
            {"Origin": "null"},
            {"Origin": api.url},
        )
    ] == [401, 403, 403, 403, 200]
    assert {
        status(json={"task": "Go.", name: "x"}) for name in ("workspace", "model", "base_url", "sandbox", "id")
    } == {422}
    assert [status(json={"task": "x" * 2_000_000}), status(json={"task": " "}), status("/static/..%2fgate.py")] == [
        413,
        422,
        404,
    ]
    assert "img-src 'self'" in httpx.get(api.url).headers["content-security-policy"]
    server.script("Done.")
    api.until(api.submit(f"My key is {KEY}."))
    assert KEY.encode() not in stored_bytes(tmp_path)


def test_a_command_line_run_is_listed_and_can_be_approved(serve, server, sprag, workspace):
    server.script(use("write_file", path="AGENTS.md", content="Rule."), "Done.", use("ask_user", question="Well?"))
    api = serve()
    sprag("run", "Go.", "--id", "cli")
    assert [(run["id"], run["served"]) for run in api.http.get("/api/runs").json()["runs"]] == [("cli", False)]
    api.post("cli", "approvals", approve=True)
    assert (api.until("cli")["status"], (workspace / "AGENTS.md").read_text()) == ("completed", "Rule.")
    sprag("run", "Go.", "--id", "loose", "--without", "sandbox")
    assert api.post("loose", "messages", text="Go on.").status_code == 409


def test_kill_9_with_twenty_runs_in_flight(serve, server, effects):
    script = [
        shell("echo 1 >> log"),
        use("effect", name="a"),
        use("effect", name="b", hold=True),
        shell("echo 2 >> log"),
        "Done.",
    ]
    server.otherwise = by_position(lambda task: script)
    api = serve("--agent", "support.apps:with_files")
    ids = [api.submit(f"Task {number}") for number in range(20)]
    with ThreadPoolExecutor(20) as pool:
        clients = pool.map(api.follow, ids)
        wait_until(lambda: effects.read_text().count(" b ") >= 12, 120)
        api.process.kill()
        api.process.wait()
        effects.with_suffix(".open").touch()
        api.start()
        streams = list(clients)
    assert [[event["seq"] for event in events] == list(range(1, len(events) + 1)) for events in streams] == [True] * 20
    assert [events[-1]["status"] for events in streams] == ["completed"] * 20
    done = [line.rpartition(" ")[0] for line in effects.read_text().splitlines()]
    assert len(done) == len(set(done)) > 30
    logs = {api.http.get(f"/api/runs/{id}/diff").json()[0]["diff"].partition("@@\n")[2] for id in ids}
    assert {"+1\n+2\n"} <= logs <= {"+1\n+2\n", "+2\n"}


def test_shutdown_lets_a_call_finish_and_the_run_goes_on_after_a_restart(serve, server, effects):
    server.script([use("effect", name="a", hold=True), use("effect", name="b")], "Done.")
    api = serve("--agent", "support.apps:plain")
    id = api.submit("Go.")
    wait_until(effects.read_text)
    for _ in api.frames(id):
        api.process.terminate() if _[0] == 1 else None
    threading.Timer(1, effects.with_suffix(".open").touch).start()
    api.process.wait(30)
    assert " b " not in effects.read_text()
    api.start()
    assert (api.until(id)["status"], "Did a." in server.last, "Did b." in server.last) == ("completed", True, True)


def test_a_client_that_never_reads_is_dropped_and_the_run_goes_on(serve, server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sprag.server.streams as s; s.STALLED_AFTER = 1")
    server.script(
        *(Turn(os.urandom(500_000).hex(), [shell(f"echo {n}")]) for n in range(8)), use("ask_user", question="Well?")
    )
    api = serve("--without", "compaction", "--max-cost", "1000", env={"PYTHONPATH": str(tmp_path)})
    id = api.submit("Go.")
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", api.http.base_url.port))
        stalled.sendall(
            f"GET /api/runs/{id}/events HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()
        )
        wait_until(lambda: "sprag_event_streams 1.0" in api.http.get("/metrics").text)
        api.until(id, "waiting")
        wait_until(lambda: "sprag_event_streams 0.0" in api.http.get("/metrics").text)


def test_a_run_that_is_stored_but_not_yet_acknowledged_takes_one_place_in_the_queue():
    service = Service(Agent(ScriptedModel()), max_queue=2)
    queue = service.serving.runs
    enter = queue._enter

    async def enter_and_submit_more(id, task):
        entered = await enter(id, task)
        if task == "First":
            await service.submit("Second")
            with pytest.raises(QueueFull):
                await service.submit("Third")
        return entered

    queue._enter, queue.dispatcher = enter_and_submit_more, AsyncMock()
    asyncio.run(service.submit("First"))
    assert sorted(run.task for run in queue.journal.runs()) == ["First", "Second"]


def test_the_router_can_be_mounted_in_an_app_of_ones_own():
    app = FastAPI()
    app.include_router(Service(Agent(ScriptedModel("Hello.")), token="t", hosts=["testserver"]).router, prefix="/agent")
    with TestClient(app, headers={"Authorization": "Bearer t"}) as client:
        id = client.post("/agent/api/runs", json={"task": "Go."}).json()["id"]
        assert json.loads(client.get(f"/agent/api/runs/{id}/events").text.rpartition("data: ")[2])["output"] == "Hello."
        assert client.get("/agent/api/runs", headers={"Authorization": ""}).status_code == 401


def test_schemathesis_finds_no_server_error(serve, server, tmp_path):
    server.otherwise = by_position(lambda task: [use("write_file", path="a", content=task[:9]), "Done."])
    api = serve()
    api.until(api.submit("Go."))
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json", "--seed", "1"]
    options = [
        "-H",
        f"Authorization: Bearer {TOKEN}",
        "--checks",
        "not_a_server_error",
        "--max-examples",
        os.environ.get("EXAMPLES", "15"),
    ]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-6000:]


def test_neither_pruning_nor_half_of_a_move_loses_work(serve, server, sprag, repository):
    (repository / ".gitignore").write_text("dist/\n")
    server.script(shell("mkdir dist; mv README.md dist; echo new > new"), "Done.")
    api = serve()
    api.until(id := api.submit("Work."))
    sprag("prune", "--older-than", "0", "--yes")
    assert api.post(id, "apply").json() == {"applied": ["new"], "conflicts": [], "left": ["README.md", "dist"]}
    assert [(repository / name).read_text() for name in ("README.md", "new")] == ["A project.\n", "new\n"]


def test_a_long_diff_names_every_file_and_apply_refuses_another_branch(serve, server, repository, git):
    server.script(use("run_bash", command="for n in $(seq 200); do echo x > A$n; done; rm README.md"), "Done.")
    api = serve()
    api.until(id := api.submit("Go."))
    first, rest = (api.http.get(f"/api/runs/{id}/diff", params={"offset": n}).json() for n in (0, 200))
    assert (len(first), first[-1]["status"], "offset=200" in first[-1]["diff"]) == (201, "deleted", True)
    assert ["-A project." in file["diff"] for file in rest] == [True]
    git("switch", "-qc", "other")
    refused = api.post(id, "apply")
    assert (refused.status_code, "made on main" in refused.text, (repository / "A1").exists()) == (409, True, False)
    git("switch", "-q", "main")
    assert api.post(id, "apply").status_code == 200


def test_only_the_plan_that_was_shown_is_accepted_and_steering_a_stopped_run_adds_no_allowance(serve, server, sprag):
    server.script("Plan A.", "Plan B.", shell("echo 1"), shell("echo 2"))
    api = serve()
    sprag("run", "Plan.", "--plan", "--id", "r", "--max-steps", "2")
    shown = api.follow("r")[-1]["seq"]
    api.post("r", "messages", text="Think again.")
    api.until("r")
    assert api.post("r", "approvals", approve=True, question=shown).status_code == 409
    assert api.post("r", "approvals", approve=True, question=api.follow("r")[-1]["seq"]).status_code == 202
    assert api.until("r")["limit"]["steps"] == 2
    api.post("r", "messages", text="Faster.", only_steer=True)
    assert (api.until("r")["status"], len(server.requests)) == ("stopped", 4)
