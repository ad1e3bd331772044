"""Anthropic's Messages API."""

import json
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Literal

from sprag.core.messages import Call, ModelError, Reply, Request, Usage
from sprag.media import PDF
from sprag.models.adapter import Adapter, Answers, Assembler, File, Json
from sprag.models.cache_marks import marked, with_marks
from sprag.models.failures import ended_early, refusal, thrown_away, unknown_stop
from sprag.models.strict_schemas import strict_schema

_MAX_TOKENS = 32_000
_STOPS: dict[str, Literal["finished", "cut_off", "paused"]] = {
    "end_turn": "finished",
    "stop_sequence": "finished",
    "tool_use": "finished",
    "max_tokens": "cut_off",
    "pause_turn": "paused",
}
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class _Assembler(Assembler):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__(on_text)
        self.blocks: list[Json] = []
        self.pieces: list[defaultdict[str, list[str]]] = []
        self.position: dict[int, int] = {}
        self.counts: dict[str, int] = defaultdict(int)
        self.end: Json = {}
        self.complete = False

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._extend(self.position[event["index"]], event["delta"])
            case "content_block_start":
                self.position[event["index"]] = len(self.blocks)
                self.blocks.append(event["content_block"])
                self.pieces.append(defaultdict(list))
                self.on_text(event["content_block"].get("text") or "")
            case "message_start":
                self._count(event["message"].get("usage"))
            case "message_delta":
                self.end |= event["delta"]
                self._count(event.get("usage"))
            case "message_stop":
                self.complete = True

    def _extend(self, position: int, delta: Json) -> None:
        if name := _DELTA_FIELDS.get(delta["type"]):
            self.pieces[position][name].append(delta[name])
            if name == "text":
                self.on_text(delta[name])
        elif delta["type"] == "citations_delta":
            block = self.blocks[position]
            block["citations"] = [*(block.get("citations") or []), delta["citation"]]

    def _count(self, usage: Json | None) -> None:
        # These are running totals, and the input count leaves out the cache.
        self.counts.update({name: count for name, count in (usage or {}).items() if isinstance(count, int)})
        read, written = self.counts["cache_read_input_tokens"], self.counts["cache_creation_input_tokens"]
        self.usage = Usage(self.counts["input_tokens"] + read + written, self.counts["output_tokens"], read, written)

    def finish(self) -> Reply:
        stop = self._stop()
        calls = []
        for block, pieces in zip(self.blocks, self.pieces, strict=True):
            arguments = "".join(pieces.pop("partial_json", [])) or json.dumps(block.get("input"))
            block.update({name: (block.get(name) or "") + "".join(parts) for name, parts in pieces.items()})
            if "input" in block or block["type"] == "tool_use":
                call = Call.parse(block.get("id") or "", block.get("name") or "", arguments)
                block["input"] = call.input
                if block["type"] == "tool_use":
                    block["input"] = {}
                    calls.append(call)
        text = "".join(block["text"] for block in self.blocks if block["type"] == "text")
        return Reply(text, tuple(calls), stop, native={"anthropic": self.blocks})

    def _stop(self) -> Literal["finished", "cut_off", "paused"]:
        reason = self.end.get("stop_reason")
        if not self.complete:
            raise ended_early()
        if reason == "refusal":
            details = self.end.get("stop_details") or {}
            raise refusal(details.get("explanation") or details.get("category"))
        if reason == "model_context_window_exceeded":
            raise ModelError("The model's window filled up in mid-reply (model_context_window_exceeded).", "overflow")
        if reason in ("schema_enforcement_failed", "server_timeout"):
            raise thrown_away(reason)
        if reason not in _STOPS:
            raise unknown_stop(reason)
        return _STOPS[reason]


class Anthropic(Adapter):
    protocol = "anthropic"
    assembler = _Assembler
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    url_variable = "ANTHROPIC_BASE_URL"

    def new_client(self) -> Any:
        from anthropic import AsyncAnthropic

        # The SDK insists on a key, which a local server doesn't need.
        return AsyncAnthropic(max_retries=0) if any(self.keys) else AsyncAnthropic(max_retries=0, api_key="none")

    def stream(self, client: Any, body: bytes) -> AsyncGenerator[Json, None]:
        from anthropic import AsyncStream

        return self.post(client, "/v1/messages", body, AsyncStream[object], _as_events)

    def enforced_schema(self, request: Request) -> Json | None:
        return strict_schema(request.answer_schema) if request.answer_schema and "claude" in self.model else None

    async def body(self, request: Request) -> bytes:
        output: Json = {}
        if self.effort:
            output["effort"] = "low" if self.effort in ("none", "minimal") else self.effort
        if schema := self.enforced_schema(request):
            output["format"] = {"type": "json_schema", "schema": schema}
        fields = {
            "max_tokens": min(_MAX_TOKENS, self.context_window // 5) if self.context_window else _MAX_TOKENS,
            "output_config": output or None,
            "tools": [vars(tool) for tool in request.tools] or None,
            "system": marked(request.system) if request.system else None,
        }
        return self.envelope(fields, "messages", with_marks(self.encoded(request), request.messages))

    def encode_note(self, text: str, files: Sequence[File]) -> Json:
        return {"role": "user", "content": _content(text, files)}

    def encode_reply(self, reply: Reply) -> list[Json]:
        blocks = _blocks(reply)
        says_something = any("thinking" not in block["type"] for block in blocks)
        return [{"role": "assistant", "content": blocks}] if says_something else []

    def encode_results(self, answers: Answers) -> list[Json]:
        blocks = []
        for call, result, files in answers:
            block: Json = {"type": "tool_result", "tool_use_id": _id(call), "content": result.text}
            if files:  # The API refuses a result that is marked as an error and holds more than text.
                block["content"] = _content(f"Error: {result.text}" if result.is_error else result.text, files)
            elif result.is_error:
                block["is_error"] = True
            blocks.append(block)
        return [{"role": "user", "content": blocks}]


def _content(text: str, files: Sequence[File]) -> list[Json]:
    blocks: list[Json] = [{"type": "text", "text": text}]
    for file in files:
        source = {"type": "base64", "media_type": file.media_type, "data": file.base64}
        blocks.append({"type": "document" if file.media_type == PDF else "image", "source": source})
    return blocks


def _blocks(reply: Reply) -> list[Json]:
    """The blocks as they came, less those that the API refuses: blank text, and thinking cut off unsigned."""
    plain = [{"type": "text", "text": reply.text}, *({"type": "tool_use"} for _ in reply.calls)]
    calls = iter(reply.calls)
    blocks = []
    for block in reply.native.get("anthropic", plain):
        match block["type"]:
            case "tool_use" if call := next(calls, None):
                blocks.append(block | {"id": _id(call), "name": call.name, "input": call.input})
            case "text" if block["text"].strip():
                blocks.append(block)
            case "thinking" if block.get("signature"):
                blocks.append(block)
            case other if other not in ("tool_use", "text", "thinking"):
                blocks.append(block)
    return blocks


def _id(call: Call) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.id)


def _as_events(message: Json) -> list[Json]:
    starts = [{"type": "content_block_start", "index": 0, "content_block": block} for block in message["content"]]
    return [*starts, {"type": "message_delta", "delta": message, "usage": message["usage"]}, {"type": "message_stop"}]
