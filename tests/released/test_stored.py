"""What each release stored still opens, resumes and undoes. `record.py` made the archives, which never change."""

import hashlib
import json
import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from support.server import use

from sprag import events
from sprag.journal import SqliteJournal
from sprag.project import Project, load_agent
from sprag.testing import ScriptedModel, call

RECORDED_IN = "/tmp/sprag-released"


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("*.tar.gz")), ids=lambda path: path.name)
def release(request, tmp_path):
    """Unpack a project and its state, as if they had always been in this test's folder."""

    def folder_name(top):
        return hashlib.sha256(os.fsencode(f"{top}/project")).hexdigest()[:16]

    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for folder in (tmp_path / "state").glob(f"*/{folder_name(RECORDED_IN)}"):
        folder.rename(folder.with_name(folder_name(tmp_path)))
    with closing(sqlite3.connect(tmp_path / "state/journal.db")) as db, db:
        for table, column in (("events", "data"), ("runs", "summary"), ("runs", "project")):
            db.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [RECORDED_IN, str(tmp_path)])


def holds(new, old):
    """Whether everything in `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_every_event_opens_as_its_own_type_and_loses_nothing(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state/journal.db")) as db:
        rows = db.execute("SELECT run, seq, data FROM events").fetchall()
    journal = SqliteJournal()
    assert len(rows) > 60
    for run, seq, data in rows:
        event = next(journal.read(run, after=seq - 1))
        assert type(event) is not events.Event
        assert holds(json.loads(event.model_dump_json()), json.loads(data)), data


def test_the_runs_are_listed_and_shown(sprag):
    statuses = {run["task"]: run["status"] for run in json.loads(sprag("runs", "--json").stdout)}
    assert statuses == {"Write route.py.": "completed", "Write served.txt.": "completed", "Tidy up.": "waiting"}
    shown = sprag("show", "waiting").stdout
    assert ('The hook "no-todo" failed' in shown, "guard no-legacy: put back" in shown) == (True, True)


def test_a_waiting_subagent_resumes_with_its_conversation_and_then_all_is_undone(sprag, workspace, git):
    model = ScriptedModel("The rule is added.", "Done.")
    assert load_agent(model=model).resume_sync("waiting", approve=True).steps == 7
    assert (workspace / "pkg/AGENTS.md").read_text() == "Be brief.\n"
    assert model.results[0].text.startswith("(The command printed nothing.)\n[exit code 0]\nCreated pkg/link.")
    assert (model.notes[0], model.results[2].text) == ("Tidy up.", "The rule is added.")

    assert "-Bring the map." in sprag("diff", "waiting").stdout
    assert sprag("undo", "waiting").returncode == 0
    assert git("status", "--porcelain").splitlines() == ["M AGENTS.md", "?? .sprag/"]


def test_the_command_line_resumes_with_the_stored_settings(sprag, server, workspace):
    (workspace / "sprag.toml").unlink()
    server.script(use("write_file", path="b.py", content="TODO"), "Not allowed.", "Done.")
    resumed = sprag("resume", "waiting", "--deny", "--model", "openai:gpt-6.2-sol")
    assert (resumed.returncode, "hook no-todo (after_edit) failed" in resumed.stderr) == (0, True)


def test_an_undo_can_be_taken_back(sprag, workspace):
    assert [sprag("undo", *how).returncode for how in (["waiting"], ["mistake", "--redo"])] == [0, 0]
    assert [(workspace / name).read_text() for name in ("app.py", "route.py")] == ["x = 2\n", "import legacy\n"]


def test_a_served_run_is_applied(serve, workspace):
    api = serve("--queue", "released")
    [id] = [run["id"] for run in api.http.get("/api/runs").json()["runs"] if run["served"]]
    assert api.post(id, "apply").json()["applied"] == ["served.txt"]
    assert (workspace / "served.txt").read_text() == "From a copy.\n"


def test_the_rule_still_guards_and_is_still_proved(sprag):
    model = ScriptedModel(call("write_file", path="c.py", content="import legacy\n"), "Done.")
    load_agent(model=model).run_sync("Go.")
    assert "Use routes_v2." in model.results[0].text
    assert json.loads(sprag("check", "--json").stdout)["passed"] == 3
    assert [hit["run"] for hit in json.loads(sprag("backtest", "--json").stdout)["hits"]][:2] == ["mistake", "waiting"]


def test_the_case_forks_at_its_mistake_and_stays_reproduced(sprag, server):
    server.otherwise = "Done."
    server.script(use("run_bash", command="cat app.py"), use("write_file", path="route.py", content="fine\n"))
    ablated = sprag("ablate", "--trials", 1, "--jobs", 1, "--model", "openai:gpt-6.2-sol", "--json")
    assert json.loads(ablated.stdout)["rules"][0]["reproduced"]
    assert [item["output"][:5] for item in server.requests[1]["input"] if "output" in item] == ["(The ", "x = 2"]
    assert Project.find().rules[0].table.case == "no-legacy"
