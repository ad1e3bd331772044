import asyncio
import json

import pytest

from sprag import Agent, Hook, RunCancelled, RunWaiting, UsageError
from sprag.journal import SqliteJournal
from sprag.session import Session
from sprag.testing import ScriptedModel, call


def session_of(model, **options):
    agent = Agent(model, **options)
    return Session(agent.journal, "chat", lambda: agent)


def test_a_message_starts_answers_or_continues_and_its_work_is_diffed_and_undone(workspace):
    model = ScriptedModel(
        call("ask_user", question="Which name?"),
        call("write_file", path="a.txt", content="one\n"),
        "Written.",
        call("write_file", path="AGENTS.md", content="two\n"),
        "Added.",
    )
    session = session_of(model, workspace=workspace)

    async def talk():
        with pytest.raises(RunWaiting, match="Which name"):
            await session.send("Write a file.")
        with pytest.raises(UsageError, match="as a message"):
            await session.answer(True)
        await session.send("a.txt")
        with pytest.raises(RunWaiting, match="protected"):
            await session.send("Add a rule.")
        await session.answer(True)
        assert [file.path for file in await session.diff()] == ["AGENTS.md", "a.txt"]
        assert (await session.undo(to_step=session.last_changing_turn())).restored == ["AGENTS.md"]
        assert [file.path for file in await session.diff()] == ["a.txt"]
        assert (await session.redo()).restored == ["AGENTS.md"]

    asyncio.run(talk())
    assert (session.summary.status, model.results[0].text) == ("completed", "The user says: a.txt")


def test_a_message_steers_a_run_at_work_and_a_follower_sees_every_event():
    started, released = asyncio.Event(), asyncio.Event()

    async def wait():
        """Wait."""
        started.set()
        await released.wait()

    session = session_of(model := ScriptedModel(call("wait"), "Done."), tools=[wait])

    async def follow():
        return [row async for batch in session.events() for row in batch]

    async def steer():
        working = asyncio.create_task(session.send("Go."))
        await started.wait()
        following = asyncio.create_task(follow())
        await session.send("Be brief.")
        await asyncio.sleep(0)
        released.set()
        await working
        return await following

    rows = asyncio.run(steer())
    assert model.notes == ["Go.", "Be brief."]
    assert [row.seq for row in rows if row.seq] == [event.seq for event in SqliteJournal().read("chat")]
    assert [json.loads(row.json)["text"] for row in rows if row.type == "text_delta"] == ["Done."]


def test_cancelling_ends_the_work_and_the_run_can_go_on():
    started = asyncio.Event()

    async def hang():
        """Hang."""
        started.set()
        await asyncio.Event().wait()

    session = session_of(ScriptedModel(call("hang"), "Done."), tools=[hang])

    async def cancel_and_resume():
        working = asyncio.create_task(session.send("Go."))
        await started.wait()
        await session.cancel()
        with pytest.raises(RunCancelled):
            await working
        assert session.summary.status == "cancelled"
        await session.resume()

    asyncio.run(cancel_and_resume())
    assert session.summary.status == "completed"


def test_in_a_conversation_only_a_turn_that_changed_something_is_sent_back(workspace):
    steps = [
        call("run_bash", command="ls"),
        "It is red.",
        call("write_file", path="a", content=""),
        "Early.",
        call("write_file", path="b", content=""),
        "Done.",
    ]
    agent = Agent(model := ScriptedModel(*steps), workspace=workspace, hooks=[Hook("tests", "before_stop", "ls b")])
    session = Session(agent.journal, "c", lambda: agent)
    asyncio.run(session.send("Why is it red?"))
    assert (len(model.requests), session.summary.unchecked) == (2, True)
    asyncio.run(session.send("Mend it."))
    assert (model.steps, session.summary.unchecked) == ([], False)
