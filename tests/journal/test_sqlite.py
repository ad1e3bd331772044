import sqlite3
import stat
import subprocess
import sys

import pytest

from sprag import Agent, Run, RunBusy, UsageError, events
from sprag.journal import SqliteJournal
from sprag.testing import ScriptedModel

TWENTY_RUNS = """
from sprag import Agent
from sprag.testing import ScriptedModel
for _ in range(20):
    Agent(ScriptedModel("Done.")).run_sync("Go.")
"""


def test_ten_processes_share_a_new_store():
    processes = [subprocess.Popen([sys.executable, "-c", TWENTY_RUNS]) for _ in range(10)]
    assert [process.wait() for process in processes] == [0] * 10
    assert [run.status for run in SqliteJournal().runs(limit=1000)] == ["completed"] * 200


def test_a_stale_owner_cannot_append():
    journal = SqliteJournal()
    with journal.claim("r") as owner:
        stale = Run("r", journal, owner)
        stale.record(events.RunStarted(task="Go."))
    with journal.claim("r"), pytest.raises(RunBusy, match="taken it over"):
        stale.record(events.Notice(text="Late."))
    assert len(list(journal.read("r"))) == 1


def test_only_the_user_can_read_what_is_stored(tmp_path):
    agent = Agent(ScriptedModel("Done."), workspace=".")
    agent.run_sync("Go.")
    stored = [tmp_path / "state", *(tmp_path / "state").iterdir()]
    assert [path for path in stored if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_an_event_of_an_unknown_type_is_read_whole():
    event = events.decode('{"type": "from_elsewhere", "seq": 3, "detail": [1]}')
    assert (event.type, event.model_dump()["detail"]) == ("from_elsewhere", [1])


def test_a_newer_or_damaged_store_is_refused_untouched(tmp_path):
    sqlite3.connect(tmp_path / "new.db").execute("PRAGMA user_version = 99").connection.close()
    (tmp_path / "bad.db").write_text("not a database" * 100)
    for name, cause in (("new.db", "Upgrade Sprag"), ("bad.db", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(UsageError, match=cause):
            SqliteJournal(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
