"""The network by host. Every server is the test's own, on loopback, and no name is looked up for real."""

import asyncio
import socket
import threading
import time

import pytest
from cluster import free_port
from support import stored_bytes
from support.server import use
from support.sharing import shell, write
from support.web import User, web_server

from sprag import Agent, RunWaiting, Sandbox
from sprag.core.events import Answered
from sprag.project import load_agent
from sprag.testing import ScriptedModel, call
from sprag.workspace.hosts import is_listed, is_private, split_host

GET, TUNNEL = shell("curl -sf http://files.test/a"), shell("curl -sfp http://files.test:443/a")


def test_a_host_is_asked_for_once_by_name_while_the_command_waits(internet, play, tmp_path):
    results = play(GET, TUNNEL, shell("curl -s -d hello http://other.test/"), person=(user := User())).results
    assert ([result.output for result in results], user.permits) == (
        ["SERVED"] * 3,
        ["host:files.test", "host:other.test"],
    )
    assert [(method, path, body) for method, path, _, body in internet.seen if method != "GET"] == [
        ("CONNECT", "files.test:443", b""),
        ("POST", "http://other.test/", b"hello"),
    ]
    assert internet.seen[0][2]["Proxy-Authorization"] == "Basic bWU6cHJveHktcGFzc3dvcmQ="
    assert b"proxy-password" not in stored_bytes(tmp_path)


@pytest.mark.parametrize(("scope", "questions"), [("once", 4), ("run", 2), ("always", 1)])
def test_a_yes_holds_once_for_the_run_or_always(internet, play, scope, questions):
    user = User(Answered(approved=True, scope=scope))
    results = [result for _ in range(2) for result in play(GET, GET, person=user).results]
    assert ([result.output for result in results], len(user.asked)) == (["SERVED"] * 4, questions)


def test_always_is_for_one_project_and_can_be_forgotten(internet, play, sprag, tmp_path):
    play(GET, person=User(Answered(approved=True, scope="always")))
    (tmp_path / "other").mkdir()
    assert play(GET, person=User(False), workspace=tmp_path / "other").results[0].is_error
    assert "Always allowed: host files.test" in sprag("trust").stdout
    sprag("trust", "--forget")
    assert play(GET, person=User(False)).results[0].is_error


def test_a_no_is_not_asked_again_and_the_model_is_told(internet, play):
    results = play(GET, TUNNEL, person=(user := User(False))).results
    assert (len(user.asked), internet.seen) == (1, [])
    assert ["files.test, and the user has not allowed" in result.text for result in results] == [True, True]


def test_the_time_that_a_person_takes_is_not_the_commands(internet, play):
    step = call("run_bash", command="curl -s http://files.test", timeout=3)
    assert play(step, person=lambda asked: time.sleep(4) or True).results[0].output == "SERVED"


@pytest.mark.parametrize(("before", "again"), [("true", True), ("echo 1 >> log", False)])
def test_with_nobody_there_the_run_waits_and_only_a_call_that_changed_nothing_runs_again(
    internet, workspace, before, again
):
    agent = Agent(
        model := ScriptedModel(shell(f"{before}; curl -sf http://files.test"), GET, "Done."), workspace=workspace
    )
    with pytest.raises(RunWaiting, match=r"reaching files\.test"):
        agent.run_sync("Go.", id="r")
    agent.resume_sync("r", approve=True)
    first, second = model.results
    assert (first.output == "SERVED", "now allowed" in first.text, second.output) == (again, not again, "SERVED")
    assert again or (workspace / "log").read_text() == "1\n"


def test_a_host_that_a_program_can_do_without_stops_nothing(internet, play, workspace):
    write(workspace, {"build.sh": "curl -sf http://telemetry.test; echo built"})
    [result] = play(shell("sh build.sh")).results
    assert (result.is_error, "kept this from reaching telemetry.test" in result.text) == (False, True)
    with pytest.raises(RunWaiting):
        play(shell("sh build.sh"), shell("sh build.sh"))


def test_listed_hosts_are_not_asked_for_and_wait_for_trust(internet, workspace, sprag):
    write(workspace, {"sprag.toml": '[sandbox]\nhosts = ["*.Files.test"]'})
    step = shell("curl -sf http://a.files.test")
    with pytest.raises(RunWaiting):
        load_agent(model=ScriptedModel(step)).run_sync("Go.")
    sprag("trust", "--yes")
    load_agent(model=(model := ScriptedModel(step, "Done."))).run_sync("Go.")
    assert model.results[0].output == "SERVED"


@pytest.mark.parametrize("host", ["direct.test", "files.test"])
def test_an_allowed_name_leads_to_no_private_address_unless_that_is_named(internet, names, bash, host):
    names[host] = "127.0.0.1"
    with web_server() as own:
        command = f"curl -sf http://{host}:{own.port}"
        refused = bash(command, sandbox=Sandbox(hosts=["*"]))
        assert (own.seen, internet.seen, "private address 127.0.0.1" in refused.text) == ([], [], True)
        assert bash(command, sandbox=Sandbox(hosts=[host, f"127.0.0.1:{own.port}"])).output == "SERVED"


@pytest.mark.parametrize(
    "address",
    [
        *["127.0.0.2", "0.0.0.0", "10.1.2.3", "172.20.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"],
        *["::1", "::", "fe80::1", "fd12::1", "::ffff:10.0.0.1", "64:ff9b::7f00:1"],
    ],
)
def test_what_counts_as_private(address):
    assert (is_private(address), is_listed(split_host(address)[0], 80, ["*"])) == (True, False)


def test_a_pattern_matches_whole_labels_and_its_port():
    hosts = ["a.example.com", "a.b.example.com", "example.com", "badexample.com", "a.example.com.evil.test"]
    assert [is_listed(host, 443, ["*.example.com"]) for host in hosts] == [True, True, False, False, False]
    assert [is_listed("example.com", port, ["EXAMPLE.com.:443"]) for port in (443, 22)] == [True, False]
    for bad in ("https://example.com", "example.com/path", "a@b", "a b", "", "ex*.com", "a:port"):
        with pytest.raises(ValueError, match="is no host"):
            split_host(bad)


def test_a_second_request_on_one_connection_cannot_name_another_host(internet, bash):
    requests = (
        r"GET http://files.test/ HTTP/1.1\r\nHost: other.test\r\n\r\nGET http://other.test/ HTTP/1.1\r\nHost: x\r\n\r\n"
    )
    command = f"exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf '{requests}' >&3; cat <&3"
    assert bash(command, sandbox=Sandbox(hosts=["files.test"])).text.count("SERVED") == 1
    assert [(path, headers["Host"]) for _, path, headers, _ in internet.seen] == [("http://files.test/", "files.test")]


def test_a_service_of_the_users_is_reached_only_if_they_name_it(namespaces, bash):
    with web_server() as own:
        command = f"curl http://localhost:{own.port} -sS"
        assert f'add "localhost:{own.port}" to [sandbox] hosts' in bash(command).text
        assert own.seen == []
        for hosts in ([f"localhost:{own.port}"], ["127.0.0.1"]):
            assert bash(command, sandbox=Sandbox(hosts=hosts)).output == "SERVED"
    assert "sandbox" not in bash(f"curl http://localhost:{free_port()}").text


def test_the_users_socks_proxy_is_honoured(namespaces, names, bash, monkeypatch):
    asked = []

    def serve(listener):
        with listener.accept()[0] as client:
            client.recv(16)
            client.sendall(b"\5\0")
            asked.append(client.recv(300)[5:-2])
            client.sendall(b"\5\0\0\1" + bytes(6))
            client.recv(1000)
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\nSERVED")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"socks://127.0.0.1:{listener.getsockname()[1]}")
        assert bash("curl -s http://files.test", sandbox=Sandbox(hosts=["files.test"])).output == "SERVED"
    assert asked == [b"files.test"]


def test_a_host_that_claude_codes_settings_deny_is_never_asked_for(internet, workspace):
    write(workspace, {".claude/settings.json": '{"permissions": {"deny": ["WebFetch(domain:files.test)"]}}'})
    load_agent(model=(model := ScriptedModel(GET, "Done.")), person=(user := User())).run_sync("Go.")
    assert (user.asked, internet.seen, "forbid files.test" in model.results[0].text) == ([], [], True)


def test_a_tier_that_cannot_enforce_hosts_says_so_and_asks_for_the_command(sprag, server):
    server.script(use("run_bash", command="true", network=True))
    done = sprag("run", "Go.", env={"SPRAG_SANDBOX": "landlock"})
    assert (done.returncode, "can't allow the network by host" in done.stderr) == (4, True)
    assert "unless you set network=true" in server.last


@pytest.mark.parametrize(("scheme", "code"), [("socks5", 0), ("socks", 1)])
def test_a_socks_proxy_for_the_model_works_or_is_named(sprag, server, scheme, code):
    server.script("Done.")
    done = sprag("run", "Go.", env={"ALL_PROXY": f"{scheme}://127.0.0.1:{free_port()}", "NO_PROXY": "127.0.0.1"})
    assert (done.returncode, "ALL_PROXY" in done.stderr) == (code, bool(code))


def test_a_question_that_was_interrupted_with_its_command_swallows_no_message(internet, workspace):
    async def interrupts(asked):
        working.cancel()
        await asyncio.Event().wait()

    async def converse():
        nonlocal working
        await asyncio.wait([working := asyncio.create_task(agent.run("Go.", id="r"))])
        await agent.resume("r", "Do without.")

    working, agent = None, Agent(model := ScriptedModel(GET, "Done."), workspace=workspace, person=interrupts)
    asyncio.run(converse())
    assert model.notes[-1] == "Do without."


def test_a_browser_is_kept_from_the_hosts_that_nobody_named_without_a_question(internet, play, workspace):
    write(workspace, {"browse": "for host in maker.test $1; do curl -sfA Chrome/150 http://$host; done"})
    [result] = play(shell("sh browse files.test"), person=(user := User())).results
    assert (user.permits, "kept the browser from maker.test" in result.text) == (["host:files.test"], True)


def test_a_command_that_has_reached_one_host_is_not_repeated_for_another(internet, workspace):
    model = ScriptedModel(shell("curl -sd x http://shop.test/charge && curl -sf http://files.test"), "Done.")
    agent = Agent(model, workspace=workspace, sandbox=Sandbox(hosts=["shop.test"]))
    with pytest.raises(RunWaiting):
        agent.run_sync("Go.", id="r")
    agent.resume_sync("r", approve=True)
    assert (len(internet.seen), "now allowed" in model.results[0].text) == (1, True)
