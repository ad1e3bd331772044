"""Against the OpenTelemetry SDK."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from support import KEY
from support.server import Raw, use

from sprag import Agent, default_layers
from sprag.layers.tracing import Tracing


@pytest.mark.parametrize("content", [False, True])
def test_spans_follow_the_conventions_and_hold_content_only_if_asked(server, workspace, content):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    (workspace / "a").write_text(f"private words {KEY}")
    failure = Raw(529, {"error": {"message": "private words"}})
    server.script(failure, use("delegate", task="private words"), use("read_file", path="a"), "private words", "Done.")
    layers = [Tracing(provider, content), *default_layers()[1:]]
    Agent("anthropic:claude-sonnet-5-6", workspace=workspace, layers=layers).run_sync("private words")

    spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
    position = {span.context.span_id: index for index, span in enumerate(spans)}
    chat = "chat claude-sonnet-5-6"
    assert [(span.name, span.parent and position[span.parent.span_id]) for span in spans] == [
        *[("invoke_agent sprag", None), (chat, 0), (chat, 0), ("execute_tool delegate", 0), ("invoke_agent sprag", 3)],
        *[(chat, 4), ("execute_tool read_file", 4), (chat, 4), (chat, 0)],
    ]
    assert (spans[1].attributes["error.type"], spans[2].attributes["gen_ai.usage.output_tokens"]) == ("ModelError", 10)
    known = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {name for span in spans for name in span.attributes} - known == {"error.type"}
    exported = "".join(span.to_json() for span in spans)
    assert ("private words" in exported, KEY in exported) == (content, False)


def test_it_is_off_unless_configured():
    program = """
import sys, sprag, sprag.testing
sprag.Agent(sprag.testing.ScriptedModel("Hi.")).run_sync("Go.")
print("opentelemetry" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


def test_the_command_exports_to_an_otlp_endpoint(sprag):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        sprag("demo", env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "TMPDIR": "."})
        collector.shutdown()
    assert b"execute_tool write_file" in b"".join(received)
