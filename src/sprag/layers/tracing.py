"""OpenTelemetry spans in the GenAI conventions: one for each run, model call and tool call."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from sprag.core.layer import Layer, NextModel, NextRun, NextTool
from sprag.core.messages import Call, Message, Note, Reply, Request, ToolResult
from sprag.core.run import Run, Setup

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@dataclass(frozen=True)
class Tracing(Layer):
    """Off unless given a provider, or the program has set one up, or an OTLP endpoint is in the environment.

    Prompts, arguments and results are left out of the spans unless `content` or its usual variable asks for them.
    """

    provider: "TracerProvider | None" = None
    content: bool = False

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        provider = self.provider or _configured_provider(run)
        if provider is None:
            return await next(run, setup)
        content = self.content or os.environ.get(_CONTENT, "").lower() in ("true", "span_only", "span_and_event")
        spans = _Spans(provider.get_tracer("sprag"), content)
        # Innermost, so that each attempt and each summary gets a span of its own.
        layers = (*(layer for layer in setup.layers if not isinstance(layer, _Spans)), spans)
        attributes = {"gen_ai.agent.name": setup.name or "sprag", **_model_attributes(setup.model.name)}
        with spans.span(run, "invoke_agent", setup.name or "sprag", attributes):
            return await next(run, replace(setup, layers=layers))


@dataclass(frozen=True)
class _Spans(Layer):
    inherited = True
    tracer: "Tracer"
    content: bool

    @contextmanager
    def span(self, run: Run, operation: str, subject: str, attributes: Mapping[str, str]) -> Iterator["Span"]:
        from opentelemetry.trace import SpanKind

        # An exception's message may quote content, so only its type is recorded.
        with self.tracer.start_as_current_span(
            f"{operation} {subject}",
            kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes={"gen_ai.operation.name": operation, "gen_ai.conversation.id": run.id, **attributes},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                _fail(span, type(error).__name__)
                raise

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        attributes = _model_attributes(request.model.name)
        with self.span(run, "chat", attributes["gen_ai.request.model"], attributes) as span:
            reply = await next(run, request)
            reason = "length" if reply.stop == "cut_off" else "tool_call" if reply.calls else "stop"
            span.set_attributes(
                {
                    "gen_ai.response.finish_reasons": [reason],
                    "gen_ai.usage.input_tokens": reply.usage.input_tokens,
                    "gen_ai.usage.output_tokens": reply.usage.output_tokens,
                    "gen_ai.usage.cache_read.input_tokens": reply.usage.cache_read_tokens,
                    "gen_ai.usage.cache_creation.input_tokens": reply.usage.cache_write_tokens,
                }
            )
            if self.content:
                _set(run, span, "gen_ai.system_instructions", [{"type": "text", "content": request.system}])
                _set(run, span, "gen_ai.input.messages", [_message(message) for message in request.messages])
                _set(run, span, "gen_ai.output.messages", [_message(reply) | {"finish_reason": reason}])
            return reply

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        attributes = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        with self.span(run, "execute_tool", call.name, attributes) as span:
            result = await next(run, call)
            if result.is_error:
                _fail(span, "ToolError")
            if self.content:
                _set(run, span, "gen_ai.tool.call.arguments", call.input)
                _set(run, span, "gen_ai.tool.call.result", run.mask(result.text)[:50_000])
            return result


def _fail(span: "Span", kind: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _set(run: Run, span: "Span", name: str, value: Any) -> None:
    span.set_attribute(name, run.mask(json.dumps(value, ensure_ascii=False)))


def _model_attributes(name: str) -> dict[str, str]:
    protocol, _, model = name.partition(":")
    return {"gen_ai.provider.name": protocol.removesuffix("-chat"), "gen_ai.request.model": model or protocol}


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, Note):
        return {"role": "user", "parts": [{"type": "text", "content": message.whole}]}
    if isinstance(message, Reply):
        calls = [
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.input} for call in message.calls
        ]
        text = [{"type": "text", "content": message.text}] if message.text else []
        return {"role": "assistant", "parts": [*text, *calls]}
    parts = [{"type": "tool_call_response", "id": call.id, "response": result.text} for call, result in message.answers]
    return {"role": "tool", "parts": parts}


def _configured_provider(run: Run) -> "TracerProvider | None":
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if trace := sys.modules.get("opentelemetry.trace"):
        provider: TracerProvider = trace.get_tracer_provider()
        if not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return provider
    if not any(map(os.environ.get, _ENDPOINTS)):
        return None
    try:
        return _exporting_provider()
    except ImportError:
        run.notify("An OTLP endpoint is set, but tracing needs Sprag's `otel` extra, which is not installed.")
        return None


@cache
def _exporting_provider() -> "TracerProvider":
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "sprag")}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
