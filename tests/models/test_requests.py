"""What each provider needs of a request, and what is done when it fails, through the real SDKs."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from support import KEY
from support.server import Raw, Turn, sse, use

from sprag import Agent, ModelError, RunStopped, UsageError, default_layers, models
from sprag.layers import retry

CLAUDE, GPT = "anthropic:claude-sonnet-5-6", "openai:gpt-6.2-sol"
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


class Item(BaseModel):
    name: str = Field(max_length=5)
    kind: Literal["a", "b"] = "a"


class Order(BaseModel):
    items: list[Item]


class Node(BaseModel):
    children: list["Node"]


def pack(order: Order, tree: Node | None = None) -> str:
    """Pack it."""
    return "x" * 1500


def chunk(delta, reason="stop", **more):
    return {"choices": [{"delta": delta, "finish_reason": reason}], "usage": USAGE} | more


def error(status, message, headers=None, **more):
    return Raw(status, {"error": {"message": message, **more}}, headers=headers or {})


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setattr(retry, "sleep", note)
    return (noted := [])


def enforced(body):
    formats = [body.get("output_config", {}).get("format"), body.get("text", {}).get("format")]
    formats.append(body.get("response_format", {}).get("json_schema"))
    return next((it["schema"] for it in formats if it), body.get("format"))


@pytest.mark.parametrize("name", [CLAUDE, GPT, "openai-chat:gpt-6-luna"])
def test_an_answer_is_enforced_from_the_first_request_and_still_validated(server, name):
    server.script(use("pack", order={"items": []}), '{"items": [{"name": "too long"}]}', '{"items": [{"name": "ok"}]}')
    assert Agent(name, tools=[pack], output_type=Order).run_sync("Go.").output == Order(items=[Item(name="ok")])
    [schema] = {json.dumps(enforced(body)) for body in server.requests}
    assert json.loads(schema)["properties"]["items"]["items"] == {
        "type": "object",
        "properties": {"name": {"type": "string"}, "kind": {"enum": ["a", "b"], "type": "string"}},
        "required": ["name"] if name == CLAUDE else ["name", "kind"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("name", "kind", "answer"),
    [
        (CLAUDE, dict[str, int], '{"a": 1}'),
        (CLAUDE, Node, '{"children": []}'),
        (CLAUDE, tuple[int, str], '[1, "a"]'),
        (GPT, list[int], "[1]"),
        ("ollama:small", Order, '{"items": []}'),
        ("anthropic:qwen3", Order, '{"items": []}'),
        ("openai-chat:deepseek-v4-pro", Order, '{"items": []}'),
    ],
)
def test_an_answer_is_not_enforced_where_that_would_rule_out_right_answers_or_calls(server, name, kind, answer):
    server.script(answer)
    Agent(name, tools=[pack], output_type=kind).run_sync("Go.")
    assert enforced(server.requests[0]) is None


def test_a_schema_that_is_refused_is_not_sent_again(server):
    server.script(error(400, "Unsupported."), use("pack", order={"items": []}), '{"items": []}')
    Agent(CLAUDE, tools=[pack], output_type=Order).run_sync("Go.")
    assert [bool(enforced(body)) for body in server.requests] == [True, False, False]


def test_effort_reaches_each_protocol_beside_the_users_own_fields(server, model):
    server.script("Done.")
    Agent(models.connect(model, params={"reasoning": {"summary": "auto"}}), effort="high").run_sync("Go.")
    expected = {
        "anthropic": {"output_config": {"effort": "high"}},
        "openai": {"reasoning": {"effort": "high", "summary": "auto"}},
        "openai-chat": {"reasoning_effort": "high"},
        "ollama": {"think": "high"},
    }
    assert expected[model.partition(":")[0]].items() <= server.requests[0].items()


def test_ollama_gets_nested_arguments_without_references(server):
    server.script("Done.")
    Agent("ollama:small", tools=[pack]).run_sync("Go.")
    properties = server.requests[0]["tools"][0]["function"]["parameters"]["properties"]
    assert "$" not in server.last
    assert properties["order"]["properties"]["items"]["items"]["required"] == ["name"]
    assert properties["tree"]["anyOf"][0]["properties"]["children"]["items"] == {"type": "object"}


SIGNED = {"extra_content": {"google": {"thought_signature": "signed"}}}


@pytest.mark.parametrize(
    ("on_message", "on_call", "is_kept"),
    [
        ({"reasoning_content": "signed"}, {}, True),
        ({}, SIGNED, True),
        ({"reasoning_details": [{"type": "reasoning.encrypted", "data": "signed", "format": "google-v1"}]}, {}, True),
        (
            {"reasoning_details": [{"type": "reasoning.text", "signature": "signed", "format": "anthropic-v1"}]},
            {},
            False,
        ),
    ],
)
def test_compaction_keeps_the_reasoning_that_is_wanted_back(server, on_message, on_call, is_kept):
    def step(body):
        if not body.get("tools"):
            return "A summary."
        if "A summary." in json.dumps(body):
            return "Done."
        arguments = json.dumps({"order": {"items": [{"name": str(len(server.requests))}]}})
        call = {"id": f"c{len(server.requests)}", "function": {"name": "pack", "arguments": arguments}, **on_call}
        usage = {"prompt_tokens": len(json.dumps(body)) // 4, "completion_tokens": 1}
        return sse(chunk({**on_message, "tool_calls": [call]}, "tool_calls", usage=usage))

    server.otherwise = step
    Agent(models.connect("openai-chat:some", context_window=4000), tools=[pack]).run_sync("Go.")
    kept = [json.dumps(it) for it in server.requests[-1]["messages"] if it.get("tool_calls")]
    assert {"signed" in it for it in kept} == {is_kept}


@pytest.mark.parametrize(
    ("name", "needed"), [("deepseek-v4-pro", '"reasoning_content":""'), ("gemini-3.5-flash", "skip_thought_signature")]
)
def test_a_model_that_wants_reasoning_can_take_over_another_models_calls(server, name, needed):
    server.script(
        Turn(calls=[use("pack", order={"items": []})], thinking="Private."), error(402, "No credit."), "Done."
    )
    Agent("openai-chat:first", tools=[pack], fallback=f"openai-chat:{name}").run_sync("Go.")
    assert needed in server.last
    assert "Private." not in server.last


@pytest.mark.parametrize(
    "name", ["anthropic:us.anthropic.claude-opus-4-6-v1", "openai-chat:anthropic/claude-sonnet-5.6"]
)
def test_claude_is_cached_by_marks_on_blocks_wherever_it_is_served(server, name):
    server.script(use("pack", order={"items": []}), "Done.")
    Agent(name, tools=[pack], instructions="Be brief.").run_sync("Go.")
    for body in server.requests:
        assert ("cache_control" in body, json.dumps(body).count("cache_control")) == (False, 2)
        assert "cache_control" in body["messages"][-1]["content"][-1]


def test_bedrocks_names_have_prices():
    for name in (
        "anthropic.claude-sonnet-5-6",
        "us.anthropic.claude-opus-4-6-v1",
        "global.anthropic.claude-opus-4-6-v1",
    ):
        assert models.connect(f"anthropic:{name}").has_price


def test_openai_gets_one_cache_key_for_a_run_and_other_servers_get_none(server):
    server.otherwise = "Done."
    Agent(GPT).run_sync("Go.", id="one")
    Agent(GPT).resume_sync("one", "More.")
    Agent(GPT).run_sync("Go.")
    Agent("openai-chat:mistral-large").run_sync("Go.")
    first, resumed, other, none = (body.get("prompt_cache_key") for body in server.requests)
    assert (first == resumed != other, bool(other), none) == (True, True, None)


def failed(code):
    return sse({"type": "response.failed", "response": {"status": "failed", "error": {"code": code, "message": "No."}}})


@pytest.mark.parametrize(
    ("name", "reply", "kind"),
    [
        (GPT, failed("misalignment_policy_violation"), "refusal"),
        (GPT, failed("bio_policy"), "refusal"),
        (GPT, failed("invalid_prompt"), "refusal"),
        (GPT, failed("data_residency_mismatch"), "bad_request"),
        (GPT, error(403, "No.", code="cyber_policy"), "refusal"),
        ("openai-chat:m", sse(chunk({}, "content_filter: PROHIBITED_CONTENT")), "refusal"),
        ("openai-chat:m", sse(chunk({"content": "So"}, "SAFETY")), "refusal"),
    ],
)
def test_a_policy_stop_is_neither_retried_nor_passed_to_another_model(server, name, reply, kind):
    server.otherwise = reply
    with pytest.raises(ModelError) as raised:
        Agent(name, fallback=[CLAUDE]).run_sync("Go.")
    assert (raised.value.kind, len(server.requests)) == (kind, 1)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (GPT, failed("server_error")),
        (GPT, error(429, "Rate limit reached for images a minute.")),
        ("openai-chat:m", sse(chunk({}, "function_call_filter: MALFORMED_FUNCTION_CALL"))),
        ("openai-chat:m", sse(chunk({}, "network_error"))),
    ],
)
def test_a_recoverable_failure_is_tried_again(server, name, reply):
    server.script(reply, "Done.")
    assert Agent(name).run_sync("Go.").output == "Done."


def test_retries_outlast_a_limit_that_is_counted_by_the_minute(server, waits):
    server.otherwise = lambda _: "Done." if sum(waits) > 61 else error(429, "Slow down.")
    assert Agent(GPT).run_sync("Go.").output == "Done."


@pytest.mark.parametrize(
    "message", ["Context size has been exceeded.", "The input token count (12) exceeds the maximum number allowed (9)."]
)
def test_an_overflow_is_known_in_each_servers_words(server, message):
    server.otherwise = error(500 if "Context" in message else 400, message)
    with pytest.raises(RunStopped, match="doesn't fit"):
        Agent("openai-chat:m").run_sync("Go.")


def test_usage_is_counted_wherever_a_server_puts_it_and_ends_a_reply(server):
    usage = {"choices": [], "x_groq": {"usage": USAGE | {"num_cached_tokens": 64}}}
    server.script(sse(chunk({"content": "Done."}, None, usage=None), usage))
    result = Agent("openai-chat:m").run_sync("Go.")
    assert (result.output, result.usage.input_tokens, result.usage.cache_read_tokens) == ("Done.", 100, 64)


def test_an_auth_token_is_a_key(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    (model := models.connect(models.default_name())).check()
    assert (model.name, model.keys) == (CLAUDE, [KEY])


@pytest.mark.parametrize(
    ("failure", "tries"),
    [
        (error(529, "Overloaded."), 2),
        (error(429, "Slow down."), 1),
        (error(429, "Slow down.", {"retry-after": "30"}), 1),
        (error(401, "No such key."), 1),
        (error(404, "Retired."), 1),
    ],
)
def test_a_fallback_takes_over_in_mid_run_until_the_next_message(server, failure, tries):
    done = []

    def count():
        """Count."""
        done.append(1)

    server.script(Turn(calls=[use("count")], thinking="Hm."), *[failure] * tries, use("count"), "Second.", "First.")
    agent = Agent(CLAUDE, tools=[count], fallback=[GPT], effort="low")
    assert (agent.run_sync("Go.", id="a").output, len(done)) == ("Second.", 2)
    assert server.requests[-1]["reasoning"] == {"effort": "low"}
    agent.resume_sync("a", "More.")
    assert [body["model"][0] for body in server.requests] == ["c", *"c" * tries, "g", "g", "c"]


def test_the_last_fallback_gets_every_retry_and_then_fails_the_run(server):
    server.otherwise = error(503, "Down.")
    with pytest.raises(ModelError, match="ollama:small"):
        Agent(CLAUDE, fallback=[GPT, "ollama:small"]).run_sync("Go.")
    assert "".join(body["model"][0] for body in server.requests) == "ccggssssss"


def test_a_fallback_that_could_not_work_is_refused_before_it_is_needed(server, monkeypatch):
    with pytest.raises(UsageError, match="price of openai-chat:unheard-of"):
        Agent(CLAUDE, fallback="openai-chat:unheard-of", max_cost=1).run_sync("Go.")
    monkeypatch.delenv("OPENAI_API_KEY"), monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(UsageError, match="OPENAI_API_KEY"):
        Agent(CLAUDE, layers=default_layers(fallback=[models.connect(GPT)])).run_sync("Go.")


def test_the_command_takes_its_fallback_and_effort_from_the_settings(server, sprag, workspace):
    (workspace / "sprag.toml").write_text(f'model = "{CLAUDE}"\nfallback = "{GPT}"\neffort = "High"\n')
    server.script(error(402, "No credit."), "Done.", "Again.")
    assert f"Trying {GPT}." in sprag("run", "Go.").stderr
    sprag("resume", "last", "More.", "--effort", "low")
    assert [server.requests[1]["reasoning"], server.requests[2]["output_config"]] == [
        {"effort": "high"},
        {"effort": "low"},
    ]
