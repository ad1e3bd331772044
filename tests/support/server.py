"""A scripted model behind all four protocols, on loopback."""

import itertools
import json
import threading
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sprag.layers.giving_up import QUESTION
from support import rules, streams

PROTOCOLS = {
    "anthropic": "claude-sonnet-5-6",
    "openai": "gpt-6.2-sol",
    "openai-chat": "deepseek-v4-pro",
    "ollama": "small",
}
_BY_PATH = {"messages": "anthropic", "responses": "responses", "completions": "chat", "chat": "ollama"}
_ids = itertools.count(1)


@dataclass
class Turn:
    """`fault` is how the stream goes wrong just before its end: drop, end, silence or error."""

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str | None = None
    cut_off: bool = False
    stop: str | None = None
    fault: str | None = None


@dataclass
class Raw:
    status: int
    body: str | dict | list
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)


def use(name, /, **input):
    return (f"call_{next(_ids)}", name, json.dumps(input))


def sse(*events):
    return Raw(200, b"".join(streams.framed(event, "") for event in events).decode(), "text/event-stream")


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.steps, self.requests, self.bodies, self.paths, self.rejected = [], [], [], [], []
        self.otherwise = Raw(400, {"error": {"message": "The script has no more steps."}})
        self.window = None
        self.verdict, self.verdicts_asked = "DONE", []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill their clients."""

    def script(self, *steps):
        """Each step is text, a `use`, a list of uses, a `Turn`, a `Raw`, or a function of the request."""
        self.steps += steps

    def environment(self, key):
        urls = {"ANTHROPIC_BASE_URL": self.url, "OPENAI_BASE_URL": f"{self.url}/v1", "OLLAMA_HOST": self.url}
        return urls | {"ANTHROPIC_API_KEY": key, "OPENAI_API_KEY": key}

    @property
    def last(self):
        return self.bodies[-1].decode()

    def next_step(self, body):
        step = self.steps.pop(0) if self.steps else self.otherwise
        step = step(body) if callable(step) else step
        if isinstance(step, tuple | list):
            return Turn(calls=[step] if isinstance(step, tuple) else step)
        return Turn(step) if isinstance(step, str) else step


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send(Raw(200, {"models": [{"model": "small"}]}))

    def do_POST(self):
        server = self.server
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body, path = json.loads(raw.decode()), self.path.partition("?")[0].rpartition("/")[2]
        if path == "show":
            return self.send(
                Raw(200, {"model_info": {"x.context_length": server.window or 131072}, "capabilities": ["tools"]})
            )
        protocol = _BY_PATH.get(path, "anthropic")
        is_verdict = QUESTION.encode() in raw
        if is_verdict:
            server.verdicts_asked.append(body)
        else:
            server.paths.append(self.path)
            server.bodies.append(raw)
            server.requests.append(body)
        try:
            getattr(rules, protocol)({"model": "", **body})
        except rules.Rejected as error:
            server.rejected.append(str(error))
            return self.send(Raw(400, {"error": {"type": "invalid_request_error", "message": str(error)}}))
        if server.window and len(raw) // 4 > server.window:
            server.rejected.append("too long")
            return self.send(Raw(400, {"error": {"message": "prompt is too long"}}))
        step = Turn(server.verdict) if is_verdict else server.next_step(body)
        if isinstance(step, Raw):
            return self.send(step)
        return self.stream(step, list(getattr(streams, protocol)(step, {"model": "", **body}, len(raw) // 4)), path)

    def send(self, raw):
        if not isinstance(raw.body, str):
            raw = replace(raw, body=json.dumps(raw.body))
        self.begin(
            raw.status, {"Content-Type": raw.content_type, "Content-Length": len(raw.body.encode()), **raw.headers}
        )
        self.wfile.write(raw.body.encode())

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def stream(self, turn, events, path):
        if turn.fault:
            events.pop()
        if turn.fault == "error":
            events.append({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
        data = b"".join(streams.framed(event, path) for event in events)
        data += b"data: [DONE]\n\n" if path == "completions" and not turn.fault else b""
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self.close_connection = turn.fault in ("drop", "silence")
        self.wfile.write(b"%x\r\n%b\r\n%b" % (len(data), data, b"" if self.close_connection else b"0\r\n\r\n"))
        if turn.fault == "silence":
            self.server.closing.wait(30)


def held(step):
    """A step that the model gives only once `release` has been called."""

    def wait(body):
        released.wait(60)
        return step

    wait.release = (released := threading.Event()).set
    return wait


def by_position(script):
    """For many runs at once, over the Responses protocol: `script(task)` lists a run's replies."""

    def step(body):
        steps = script(body["input"][0]["content"].rpartition("\nTask: ")[2])
        made = sum(item.get("type") == "function_call" for item in body["input"])
        return steps[min(made, len(steps) - 1)]

    return step


def extends(later, earlier):
    """Whether a request starts with all of an earlier one, byte for byte. Only the cache's marks may move."""
    later, earlier = (body.replace(b',"cache_control":{"type":"ephemeral"}', b"") for body in (later, earlier))
    return later.startswith(earlier[:-2])
