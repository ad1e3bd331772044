"""What is particular to each protocol, and to the servers that speak it."""

import asyncio
import json
import threading

import pytest
from support import rules
from support.server import Raw, Turn, sse, use

from sprag import Agent, ModelError, RunStopped, Usage, UsageError, models
from sprag.core.messages import Note, Request
from sprag.models.openai_common import read_usage


def ask(name, server, step, **options):
    server.script(step)
    model = models.connect(name, **options)
    return asyncio.run(model.reply(Request(model, "", [], [Note("Hello.")]), lambda _: None))


def chunks(*deltas, finish="tool_calls", usage=None):
    end = {"choices": [{"delta": {}, "finish_reason": finish}], "usage": usage}
    return sse(*({"choices": [{"delta": delta}]} for delta in deltas), end)


def fragment(arguments, name=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


def ping() -> str:
    """Ping."""
    return "pong"


@pytest.mark.parametrize(
    "fields", [({"index": 0, "id": "a"}, {"index": 0, "id": "b"}), ({"index": 0}, {"index": 0}), ({}, {})]
)
def test_two_calls_at_one_index_stay_apart(server, fields):
    step = chunks(
        fragment('{"n":', "f", **fields[0]), fragment("1}", **fields[0]), fragment('{"n":2}', "f", **fields[1])
    )
    assert [call.input for call in ask("openai-chat:m", server, step).calls] == [{"n": 1}, {"n": 2}]


def test_a_repeated_name_is_not_joined_and_closing_usage_stands_in_for_a_finish_reason(server):
    pieces = [fragment(text, "f", index=0, id="a") for text in ("", '{"n":', "1}")]
    [call] = ask("openai-chat:m", server, chunks(*pieces, finish=None, usage={"prompt_tokens": 5})).calls
    assert (call.name, call.input) == ("f", {"n": 1})


def test_reasoning_details_are_joined_and_signatures_go_back(server):
    details = [
        {"type": "reasoning.text", "index": 0, **piece} for piece in ({"text": "a"}, {"text": "b"}, {"signature": "s"})
    ]
    signed = {"google": {"thought_signature": "g"}}
    deltas = [{"reasoning_details": [detail], "reasoning_content": ""} for detail in details]
    server.script(chunks(*deltas, fragment(None, "ping", id="a", extra_content=signed), finish="stop"), "Done.")
    Agent("openai-chat:m", tools=[ping]).run_sync("Ping.")
    sent = server.requests[-1]["messages"][-2]
    assert sent["reasoning_details"] == [{"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}]
    assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("", signed)


@pytest.mark.parametrize(
    ("name", "step", "kind"),
    [
        ("anthropic", Raw(400, {"error": {"message": "prompt is too long: 9 tokens > 8"}}), "overflow"),
        ("anthropic", Turn("Half", stop="model_context_window_exceeded"), "overflow"),
        ("anthropic", Turn("Half", stop="schema_enforcement_failed"), "transient"),
        ("anthropic", Raw(404, {"error": {"message": "model: x"}}), "not_found"),
        ("anthropic", Raw(500, {}, headers={"x-should-retry": "false"}), "bad_request"),
        ("openai", Raw(400, {"error": {"code": "context_length_exceeded"}}), "overflow"),
        ("openai", sse({"type": "error", "code": "server_error", "message": "Oops"}), "transient"),
        (
            "openai",
            sse({"type": "response.failed", "response": {"status": "failed", "error": {"code": "x"}}}),
            "transient",
        ),
        (
            "openai",
            Raw(
                200,
                {
                    "status": "completed",
                    "output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}],
                },
            ),
            "refusal",
        ),
        ("openai-chat", chunks({"refusal": "No."}, finish="stop"), "refusal"),
        (
            "openai-chat",
            Raw(400, '{"error": {"message": "maximum context length"}}', "application/octet-stream"),
            "overflow",
        ),
        ("openai-chat", Raw(400, {"error": {"type": "exceed_context_size_error"}}), "overflow"),
        ("openai-chat", Raw(429, [{"error": {"message": "Wrapped"}}]), "transient"),
        ("openai-chat", Raw(500, {"error": {"message": "tools param requires --jinja flag"}}), "bad_request"),
        ("openai-chat", Raw(502, "<html>Bad gateway</html>", "text/html"), "transient"),
        (
            "openai-chat",
            sse({"choices": [{"finish_reason": "stop"}]}, {"error": {"code": 400, "message": "Late"}}),
            "bad_request",
        ),
        ("openai-chat", sse({"error": {"type": "invalid_request_error", "code": "tool_use_failed"}}), "transient"),
        ("ollama", Raw(400, {"error": "the input length exceeds the context length"}), "overflow"),
    ],
)
def test_each_failure_has_its_kind(server, name, step, kind):
    with pytest.raises(ModelError) as raised:
        ask(f"{name}:m", server, step)
    assert raised.value.kind == kind


def test_a_paused_turn_is_continued_without_a_new_message_but_not_for_ever(server):
    server.script(Turn("Searching.", stop="pause_turn"), "Found.")
    assert Agent("anthropic:m").run_sync("Search.").output == "Found."
    assert [message["role"] for message in server.requests[-1]["messages"]] == ["user", "assistant"]
    server.otherwise = Turn("Searching.", stop="pause_turn")
    with pytest.raises(RunStopped, match="circles"):
        Agent("anthropic:m").run_sync("Search.")


def test_commentary_is_not_the_final_answer_and_keeps_its_phase(server):
    item = {
        "type": "message",
        "role": "assistant",
        "phase": "commentary",
        "content": [{"type": "output_text", "text": "Hm."}],
    }
    server.script(Raw(200, {"status": "completed", "output": [item]}), "Done.")
    assert Agent("openai:m").run_sync("Think.").output == "Done."
    assert (server.requests[-1]["input"][-1], server.requests[-1]["store"]) == (item, False)


def test_caching_is_on_and_a_long_turn_gets_a_second_breakpoint(server):
    server.script([use("ping") for _ in range(12)], "Done.")
    Agent("anthropic:m", tools=[ping], instructions="Be brief.").run_sync("Ping.")
    first, second = server.requests
    assert first["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert [json.dumps(body["messages"]).count("cache_control") for body in (first, second)] == [1, 2]
    assert second["messages"][0]["content"][-1]["cache_control"] == {"type": "ephemeral"}


def test_the_test_server_refuses_thinking_whose_prefix_changed(server):
    server.script(Turn(calls=[use("ping")], thinking="Hm."), "Done.")
    Agent("anthropic:m", tools=[ping], instructions="Be brief.").run_sync("Ping.")
    for edit in (("Be brief.", "Be long."), ('"text":"Ping."', '"text":"Pong."'), ('"Hm."', '"Ha."')):
        with pytest.raises(rules.Rejected, match="bound to a different conversation"):
            rules.anthropic(json.loads(server.last.replace(*edit)))


def test_reasoning_that_the_server_no_longer_accepts_is_dropped_once(server):
    stale = Raw(400, {"error": {"message": "The block is bound to a different conversation"}})
    server.script(Turn(calls=[use("ping")], thinking="Hm."), stale, "Done.")
    assert Agent("anthropic:m", tools=[ping]).run_sync("Ping.").output == "Done."
    assert "thinking" not in server.last


def test_cached_tokens_are_counted_and_priced(server):
    usage = {
        "input_tokens": 1000,
        "cache_read_input_tokens": 100_000,
        "cache_creation_input_tokens": 2000,
        "output_tokens": 500,
    }
    step = Raw(200, {"content": [{"type": "text", "text": "Hi."}], "stop_reason": "end_turn", "usage": usage})
    reply = ask("anthropic:claude-sonnet-5-6", server, step)
    assert reply.usage == Usage(103_000, 500, 100_000, 2000)
    assert reply.cost == pytest.approx((1000 * 2 + 100_000 * 0.1 + 2000 * 2.5 + 500 * 10) / 1e6)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("openai:unheard-of", "Hi."),
        ("ollama:gpt-6.2-sol", "Hi."),
        ("openai-chat:gpt-6.2-sol", chunks({"content": "Hi."}, finish="stop")),
    ],
)
def test_an_unknown_price_or_unreported_usage_is_unknown_and_not_zero(server, name, step):
    server.script(step)
    assert Agent(name).run_sync("Speak.").cost is None


def test_ollama_is_given_its_window_and_never_sent_more(server):
    server.window = 4096
    ask("ollama:small", server, "Hi.", context_window=100_000)
    assert server.requests[-1]["options"]["num_ctx"] == 4096
    with pytest.raises(Exception, match="window"):
        Agent("ollama:small").run_sync("word " * 20_000)
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", ["anthropic:m", "ollama:m"])
def test_more_requests_than_one_pool_holds_are_all_under_way_at_once(server, name):
    everyone = threading.Barrier(120, timeout=60)
    server.otherwise = lambda _: f"Number {everyone.wait()}."
    model = models.connect(name)

    async def crowd():
        request = Request(model, "", [], [Note("Hello.")])
        return await asyncio.gather(*(model.reply(request, lambda _: None) for _ in range(everyone.parties)))

    assert len({reply.text for reply in asyncio.run(crowd())}) == everyone.parties


def test_a_ready_client_is_used_with_its_own_routing(server):
    import anthropic
    import openai

    azure = openai.AsyncAzureOpenAI(azure_endpoint=server.url, api_key="azure-key", api_version="1")
    assert ask("openai-chat:mine", server, "Hi.", client=azure).text == "Hi."
    assert "/deployments/mine/" in server.paths[-1]
    foundry = anthropic.AsyncAnthropicFoundry(base_url=f"{server.url}/foundry", api_key="foundry-key")
    assert ask("anthropic:m", server, "Hi.", client=foundry).text == "Hi."
    assert server.paths[-1].startswith("/foundry/")
    with pytest.raises(UsageError, match="Async"):
        models.connect("openai:m", client=openai.OpenAI(api_key="k"))


def test_the_default_model_follows_the_keys_then_ollama(server, monkeypatch):
    for variable, expected in (
        ("ANTHROPIC_API_KEY", "anthropic:"),
        ("OPENAI_API_KEY", "openai:"),
        ("OLLAMA_HOST", "ollama:small"),
    ):
        assert models.default_name().startswith(expected)
        monkeypatch.setenv(variable, "127.0.0.1:1" if variable == "OLLAMA_HOST" else "")
    with pytest.raises(UsageError, match="sprag demo"):
        models.default_name()


def test_a_missing_key_is_named_before_anything_is_sent():
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        Agent("anthropic:claude-sonnet-5-6").run_sync("Speak.")


@pytest.mark.parametrize(("reported", "counted"), [({"completion_tokens": 20}, 400), ({"completion_tokens": 400}, 400)])
def test_reasoning_counts_as_output_once_wherever_it_is_reported(reported, counted):
    usage = {"prompt_tokens": 100, "total_tokens": 500, **reported}
    assert read_usage(usage, "prompt_tokens", "completion_tokens").output_tokens == counted
