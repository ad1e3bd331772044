"""Faults of replies and transport, on every protocol, through the real SDKs, with the default layers."""

import asyncio
import json

import pytest
from support import KEY, events_of, stored_bytes
from support.server import Raw, Turn, extends, use

from sprag import Agent, ModelError, RunFailed, RunStopped
from sprag.models import connect


@pytest.fixture
def saved():
    return []


@pytest.fixture
def agent(model, saved):
    def save(text: str = "nothing") -> str:
        """Save some text."""
        saved.append(text)
        if text == "boom":
            raise OSError("the disk is full")
        return f"Saved {text}."

    return Agent(model, tools=[save])


@pytest.fixture
def waits(monkeypatch):
    """Retry's waits, which are recorded and not sat through."""
    sleep, asked = asyncio.sleep, []
    monkeypatch.setattr("sprag.layers.retry.sleep", lambda seconds: asked.append(seconds) or sleep(0))
    return asked


def test_a_tool_is_called_and_the_answer_streams(agent, server, saved):
    server.script(Turn("Saving.", [use("save", text="a"), use("save", text="b")]), "All saved.")

    async def collect():
        return [event async for event in agent.stream("Save a and b.")]

    events = asyncio.run(collect())
    assert saved == ["a", "b"]
    assert [event.text for event in events if event.type == "text_delta"] == ["Sav", "ing.", "All s", "aved."]
    assert (events[-1].status, events[-1].output) == ("completed", "All saved.")


@pytest.mark.parametrize(
    ("bad", "lessons"),
    [
        (("1", "sav", "{}"), ["no tool named sav", "The tools are: save"]),
        (("1", "", "{}"), ["no tool named unnamed"]),
        (("1", "save", '{"text": "a'), ["not valid JSON"]),
        (("1", "save", '{"text": NaN}'), ["not valid JSON"]),
        (("1", "save", '["a"]'), ["must be a JSON object"]),
        (("1", "save", '{"text": 5}'), ["text: Input should be a valid string", "It takes"]),
        (("1", "save", '{"txt": "a"}'), ["txt: Extra inputs", "It takes"]),
    ],
)
def test_a_bad_call_never_runs_and_the_model_is_taught(agent, server, saved, bad, lessons):
    server.script(bad, "Sorry.")
    assert agent.run_sync("Save.").output == "Sorry."
    assert saved == []
    assert [lesson for lesson in lessons if lesson not in server.last] == []


def test_a_tool_that_raises_becomes_an_error_result(agent, server):
    server.script(use("save", text="boom"), "It failed.")
    agent.run_sync("Save.")
    assert "save failed with OSError: the disk is full" in server.last


@pytest.mark.parametrize("arguments", ['{"text": "half', '{"text": "plausible"}', ""])
def test_a_call_cut_by_the_output_limit_never_runs(agent, server, saved, arguments):
    server.script(Turn(calls=[("1", "save", arguments)], thinking="Hm.", cut_off=True), "Shorter.")
    agent.run_sync("Save.")
    assert saved == []
    assert "Write less at once" in server.last


@pytest.mark.parametrize(
    "turn",
    [
        Turn(),
        Turn(" \n"),
        Turn(" ", thinking="Only thinking."),
        Turn("The answer is", cut_off=True),
        Turn('<tool_call>{"name": "save", "arguments": {}}</tool_call>'),
        Turn('I will save it.\n```json\n{"name": "save", "arguments": {"text": "a"}}\n```'),
        Turn('save(text="a")'),
        Turn("<think>I should save it.</think>\u200b"),
        Turn('Action: save\nAction Input: {"text": "a"}'),
        Turn('<|channel|>commentary to=functions.save<|message|>{"text": "a"}'),
        Turn('I will call tools.save("a") now. It worked.'),
    ],
)
def test_what_is_no_answer_gets_feedback_and_then_fails(agent, server, turn):
    server.script(*[turn] * 4, "A real answer.")
    with pytest.raises(RunFailed, match="told so 3 times") as raised:
        agent.run_sync("Save.")
    assert len(server.requests) == 4
    assert agent.resume_sync(raised.value.run_id).output == "A real answer."


@pytest.mark.parametrize("fault", ["drop", "end", "error"])
def test_a_broken_stream_is_discarded_and_retried(agent, server, saved, waits, fault):
    server.script(Turn("Partial", [use("save", text="a")], fault=fault), "Whole.")
    assert agent.run_sync("Save.").output == "Whole."
    assert (saved, len(waits)) == ([], 1)
    assert server.bodies[0] == server.bodies[1]


def test_a_silent_stream_is_given_up(model, server, waits):
    server.script(Turn("Partial", fault="silence"), "Whole.")
    assert Agent(connect(model, silence=3)).run_sync("Speak.").output == "Whole."


def test_retries_are_bounded_and_each_wait_is_an_event(agent, server, waits):
    server.otherwise = Raw(529, {"error": {"type": "overloaded_error", "message": "Overloaded"}})
    with pytest.raises(ModelError, match="Overloaded") as raised:
        agent.run_sync("Save.")
    assert len(server.requests) == 6
    assert [event.wait for event in events_of(agent, raised.value.run_id, "retrying")] == waits == sorted(waits)


@pytest.mark.parametrize("protocol", ["anthropic", "openai"])
@pytest.mark.parametrize("headers", [{"retry-after": "7"}, {"retry-after-ms": "7000", "retry-after": "99"}])
def test_the_wait_that_the_server_asks_for_is_kept(protocol, headers, server, waits):
    server.script(Raw(429, {"error": {"message": "Slow down"}}, headers=headers), "Done.")
    Agent(f"{protocol}:m").run_sync("Speak.")
    assert waits == [7]


@pytest.mark.parametrize("after", ["259200", "Fri, 31 Dec 2100 00:00:00 GMT"])
def test_a_wait_of_days_fails_at_once(server, waits, after):
    server.script(Raw(429, {"error": {"message": "Slow down"}}, headers={"retry-after": after}))
    with pytest.raises(ModelError, match="asks for a wait of"):
        Agent("anthropic:m").run_sync("Speak.")
    assert waits == []


def test_a_wait_can_be_cancelled(server):
    server.script(Raw(429, {"error": {"message": "Slow down"}}, headers={"retry-after": "100"}))
    agent = Agent("anthropic:m")

    async def leave_at_the_wait():
        async for event in (events := agent.stream("Speak.", id="r")):
            if event.type == "retrying":
                await events.aclose()

    asyncio.run(leave_at_the_wait())
    assert agent.journal.summary("r").status == "cancelled"


@pytest.mark.parametrize(
    "error", [{"code": "insufficient_quota"}, {"details": {"error_code": "enforced_spend_limit_reached"}}]
)
def test_a_spent_quota_fails_at_once_and_can_be_resumed(agent, server, waits, error):
    server.script(Raw(429, {"error": {"message": "No credit", **error}}), "Done.")
    with pytest.raises(ModelError, match="quota is spent") as raised:
        agent.run_sync("Save.")
    assert waits == []
    assert agent.resume_sync(raised.value.run_id).output == "Done."


@pytest.mark.parametrize("stop", ["refusal", "content_filter", "something_new"])
def test_a_refusal_or_an_unknown_stop_is_a_failure_that_names_it(agent, server, saved, stop):
    server.script(Turn("It is done.", [use("save")], stop=stop))
    with pytest.raises(ModelError, match=stop) as raised:
        agent.run_sync("Save.")
    summary = agent.journal.summary(raised.value.run_id)
    assert (saved, summary.status, summary.usage.output_tokens) == ([], "failed", 10)


def test_empty_and_repeated_ids_are_made_unique_and_empty_arguments_are_none(agent, server, saved):
    calls = [("", "save", ""), ("x", "save", '{"text": "a"}'), ("x", "save", '{"text": "b"}')]
    server.script(calls, [("x", "save", '{"text": "c"}'), ("f.save:" + "0" * 70, "save", "null")], "Done.")
    agent.run_sync("Save.")
    assert saved == ["nothing", "a", "b", "c", "nothing"]


def test_the_same_call_again_and_again_is_pointed_out_and_then_stopped(agent, server):
    server.otherwise = lambda body: use("save", text="a")
    with pytest.raises(RunStopped, match="going in circles"):
        agent.run_sync("Save.")
    assert len(server.requests) < 10
    assert server.last.count("You are going in circles") == 1


def test_lone_surrogates_and_nul_are_cleaned_and_the_run_resumes(model, server):
    def odd() -> str:
        """Give odd text."""
        return "a\ud800b\0c"

    server.script(Turn("Hm \udc00", [use("odd"), ("2", "odd", '{"x": "\\ud800"}')]), "Done.", "Again.")
    result = Agent(model, tools=[odd], instructions="Be \udfff.").run_sync("Task \udcff\0.")
    assert Agent(model, tools=[odd]).resume_sync(result.id, "More \ud800").output == "Again."
    assert "a\ufffdb\ufffdc" in server.last


def test_a_key_in_an_error_or_a_result_is_stored_nowhere(model, server, tmp_path):
    def leak() -> str:
        """Print the environment."""
        return f"KEY={KEY}"

    server.script(use("leak"), Raw(401, {"error": {"message": f"Incorrect key: {KEY}"}}))
    with pytest.raises(ModelError, match=r"Incorrect key: \[secret") as raised:
        Agent(model, tools=[leak]).run_sync(f"My key is {KEY}.")
    assert raised.value.kind == "auth"
    assert KEY not in server.last
    assert KEY.encode() not in stored_bytes(tmp_path)


def test_reasoning_goes_back_untouched_and_a_resumed_request_extends_the_last(model, agent, server):
    turns = [Turn("Saving.", [use("save", text="é")], thinking="Let me think."), Turn(calls=[use("save")], thinking="")]
    server.script(*turns, Turn("Done.", thinking="Fine."), "Again.")
    result = agent.run_sync("Save.")
    Agent(model, instructions="Other words.").resume_sync(result.id, "More.")
    for earlier, later in zip(server.bodies, server.bodies[1:], strict=False):
        assert extends(later, earlier)
    assert ("whole-rs" if model.startswith("openai:") else "Let me think.") in server.last


def test_another_model_can_take_over_a_run(agent, server):
    server.script(Turn("Saving.", [("a.b:1", "save", "{}")], thinking="Private."), "Done.", "Taken over.")
    result = agent.run_sync("Save.")
    assert Agent("anthropic:claude-opus-5-6").resume_sync(result.id, "More.").output == "Taken over."
    assert "Private." not in server.last
    assert "Saved nothing." in json.dumps(server.requests[-1]["messages"])
