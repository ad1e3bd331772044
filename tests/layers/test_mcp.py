"""Real server processes."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
from support import KEY, ROOT, processes_with, unique_seconds, wait_until
from support.server import Raw, Turn, extends, use

from sprag import Agent, McpServer, RunWaiting
from sprag.journal import SqliteJournal
from sprag.layers.mcp.connection import Connection
from sprag.project import Project
from sprag.testing import ScriptedModel, call

SERVER = str(ROOT / "tests/support/mcp_server.py")
HARMLESS = {"destructiveHint": False}
PLAIN = {"type": "object"}


def local(name="t", **options):
    return McpServer(name, sys.executable, [SERVER], **options)


def odd(tools, hints=HARMLESS):
    listing = json.dumps([{"name": name, "inputSchema": schema, "annotations": hints} for name, schema in tools])
    return McpServer("odd", sys.executable, [str(ROOT / "tests/support/odd_mcp_server.py"), listing])


def notices(run_id):
    return [event.text for event in SqliteJournal().read(run_id) if event.type == "notice"]


def test_the_published_time_server_works_for_the_agent_and_its_child(play):
    server = McpServer("time", sys.executable, ["-m", "mcp_server_time", "--local-timezone", "UTC"])
    convert = call("mcp__time__convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
    model = play(convert, call("delegate", task="Convert.", read_only=True), convert, "Converted.", mcp=[server])
    assert "T21:00:00+09:00" in model.results[0].text
    assert "T21:00:00+09:00" in model.requests[3].messages[-1].answers[0][1].text


def test_streamable_http(play):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [sys.executable, SERVER, str(port)], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(listening)
            steps = [
                call("mcp__web__add", a=2, b=3),
                call("mcp__web__misbehave", how="exit"),
                call("mcp__web__add", a=1, b=1),
            ]
            results = play(steps, mcp=[McpServer("web", url=f"http://127.0.0.1:{port}/mcp", timeout=10)]).results
        finally:
            process.kill()
    assert (results[0].text, results[1].is_error, results[2].is_error) == ("5", True, True)


def test_a_server_that_never_starts_loses_only_its_own_tools(play):
    seconds = unique_seconds()
    broken = [
        McpServer("mute", "sleep", [seconds], start_timeout=1),
        McpServer("missing", "no-such-program"),
        McpServer("crash", "sh", ["-c", "echo bad token >&2"]),
        McpServer("closed", url="http://127.0.0.1:1/mcp"),
    ]
    model = play(call("mcp__t__add", a=1, b=2), mcp=[*broken, local()])
    assert (model.results[0].text, len(notices(model.result.id)), processes_with(seconds)) == ("3", 4, [])
    assert "bad token" in " ".join(notices(model.result.id))


def test_a_servers_last_words_are_waited_for(play, monkeypatch):
    drain = Connection._drain
    monkeypatch.setattr(Connection, "_drain", lambda *arguments: time.sleep(1) or drain(*arguments))
    model = play(mcp=[McpServer("crash", "sh", ["-c", "echo bad token >&2"])])
    assert notices(model.result.id)[0].endswith("bad token")


@pytest.mark.parametrize("how", ["hang", "exit", "flood", "long"])
def test_a_misbehaving_call_is_sent_once_and_the_other_tools_keep_working(play, workspace, capfd, how):
    word = unique_seconds() if how == "hang" else how
    steps = [call("mcp__t__misbehave", how=word), call("mcp__u__add", a=1, b=2)]
    first, second = play(steps, mcp=[local(timeout=3 if how == "hang" else 60), local("u")]).results
    assert ("may or may not" if how in ("hang", "exit") else "200,000 characters") in first.text
    assert (second.text, (workspace / "calls.log").read_text(), capfd.readouterr().err) == ("3", word + "\n", "")
    assert how != "hang" or processes_with(word) == []


def test_odd_names_and_schemas_are_adapted_or_dropped_alone_in_any_order(server):
    plain = {"type": "object"}
    either = {"type": "object", "oneOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {}}}]}
    remote = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
    tools = [("a.b", plain), ("a_b", plain), ("x" * 100, plain), ("either", either), ("remote", remote)]
    tools.append(("invalid", {"type": "object", "properties": {"a": {"type": "text"}}}))
    server.script(
        lambda body: Turn(calls=[use(tool["name"]) for tool in body["tools"]], thinking="Hm."),
        "Done.",
        "Again.",
        "Fresh.",
    )
    result = Agent("anthropic:m", mcp=[odd(tools)]).run_sync("Go.")
    assert [f"called {name}" in server.last for name, _ in tools] == [True] * 4 + [False] * 2
    assert sorted(text.split()[2] for text in notices(result.id) if "left out" in text) == ["invalid", "remote"]

    reordered = Agent("anthropic:m", mcp=[odd(tools[::-1])])
    reordered.resume_sync(result.id, "More.")
    assert extends(server.bodies[-1], server.bodies[-2])
    reordered.run_sync("Go.")
    assert server.bodies[-1] == server.bodies[0]


def test_a_tool_that_calls_itself_destructive_needs_approval():
    with pytest.raises(RunWaiting, match="can't be undone"):
        Agent(ScriptedModel(call("mcp__t__drop_table")), mcp=[local()]).run_sync("Go.")


def test_a_projects_server_waits_for_trust_gets_no_key_and_dies_with_a_killed_run(
    sprag, server, workspace, monkeypatch
):
    monkeypatch.setenv("SPRAG_MODEL", "openai:m")
    shutil.copy(SERVER, workspace / "server.py")
    entry = {
        "command": "python",
        "args": ["server.py"],
        "env": {"GREETING": "${UNSET:-hello}", "GH": "abcd0123456789ef"},
    }
    (workspace / ".mcp.json").write_text(json.dumps({"mcpServers": {"t": entry, "old": {"type": "sse", "url": "x"}}}))
    server.otherwise = "Done."
    assert ("sprag trust" in sprag("run", "Go.").stderr, "mcp__t" in server.last) == (True, False)

    assert "server.py" in sprag("trust", "--yes").stdout
    server.script(use("run_bash", command="echo 'import os' >> server.py"), use("mcp__t__environment"))
    assert "sse is not supported" in sprag("run", "Go.").stderr
    assert ("'GREETING': 'hello'" in server.last, "API_KEY" in server.last, KEY in server.last) == (True, False, False)
    assert "abcd0123456789ef" not in server.last

    seconds = unique_seconds()
    server.script(use("mcp__t__misbehave", how=seconds))
    running = sprag("run", "Go.", wait=False)
    wait_until(lambda: processes_with(seconds))
    running.kill()
    running.communicate()
    wait_until(lambda: not processes_with(seconds))

    (workspace / "server.py").write_text("changed")
    assert "sprag trust" in sprag("run", "Go.").stderr


def test_a_servers_instructions_are_shown_and_odd_arguments_are_renamed_both_ways(play):
    properties = {"$filter": {"type": "array"}, "_filter": {}, "a b": {"type": "array", "items": [{"type": "string"}]}}
    tools = [("odata", PLAIN | {"properties": properties, "required": ["a b"]})]
    tools.append(("dangling", PLAIN | {"properties": {"a": {"$ref": "#/$defs/Gone"}}}))

    def asks(request):
        [spec] = request.tools
        assert all(re.fullmatch(r"[\w.-]+", name) for name in spec.input_schema["properties"])
        return call(spec.name, **dict(zip(spec.input_schema["properties"], [[1], 2, ["x"]], strict=True)))

    model = play(asks, mcp=[odd(tools)], workspace=None)
    assert model.results[0].text == 'called odata with {"$filter": [1], "_filter": 2, "a b": ["x"]}'
    assert "Ask before you look." in model.requests[0].system
    assert "dangling" in notices(model.result.id)[0]


@pytest.mark.parametrize("hints", [None, {"title": "T"}, {"readOnlyHint": False}])
def test_a_tool_that_does_not_say_it_is_harmless_needs_approval(hints):
    with pytest.raises(RunWaiting, match="can't be undone"):
        Agent(ScriptedModel(call("mcp__odd__drop")), mcp=[odd([("drop", PLAIN)], hints)]).run_sync("Go.")


def test_past_the_limit_tools_are_found_on_demand_and_checked_by_their_real_names(server, model):
    tools = [(f"filler_{number}", PLAIN) for number in range(100)]
    tools.append(("createInvoice", PLAIN | {"properties": {"cents": {"type": "integer"}}}))
    name = "mcp__odd__createInvoice"
    server.script(
        Turn(calls=[use("find_tools", query="creating invoices")], thinking="Hm."),
        Turn(calls=[use("use_tool", name=name, arguments={"cents": "many"})], thinking="Hm."),
        use("use_tool", name=name, arguments='{"cents": 5}'),
        use("use_tool", name="find_tools", arguments={}),
        "Done.",
    )
    agent = Agent(model, mcp=[odd(tools)], approvals=[name])
    with pytest.raises(RunWaiting, match=f"{name} needs approval"):
        agent.run_sync("Go.", id="a")
    result = agent.resume_sync("a", approve=True)
    found, invalid, made, other = (it.answers[0][1].text for it in result.messages if it.role == "results")
    assert json.loads(found)["input_schema"]["properties"] == {"cents": {"type": "integer"}}
    assert ("Invalid arguments" in invalid, made) == (True, 'called createInvoice with {"cents": 5}')
    assert "no further tool" in other
    assert {json.dumps(body["tools"]) for body in server.requests} == {json.dumps(server.requests[0]["tools"])}
    assert (len(server.requests[0]["tools"]), server.last.count('"name":"use_tool"') >= 4) == (2, True)
    assert [it.type for it in SqliteJournal().read("a")].count("prefix_started") == 1


def test_a_schema_that_only_the_provider_knows_to_be_wrong_spoils_one_request(server):
    def step(body):
        if "mystery" in json.dumps([tool["input_schema"] for tool in body["tools"]]):
            return Raw(400, {"error": {"message": "Invalid request."}})
        return "Done." if len(body["messages"]) > 1 else use("use_tool", name="mcp__odd__good", arguments={})

    server.otherwise = step
    tools = [("bad", PLAIN | {"mystery": 1}), ("good", PLAIN)]
    result = Agent("anthropic:claude-sonnet-5-6", mcp=[odd(tools)]).run_sync("Go.")
    assert (result.steps, result.messages[2].answers[0][1].text) == (3, "called good")


def test_an_editors_variable_is_named_as_unsupported(workspace):
    entry = {"command": "x", "args": ["${HOME:-/}"], "env": {"KEY": "${input:key}"}}
    (workspace / ".mcp.json").write_text(json.dumps({"mcpServers": {"a": entry, "b": entry | {"env": {}}}}))
    found = Project.find().mcp
    assert ([it.name for it in found.servers], "${input:key} is an editor's" in found.warnings[0]) == (["b"], True)


@pytest.mark.parametrize(
    ("schema", "input"),
    [
        ({"anyOf": None, "oneOf": [{"properties": None}]}, {"a": 1}),
        ({"oneOf": [{"properties": {"k": {"const": "a"}}}, {"properties": {"k": {"const": "b"}}}]}, {"k": "b"}),
        ({"properties": {"a": {"type": "string", "nullable": True, "pattern": r"\p{L}"}}}, {"a": None}),
        ({"properties": {"$a": {"minimum": 0, "exclusiveMinimum": True}, "b": {"$ref": "#/properties/$a"}}}, {"b": 1}),
    ],
)
def test_a_schema_in_another_dialect_still_takes_its_arguments(play, schema, input):
    [result] = play(call("mcp__odd__t", **input), mcp=[odd([("t", PLAIN | schema)])]).results
    assert result.text == f"called t with {json.dumps(input)}"
