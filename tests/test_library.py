"""What a product needs of the library: a context, instructions that follow it, chats, and types."""

import asyncio
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from support import ROOT

from sprag import (
    Agent,
    Flow,
    Hook,
    ModelError,
    Note,
    Reply,
    Results,
    Run,
    RunCancelled,
    RunStopped,
    RunWaiting,
    UsageError,
    events,
    workflow,
)
from sprag.testing import ScriptedModel, call


@dataclass
class Customer:
    name: str
    card: str = field(default="card-only-in-memory")


def whose(run: Run[Customer]) -> str:
    """Say who is asking."""
    return run.context.name


def test_tools_hooks_instructions_subagents_and_handoffs_get_the_context_and_it_is_never_stored(tmp_path):
    seen = []
    model = ScriptedModel(
        call("helper", task="Ask."), call("whose"), "Asked.", call("transfer_to_billing"), call("whose"), "Done."
    )
    helper = Agent(model, name="helper", description="Helps.", tools=[whose])
    billing = Agent(model, name="billing", tools=[whose], instructions=lambda run: f"Bill {run.context.name}.")
    hook = Hook("audit", "before_tool", lambda event, run: seen.append((event.tool, run.context.name)))
    agent = Agent(model, tools=[helper], handoffs=[billing], hooks=[hook], instructions=lambda: "Be kind.")
    agent.run_sync("Help.", context=Customer("Ada"))
    assert [model.requests[at].system for at in (0, -1)] == ["Be kind.", "Bill Ada."]
    assert (model.results[-1].text, seen.count(("whose", "Ada"))) == ("Ada", 2)
    assert not any(b"card-only" in path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())


def test_runs_side_by_side_keep_their_own_contexts():
    def step(request):
        last = request.messages[-1]
        return last.answers[0][1].text if isinstance(last, Results) else call("whose")

    agent, names = Agent(ScriptedModel(*[step] * 40), tools=[whose]), [f"n{number}" for number in range(20)]

    async def serve():
        return await asyncio.gather(*(agent.run("Who am I?", context=Customer(name)) for name in names))

    assert [result.output for result in asyncio.run(serve())] == names


def test_a_run_that_had_a_context_does_not_go_on_without_one():
    agent = Agent(ScriptedModel(call("whose"), "Done."), tools=[whose], approvals=["whose"])
    with pytest.raises(RunWaiting):
        agent.run_sync("Go.", id="a", context=Customer("Ada"))
    with pytest.raises(UsageError, match="had a Customer as its context"):
        agent.resume_sync("a", approve=True)
    result = agent.resume_sync("a", approve=True, context=Customer("Bo"))
    assert [type(message) for message in result.messages] == [Note, Reply, Results, Reply]
    assert result.messages[2].answers[0][1].text == "Bo"


def test_a_workflow_passes_its_context_on():
    model = ScriptedModel(call("whose"), "Done.")

    @workflow
    async def flow(flow: Flow, task: str) -> str:
        return flow.context.name + await flow.run("one", Agent(model, tools=[whose]), task)

    assert (flow.run_sync("Go.", context=Customer("Ada")).output, model.results[0].text) == ("AdaDone.", "Ada")


def test_instructions_that_change_arrive_as_a_note_and_leave_the_prompt_alone():
    async def instructions(run):
        return f"Speak to {run.context.name}"

    model = ScriptedModel("1", "2", "3")
    agent = Agent(model, instructions=instructions)
    for name in ("Ada Byron", "Ada Byron", "Ada"):
        agent.session("chat", context=Customer(name)).ask_sync("Hello.")
    assert {request.system for request in model.requests} == {"Speak to Ada Byron"}
    assert model.notes == ["Hello.", "Hello.", "Hello.", "Your instructions have changed. They are now:\nSpeak to Ada"]


def test_a_chat_streams_each_turn_waits_for_approval_and_gives_typed_answers():
    agent = Agent(ScriptedModel("[1]", call("whose"), "[2]"), tools=[whose], approvals=["whose"], output_type=list[int])

    async def talk():
        async with agent.session(context=Customer("Ada")) as chat:
            assert [it.text async for it in chat.stream("One.") if isinstance(it, events.TextDelta)] == ["[1]"]
            assert chat.result.output == [1]
            with pytest.raises(RunWaiting):
                await chat.ask("Two.")
            assert chat.question.tool == "whose"
            result = await chat.answer(True)
        assert (result.output, list(result.messages)) == ([2], agent.session(chat.id).messages)

    asyncio.run(talk())


def test_during_a_turn_a_chat_can_be_steered_or_cancelled_but_not_asked():
    async def talk():
        started, go_on = asyncio.Event(), asyncio.Event()

        async def wait():
            """Wait."""
            started.set()
            await go_on.wait()

        model = ScriptedModel(call("wait"), call("wait"), "Steered.")
        chat = (agent := Agent(model, tools=[wait])).session()
        turn = asyncio.create_task(chat.ask("One."))
        await started.wait()
        for other in (chat, agent.session(chat.id)):
            with pytest.raises(UsageError, match="at work"):
                await other.ask("Too soon.")
        await chat.cancel()
        with pytest.raises(RunCancelled):
            await turn
        started.clear()
        turn = asyncio.create_task(chat.ask("Two."))
        await started.wait()
        await chat.send("Be brief.")
        go_on.set()
        assert ((await turn).output, model.notes) == ("Steered.", ["One.", "Two.", "Be brief."])

    asyncio.run(talk())


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ('<think>Is it ```{"n": "6"}```?</think>\n{"n": "7"}', "7"),
        ('Hm.</think>```json\n{"n": "7"}\n```', "7"),
        ('```json\n{"n": "7"}', "7"),
        ('Here:\n```JSON\n{"n": "7"}```', "7"),
        ('{"n": "</think>\\n```json\\n8"}', "</think>\n```json\n8"),
    ],
)
def test_a_typed_answer_is_found_in_its_wrapping(answer, value):
    assert Agent(ScriptedModel(answer), output_type=dict[str, str]).run_sync("Go.").output == {"n": value}


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"model": ["ollama:a", "ollama:b"]}, "fallback="),
        ({"model": "ollama:a", "settings": {"output_config": {"effort": "high"}}}, "effort="),
        ({"model": "ollama:a", "effort": "hard"}, "medium, high"),
    ],
)
def test_a_wrong_argument_names_the_right_one(options, remedy):
    with pytest.raises(UsageError, match=remedy):
        Agent(**options)


TYPES = """
from typing import Literal, assert_type

async def types() -> None:
    assert_type((await support.run("")).output, Answer)
    assert_type((await support.session().ask("")).output, Answer)
    assert_type(Agent("").run_sync("").output, str)
    assert_type(Agent("", output_type=list[int]).resume_sync("").output, list[int])
    assert_type(Agent("", output_type=Answer | None).run_sync("").output, Answer | None)
    assert_type(Agent("", output_type=Literal["a", "b"]).run_sync("").output, Literal["a", "b"])
    team: list[Agent] = [support, Agent("", tools=[support])]
"""


def test_mypy_accepts_the_support_chat_and_knows_the_type_of_each_output(tmp_path):
    example = (ROOT / "docs/library.md").read_text().partition("## A support chat")[2].split("```")[1]
    example = example.removeprefix("python\n")
    assert len(example.splitlines()) < 30
    (tmp_path / "chat.py").write_text(example + TYPES)
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", ROOT / ".mypy_cache", tmp_path / "chat.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_a_stored_answer_is_the_same_answer_also_after_a_handoff():
    class Price(BaseModel):
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100), Field(serialization_alias="c")]

    model = ScriptedModel(call("transfer_to_sales"), '{"cents": 3}')
    agent = Agent(model, output_type=Price, handoffs=[Agent(model, name="sales")])
    assert [agent.run_sync("Go.", id="a").output.cents for _ in range(2)] == [300, 300]


def test_fallbacks_that_share_a_name_are_each_tried():
    first, second, third = (ScriptedModel(step) for step in (ModelError("", "quota"), ModelError("", "auth"), "Third."))
    assert Agent(first, fallback=[second, third]).run_sync("Go.").output == "Third."


def test_a_message_that_never_fitted_does_not_block_the_next():
    chat = Agent(ScriptedModel("Yes.", context_window=8000)).session()
    with pytest.raises(RunStopped, match="doesn't fit"):
        chat.ask_sync("word " * 10_000)
    assert chat.ask_sync("A short one.").output == "Yes."


def test_a_turn_ends_when_another_handle_cancels_it_or_its_stream_is_left():
    async def hang():
        """Hang."""
        await asyncio.Event().wait()

    async def talk():
        agent = Agent(ScriptedModel(call("hang"), call("hang"), "Yes."), tools=[hang])
        chat = agent.session()
        with pytest.raises(RunCancelled):
            async for event in chat.stream("One."):
                if isinstance(event, events.CallStarted):
                    await agent.session(chat.id).cancel()
        async for event in chat.stream("Two."):
            if isinstance(event, events.CallStarted):
                break
        assert (await chat.ask("Three.")).output == "Yes."

    asyncio.run(talk())
