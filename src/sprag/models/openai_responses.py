"""OpenAI's Responses API, with nothing stored on the server."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from sprag.core.messages import Call, Reply, Request
from sprag.media import PDF
from sprag.models.adapter import Answers, Assembler, File, Json, dump
from sprag.models.failures import ended_early, from_body, refusal, thrown_away, unknown_stop
from sprag.models.openai_common import OpenAIAdapter, call_id, function, read_usage, result_text


class _Assembler(Assembler):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__(on_text)
        self.items: list[Json] = []
        self.response: Json | None = None

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self.on_text(event["delta"])
            case "response.output_item.done":
                self.items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.response = event["response"]
                self.usage = read_usage(event["response"].get("usage") or {}, "input_tokens", "output_tokens")
            case "error":
                raise from_body(event)

    def finish(self) -> Reply:
        if self.response is None:
            raise ended_early()
        cut_off = _was_cut_off(self.response)
        listed = self.response.get("output") or []
        items = listed if len(listed) > len(self.items) else self.items
        parts = [part for item in items if item["type"] == "message" for part in item.get("content") or []]
        if refusals := [part["refusal"] for part in parts if part["type"] == "refusal"]:
            raise refusal(" ".join(refusals))
        asked = [item for item in items if item["type"] == "function_call"]
        return Reply(
            "".join(part.get("text") or "" for part in parts),
            tuple(Call.parse(item.get("call_id") or "", item["name"], item.get("arguments") or "") for item in asked),
            "cut_off" if cut_off or any(item.get("status") == "incomplete" for item in asked) else _stop(items),
            native={"openai": [item | {"arguments": ""} if item in asked else item for item in items]},
        )


def _stop(items: list[Json]) -> Any:
    """How the reply stopped. One that ends with commentary is paused, and not the final answer."""
    return "paused" if items and items[-1].get("phase") == "commentary" else "finished"


def _was_cut_off(response: Json) -> bool:
    status = response.get("status")
    reason = (response.get("incomplete_details") or {}).get("reason") if status == "incomplete" else status
    if status == "failed":
        raise from_body(response.get("error") or "The response failed.")
    if reason == "content_filter":
        raise refusal("content_filter")
    if reason == "reasoning_deadline_exceeded":
        raise thrown_away(reason)
    if reason not in ("completed", "max_output_tokens"):
        raise unknown_stop(reason or status)
    return status == "incomplete"


class OpenAI(OpenAIAdapter):
    protocol = "openai"
    assembler = _Assembler

    def stream(self, client: Any, body: bytes) -> AsyncGenerator[Json, None]:
        from openai import AsyncStream

        return self.post(client, "/responses", body, AsyncStream[object], _as_events)

    async def body(self, request: Request) -> bytes:
        tools = [{"type": "function", **function(tool), "strict": False} for tool in request.tools]
        schema = self.enforced_schema(request)
        fields = {
            "store": False,
            "prompt_cache_key": self.cache_key(request),
            "reasoning": {"effort": self.effort} if self.effort else None,
            "text": {"format": {"type": "json_schema", **schema}} if schema else None,
            "instructions": request.system or None,
            "tools": tools or None,
        }
        return self.envelope(fields, "input", self.encoded(request))

    def encode_reply(self, reply: Reply) -> list[Json]:
        plain = [{"role": "assistant", "content": reply.text}, *({"type": "function_call"} for _ in reply.calls)]
        calls = iter(reply.calls)
        items: list[Json] = []
        for item in reply.native.get("openai", plain):
            if item.get("type") == "function_call" and (call := next(calls, None)):
                items.append(
                    item | {"call_id": call_id(call), "name": call.name, "arguments": dump(call.input).decode()}
                )
            elif item.get("type") != "function_call" and (item.get("role") != "assistant" or reply.text.strip()):
                items.append(item)
            else:
                _drop_trailing_reasoning(items)
        _drop_trailing_reasoning(items)
        return items

    def encode_note(self, text: str, files: Sequence[File]) -> Json:
        return {"role": "user", "content": _content(text, files)}

    def encode_results(self, answers: Answers) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": call_id(call), "output": _content(result_text(result), files)}
            for call, result, files in answers
        ]


def _drop_trailing_reasoning(items: list[Json]) -> None:
    """Drop reasoning at the end, which the API refuses without the item that followed it."""
    while items and items[-1].get("type") == "reasoning":
        items.pop()


def _as_events(response: Json) -> list[Json]:
    return [{"type": "response.completed", "response": response}]


def _content(text: str, files: Sequence[File]) -> str | list[Json]:
    parts: list[Json] = [{"type": "input_text", "text": text}]
    for file in files:
        if file.media_type == PDF:
            parts.append({"type": "input_file", "filename": "document.pdf", "file_data": file.url})
        else:
            parts.append({"type": "input_image", "image_url": file.url, "detail": "high"})
    return parts if files else text
