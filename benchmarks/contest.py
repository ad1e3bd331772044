"""Starts each harness in its own environment, against the tests' scripted server made to send every field."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support import server, streams  # noqa: E402

PEERS = {
    "langchain": ["langchain==1.7.1", "langchain-anthropic==1.9.3", "anthropic==2.25.0"],
    "pydantic_ai": ["pydantic-ai-slim[anthropic]==2.85.0", "anthropic==2.25.0"],
    "openai_agents": ["openai-agents==0.30.0", "openai==3.77.0"],
}
NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


def ours(script, *arguments):
    return [sys.executable, ROOT / f"benchmarks/harnesses/{script}.py", *arguments]


def peer(name):
    folder = ROOT / ".peers" / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PEERS[name]], check=True)
        (folder / "installed").touch()
    return [folder / "bin/python", ROOT / f"benchmarks/harnesses/with_{name}.py"]


@contextmanager
def scripted(answer, **variables):
    """A folder and an environment in which `answer(request, size)` is the model."""
    with server.Server() as running, tempfile.TemporaryDirectory() as folder:
        running.RequestHandlerClass, running.answer = _Handler, answer
        (work := Path(folder, "work")).mkdir()
        places = {"PATH": os.environ["PATH"], "HOME": folder, "SPRAG_HOME": f"{folder}/state"}
        yield work, places | NO_CALLS_HOME | running.environment("sk-scripted-key") | variables


class _Handler(server._Handler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(raw)
        turn = self.server.answer(body, len(raw))
        if isinstance(turn, server.Raw):
            return self.send(turn)
        events, whole = (_responses if "input" in body else _messages)(turn, body, len(raw) // 4)
        return self.stream(turn, events, "") if body.get("stream") else self.send(server.Raw(200, whole))


def _messages(turn, body, tokens):
    start, _, *events = streams.anthropic(turn, body | {"messages": []}, tokens)
    message = start["message"]
    message |= {"id": f"msg_{tokens}", "type": "message", "role": "assistant", "model": body["model"], "content": []}
    content = [{"type": "text", "text": turn.text}] if turn.text else []
    if not body.get("stream"):
        content += [{"type": "tool_use", "id": id, "name": n, "input": json.loads(text)} for id, n, text in turn.calls]
    return [start, *events], message | events[-2]["delta"] | {"content": content}


def _responses(turn, body, tokens):
    events = list(streams.responses(turn, body, tokens))
    output = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    response = events[-1]["response"]
    response |= {"id": f"resp_{tokens}", "object": "response", "model": body["model"], "output": output}
    response["usage"] |= {
        "total_tokens": tokens + 10,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    events[0]["response"] = response | {"status": "in_progress", "output": [], "usage": None}
    return events, response
