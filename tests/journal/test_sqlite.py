import sqlite3
import stat

import pytest

from sprag import Agent, UsageError, events
from sprag.journal import SqliteJournal
from sprag.testing import ScriptedModel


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
