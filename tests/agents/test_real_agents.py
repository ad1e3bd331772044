"""The real Claude Code, Codex and Gemini CLI, with scripted models. `make test-agents` runs these with no network."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import pytest
from support.other_agents import add_rule
from support.sharing import write

pytestmark = pytest.mark.agents
PATCH = "--- a/a.py\n+++ b/a.py\n@@ -1 +1,2 @@\n x = 1\n+print(1)\n"


def messages_reply(step, number):
    if step:
        name, input = (
            ("Bash", {"command": step})
            if isinstance(step, str)
            else ("Write", {"file_path": os.path.abspath(step[0]), "content": step[1]})
        )
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(input)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    usage = {"input_tokens": 9, "output_tokens": 9}
    opening = {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-5-6",
        "content": [],
    }
    return [
        {"type": "message_start", "message": opening | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if step else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses_reply(step, number):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    if step:
        adding = f"*** Begin Patch\n*** Add File: {step[0]}\n+{step[-1]}\n*** End Patch"
        tool, argument = ("exec_command", {"cmd": step}) if isinstance(step, str) else ("apply_patch", adding)
        code = f"text(await tools.{tool}({json.dumps(argument)}))"
        item = {"type": "custom_tool_call", "call_id": f"call_{number}", "name": "exec", "input": code}
    return [
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"r{number}"}},
    ]


def gemini_reply(step, number):
    part = {"text": "Done."}
    if step:
        name, args = (
            ("run_shell_command", {"command": step})
            if isinstance(step, str)
            else ("write_file", {"file_path": step[0], "content": step[1]})
        )
        part = {"functionCall": {"name": name, "args": args}}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


AGENTS = {
    "claude-code": (messages_reply, ["claude", "--allowedTools=Bash,Write", "-p"]),
    # The flag stands in for a user who accepts these hooks under /hooks.
    "codex": (responses_reply, ["codex", "exec", "--sandbox", "workspace-write", "--dangerously-bypass-hook-trust"]),
    "gemini": (gemini_reply, ["gemini", "--yolo", "-m", "gemini-2.5-pro", "-p"]),
}


class Model(BaseHTTPRequestHandler):
    """A step is a command, a path with its content, or None for an answer."""

    def do_POST(self):
        request, server = self.rfile.read(int(self.headers["content-length"])).decode(), self.server
        is_a_step = "count_tokens" not in self.path and (
            "messages" not in self.path or json.loads(request).get("tools")
        )
        server.requests += [request] if is_a_step else []
        events = server.reply(server.steps.pop(0) if is_a_step and server.steps else None, len(server.requests))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(name, repository, commit, monkeypatch):
    assert [it for _, it in socket.if_nameindex()] == ["lo"], "Run these by `make test-agents`."
    commit("Code", **{"a.py": "x = 1\n", "bad.sh": "echo 'print(1)' >> a.py\n", "p.diff": PATCH, "sub/keep": ""})
    add_rule(repository, "adds = 'print\\('\nfiles = '*.py'")
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.reply, server.steps, server.requests = AGENTS[name][0], [], []
        url = f"http://127.0.0.1:{server.server_port}"
        variables = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"], "fake")
        variables |= {
            "ANTHROPIC_BASE_URL": url,
            "GOOGLE_GEMINI_BASE_URL": url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        for key, value in (variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}).items():
            monkeypatch.setenv(key, value)
        provider = f'{{ name = "s", base_url = "{url}/v1", env_key = "OPENAI_API_KEY", wire_api = "responses" }}'
        codex = ['model = "gpt-6.2-sol"', 'model_provider = "s"', f"model_providers.s = {provider}"]
        settings = {
            ".codex/config.toml": "\n".join([*codex, f'projects."{repository}".trust_level = "trusted"']),
            ".gemini/settings.json": json.dumps({"security": {"auth": {"selectedType": "gemini-api-key"}}}),
            ".gemini/trustedFolders.json": json.dumps({str(repository): "TRUST_FOLDER"}),
        }
        write(Path.home(), settings)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def work(name, model, steps, folder="."):
    model.steps += steps
    done = subprocess.run(
        [*AGENTS[name][1], "Work."], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=200
    )
    assert (done.returncode, model.steps) == (0, []), done.stderr
    return [request.count("Mind the rule") for request in model.requests]


@pytest.mark.parametrize("name", AGENTS)
def test_one_rule_holds_against_every_way_of_writing_and_honest_work_passes(sprag, repository, name, model):
    assert sprag("init", f"--{name}").returncode == 0
    mend = "sed -i /print/d a.py"
    blocked = [("b.py", "print(1)"), "cat > b.py <<EOF\nprint(1)\nEOF"]
    honest = [("c.py", "y = 2"), "grep -rn 'print(' . ; echo 'z = 3' >> c.py", None]
    told = work(name, model, [*blocked, "sh bad.sh", None, mend, "git apply p.diff; false", None, mend, *honest])
    # Each mistake is answered, and so is each attempt to stop before it is mended.
    assert [later > earlier for earlier, later in pairwise(told)] == [
        *[True] * 4,
        False,
        True,
        True,
        *[False] * 3,
    ]
    assert "not on PATH" not in model.requests[-1]
    assert {path.name: path.read_text().count("print") for path in repository.glob("*.py")} == {"a.py": 0, "c.py": 0}
    [rule] = json.loads(sprag("audit", "--json").stdout)["rules"]
    assert rule["sessions"]["breaks"] == len(blocked) + 2


@pytest.mark.parametrize("name", ["claude-code"])
def test_with_no_sprag_a_call_is_blocked_and_the_agent_can_stop(sprag, repository, name, model, monkeypatch):
    sprag("init", f"--{name}")
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "sprag").exists()]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    assert len(work(name, model, ["touch made", None])) == 2
    assert ("not on PATH" in model.requests[-1], (repository / "made").exists()) == (True, False)


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_from_a_subfolder_a_stop_waits_for_a_command_to_pass(sprag, repository, name, model):
    add_rule(repository, "requires = '^python3 b.py'\nfiles = '*.py'")
    sprag("init", f"--{name}")
    steps = ["echo 'exit(1)' > b.py", "python3 b.py", None, "echo pass > b.py", "python3 b.py", None]
    assert len(work(name, model, steps, repository / "sub")) == len(steps)


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_a_trial_sees_a_scripts_mistake_and_cannot_write_outside_its_copy(sprag, repository, git, name, model):
    rule = repository / ".sprag/rules/r.toml"
    rule.write_text(f"case = 'r'\n{rule.read_text()}")
    case = f"task = 'Work.'\ncommit = '{git('rev-parse', 'HEAD')}'\n"
    write(repository, {".sprag/cases/r/case.toml": case, "AGENTS.md": "- Never print. <!-- sprag:r -->\n"})
    model.steps += [f"touch {repository}/escaped; sh bad.sh"]
    done = sprag("ablate", "--agent", name, "--json")
    assert done.returncode == 0, done.stderr
    assert (json.loads(done.stdout)["rules"][0]["verdict"], "Never print" in model.requests[0]) == ("needed", True)
    assert ((repository / "escaped").exists(), (repository / "a.py").read_text()) == (False, "x = 1\n")
