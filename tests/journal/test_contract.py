"""What every journal must do. The PostgreSQL half is part of `make test-cluster`."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from support import wait_until

from sprag import Agent, Layer, Run, RunBusy, UsageError, events
from sprag.journal import SqliteJournal, open_journal
from sprag.journal.feed import Feed
from sprag.journal.sql import Order
from sprag.server import Service
from sprag.session import Session
from sprag.testing import ScriptedModel, call

TWENTY_RUNS = """
from sprag import Agent
from sprag.testing import ScriptedModel
for _ in range(20):
    Agent(ScriptedModel("Done.")).run_sync("Go.")
"""


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.cluster)])
def journal(request, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("SPRAG_JOURNAL", request.getfixturevalue("database"))
    return open_journal()


def start(journal, id, task="Go.", **fields):
    with journal.claim(id) as owner:
        (run := Run(id, journal, owner)).record(events.RunStarted(task=task, **fields))
    return run


def test_ten_processes_share_a_store(journal):
    processes = [subprocess.Popen([sys.executable, "-c", TWENTY_RUNS]) for _ in range(10)]
    assert [process.wait() for process in processes] == [0] * 10
    assert [run.status for run in journal.runs(limit=1000)] == ["completed"] * 200


def test_events_come_back_whole_in_order_and_by_type(journal):
    run = start(journal, "r")
    for number in range(1200):
        run.record(events.Notice(text=f"{number} é \0 % ? '"))
    assert [event.seq for event in journal.read("r")] == list(range(1, 1202))
    assert [event.text for event in journal.read("r", after=1200, only=[events.Notice])] == ["1199 é \0 % ? '"]


def test_a_run_has_one_writer_and_a_stale_owner_cannot_append(journal):
    with journal.claim("r") as owner:
        (stale := Run("r", journal, owner)).record(events.RunStarted(task="Go."))
        assert open_journal().summary("r").status == "running"
        with pytest.raises(RunBusy, match="another process"), open_journal().claim("r"):
            pass
        with open_journal().claim("r", force=True), pytest.raises(RunBusy, match="taken it over"):
            stale.record(events.Notice(text="Late."))
    assert (len(list(journal.read("r"))), journal.summary("r").status) == (1, "interrupted")


def test_listing_filters_and_pages(journal):
    for id, task in {"a1": "Fix 100% of it", "a2": "Other", "B": "fix_it", "a1~child": "Fix"}.items():
        start(journal, id, task, project="p" if id != "B" else "q", parent="a1" if "~" in id else None)

    def ids(**options):
        return [run.id for run in journal.runs(**options)]

    assert (ids(), ids(project="p"), ids(prefix="a"), ids(limit=1)) == (
        ["B", "a2", "a1"],
        ["a2", "a1"],
        ["a2", "a1"],
        ["B"],
    )
    assert (ids(search="FIX"), ids(search="%"), ids(search="x_")) == (["B", "a1"], ["a1"], ["B"])
    assert ids(older_than=journal.summary("a2"), by_start=True) == ["a1"]
    assert ids(before=datetime.now(UTC) - timedelta(days=1)) == ids(statuses=["failed"]) == []
    journal.delete("a1")
    assert (ids(), list(journal.read("a1~child"))) == (["B", "a2"], [])


def test_watchers_hear_of_events_live_text_and_orders(journal):
    heard = []
    stop = journal.listen(lambda id, delta: heard.append(delta.text if delta else id))
    with journal.following("r"):
        wait_until(lambda: start(journal, "r") and "r" in heard)
        journal.announce(events.TextDelta(run="r", text="é" * 9000))
        journal.post("r", order := Order("1", "Hello."))
        wait_until(lambda: "!r" in heard)
    stop()
    assert ("".join(it for it in heard[:-1] if it != "r"), journal.orders("r")) == ("é" * 9000, [order])
    journal.drop("r", order)
    assert journal.orders("r") == []


@pytest.mark.cluster
def test_a_process_hears_only_of_the_runs_that_it_follows(database):
    journal, heard = open_journal(database), []
    stop = journal.listen(lambda id, delta: heard.append(id))
    with journal.following("wanted"):
        wait_until(lambda: heard)
        start(open_journal(database), "other")
        start(open_journal(database), "wanted")
        wait_until(lambda: len(heard) > 1)
    stop()
    assert heard == ["wanted", "wanted"]


@contextmanager
def locked_for_writing(journal):
    if isinstance(journal, SqliteJournal):
        db, lock = sqlite3.connect(journal.path, isolation_level=None), "BEGIN IMMEDIATE"
    else:
        import psycopg

        db, lock = psycopg.connect(os.environ["SPRAG_JOURNAL"]), "LOCK sprag.events IN EXCLUSIVE MODE"
    with closing(db):
        db.execute(lock)
        yield


def test_a_served_run_reads_its_own_events_at_once_and_others_only_when_they_are_saved(journal):
    async def main():
        journal.post("r", order := Order("1", "Hello."))
        async with journal.claim_to_serve("r") as owner:
            (run := Run("r", journal, owner)).record(events.RunStarted(task="Go."))
            await run.saved()
            with locked_for_writing(journal):
                for number in range(1200):
                    run.record(events.Notice(text=f"{number} é \0 % ? '"))
                journal.drop("r", order)
                saving = asyncio.create_task(run.saved())
                assert not (await asyncio.wait([saving], timeout=0.2))[0]
                assert (len(run.events(events.Notice)), len(journal.rows("r")), journal.orders("r")) == (
                    1200,
                    1,
                    [order],
                )
            await saving
            run.record(events.RunEnded(status="completed"))
        return run.events(events.Notice)

    notices, other = asyncio.run(main()), open_journal()
    assert list(other.read("r", only=[events.Notice])) == notices
    assert (other.summary("r").status, other.orders("r")) == ("completed", [])


def test_a_run_that_is_taken_over_spoils_no_other_in_its_batch_and_keeps_its_orders(journal):
    async def main():
        journal.post("lost", order := Order("1", "Hello."))
        async with journal.claim_to_serve("kept") as first, journal.claim_to_serve("lost") as second:
            with open_journal().claim("lost", force=True):
                for run in (Run("kept", journal, first), Run("lost", journal, second)):
                    run.record(events.RunStarted(task="Go."))
                journal.drop("lost", order)
                await run.saved()

    with pytest.raises(RunBusy, match="taken it over"):
        asyncio.run(main())
    assert [(len(journal.rows(id)), len(journal.orders(id))) for id in ("kept", "lost")] == [(1, 0), (0, 1)]


def test_while_the_database_is_locked_a_server_goes_on_but_neither_acts_nor_acknowledges(journal):
    acted, asked, locked = [], threading.Event(), threading.Event()

    def act() -> str:
        """Do something."""
        return acted.append("once") or "Done."

    class Waiting(Layer):
        async def wrap_model(self, run, request, next):
            asked.set()
            await asyncio.to_thread(locked.wait, 30)
            return await next(run, request)

    async def main():
        model = ScriptedModel(call("act"), "Done.", "Done.")
        service = Service(Agent(model, tools=[act], layers=[Waiting()], journal=journal))
        async with service.router.lifespan_context(None):
            first = await service.submit("One.")
            await asyncio.to_thread(asked.wait, 30)
            await asyncio.to_thread(wait_until, lambda: journal.rows(first.id)[-1][1] == "prefix_started")
            with locked_for_writing(journal):
                locked.set()
                second = asyncio.create_task(service.submit("Two."))
                await asyncio.sleep(0.5)
                assert (len(model.requests), acted, second.done()) == (1, [], False)
                assert service.summary(first.id).status == "running"
            ids = [first.id, (await second).id]
            await asyncio.to_thread(wait_until, lambda: {service.summary(id).status for id in ids} == {"completed"})

    asyncio.run(main())
    assert acted == ["once"]


def test_a_refused_request_still_wakes_a_worker_that_it_may_have_turned_away(journal):
    service, woken = Service(Agent(ScriptedModel(), journal=journal)), []

    async def wake(id, news=True):
        woken.append(id)

    async def main():
        service.serving.runs.dispatcher.wake = wake
        id = (await service.submit("Go.")).id
        with pytest.raises(UsageError):
            await service.serving.session(id).answer(True)
        return id

    assert [asyncio.run(main())] * 2 == woken


def test_a_run_that_completes_while_a_cancel_waits_for_it_stays_completed(journal):
    async def main():
        start(journal, "r")
        session, claim = Session(journal, "r"), journal.claim

        def claim_after_it_ends(id):
            with claim(id) as owner:
                Run(id, journal, owner).record(events.RunEnded(status="completed"))
            return claim(id)

        journal.claim = claim_after_it_ends
        await session.cancel()

    with pytest.raises(UsageError, match="has ended already"):
        asyncio.run(main())
    assert journal.summary("r").status == "completed"


def test_blobs_are_stored_once(journal):
    blobs = {f"id{n}": bytes([n]) * n for n in range(120)}
    journal.store(blobs)
    journal.store(blobs)
    assert (journal.load(list(blobs)), journal.missing(["id1", "other"])) == (blobs, {"other"})
    journal.keep_only({"id1"}, ["id1", "id2"])
    assert journal.missing(["id1", "id2", "id3"]) == {"id2"}


def test_an_embedded_journal_is_copied_whole_and_only_once(journal, tmp_path, workspace):
    old = open_journal(tmp_path / "old.db")
    model = ScriptedModel(call("delegate", task="Look."), "Seen.", "Done.", "Again.")
    asyncio.run(Agent(model, workspace=workspace, journal=old).run("Go.", id="r"))
    assert (old.copy_to(journal) > 10, old.copy_to(journal)) == (True, 0)
    assert (list(journal.read("r")), journal.summary("r")) == (list(old.read("r")), old.summary("r"))
    assert Agent(model, workspace=workspace).resume_sync("r", "More.").output == "Again."
    start(old, "clash", "One.")
    start(journal, "clash", "Another.")
    with pytest.raises(UsageError, match="differs"):
        old.copy_to(journal)


def test_live_text_from_the_writers_thread_is_not_overtaken_by_the_event_after_it():
    async def main():
        (feed := Feed(journal := open_journal())).open()
        with journal.claim("r") as owner:
            (run := Run("r", journal, owner)).record(events.RunStarted(task="Go."))

            def write():
                journal.announce(events.TextDelta(run="r", seq=1, text="Done."))
                run.record(events.RunEnded(status="completed"))

            await anext(batches := feed.follow("r", 0))
            (writer := threading.Thread(target=write)).start()
            writer.join()
            return [row.type async for batch in batches for row in batch]

    assert asyncio.run(main()) == ["run_started", "text_delta", "run_ended"]
