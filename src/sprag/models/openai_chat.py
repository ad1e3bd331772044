"""Chat Completions, as spoken by vLLM, llama.cpp, OpenRouter, DeepSeek, Gemini and others."""

import re
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sprag.core.messages import Call, Reply, Request
from sprag.media import PDF
from sprag.models.adapter import Answers, Assembler, File, Json, dump
from sprag.models.cache_marks import marked, with_marks
from sprag.models.failures import ended_early, from_body, is_a_policy, refusal, thrown_away, unknown_stop
from sprag.models.openai_common import OpenAIAdapter, call_id, function, read_usage, result_text

_FINISHED = {"stop", "tool_calls", "function_call", "eos", "end_turn"}
_CUT_OFF = {"length", "model_length", "max_tokens"}
_WORTH_REPEATING = re.compile(
    r"(\w+_)?error|insufficient_system_resource|.*(malformed|unexpected)_\w+_call", re.IGNORECASE
)
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


@dataclass
class _Fragments:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)

    def call(self) -> Call:
        return Call.parse(self.id, self.name, "".join(self.arguments))

    def is_followed_by(self, id: str, name: str, arguments: str) -> bool:
        """Whether a fragment at the same index opens another call. Some servers repeat the id and name of one."""
        if id and self.id and id != self.id:
            return bool(name)
        if not name or not self.name:
            return False
        whole = any(self.arguments) and self.call().problem is None
        return name != self.name or (whole and arguments.lstrip().startswith("{"))


class _Assembler(Assembler):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__(on_text)
        self.pieces: dict[str, list[str]] = {}
        self.native: Json = {}
        self.calls: list[_Fragments] = []
        self.at_index: dict[int | None, _Fragments] = {}
        self.reason: str | None = None
        self.cost: float | None = None
        self.ends_with_usage = False

    def take(self, event: Json) -> None:
        if event.get("error"):
            raise from_body(event)
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self.usage = read_usage(usage, "prompt_tokens", "completion_tokens")
            self.cost = usage["cost"] if isinstance(usage.get("cost"), int | float) else None
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta") or choice.get("message") or {}
        self.reason = choice.get("finish_reason") or self.reason
        self.ends_with_usage = bool(usage) and not (delta.get("content") or delta.get("tool_calls"))
        self._take_delta(delta)

    def _take_delta(self, delta: Json) -> None:
        if isinstance(parts := delta.get("content"), list):
            delta["content"] = "".join(part["text"] for part in parts if part.get("type") == "text")
        for name in ("content", "refusal", "reasoning_content", "reasoning"):
            if isinstance(delta.get(name), str):
                self.pieces.setdefault(name, []).append(delta[name])
        self.on_text(delta.get("content") or "")
        if delta.get("extra_content"):
            self.native["extra_content"] = delta["extra_content"]
        for detail in delta.get("reasoning_details") or []:
            _merge_detail(self.native.setdefault("reasoning_details", []), detail)
        for fragment in delta.get("tool_calls") or []:
            self._take_fragment(fragment)

    def _take_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        id, name, arguments = fragment.get("id") or "", function.get("name") or "", function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else dump(arguments).decode()
        call = self.at_index.get(fragment.get("index"))
        if call is None or call.is_followed_by(id, name, arguments):
            call = self.at_index[fragment.get("index")] = _Fragments()
            self.calls.append(call)
        call.id, call.name = call.id or id, call.name or name
        call.arguments.append(arguments)
        if fragment.get("extra_content"):
            call.extra = {"extra_content": fragment["extra_content"]}

    def finish(self) -> Reply:
        texts = {name: "".join(pieces) for name, pieces in self.pieces.items()}
        calls = tuple(fragments.call() for fragments in self.calls)
        if (refused := texts.pop("refusal", "")) or is_a_policy(self.reason or ""):
            raise refusal(refused or self.reason)
        text = texts.pop("content", "")
        self._check_end(text, calls)
        native = {"openai-chat": {"message": texts | self.native, "calls": [call.extra for call in self.calls]}}
        # Claude's and OpenAI's reasoning is bound to its prefix, even when OpenRouter carries it.
        formats = [str(detail.get("format")) for detail in self.native.get("reasoning_details", [])]
        is_portable = not any(re.search("anthropic|openai", name) for name in formats)
        stop: Any = "cut_off" if self.reason in _CUT_OFF else "finished"
        return Reply(text, calls, stop, cost=self.cost, native=native, is_portable=is_portable)

    def _check_end(self, text: str, calls: tuple[Call, ...]) -> None:
        if self.reason is None:
            # Some servers never give a reason. A whole reply and then the closing usage are proof enough of an end.
            if not ((calls or text) and self.ends_with_usage) or any(call.problem for call in calls):
                raise ended_early()
        elif _WORTH_REPEATING.fullmatch(self.reason):
            raise thrown_away(self.reason)
        elif self.reason not in _FINISHED | _CUT_OFF:
            raise unknown_stop(self.reason)


def _merge_detail(details: list[Json], piece: Json) -> None:
    """OpenRouter streams a reasoning block in pieces, and wants it back whole, with its signature."""
    last = details[-1] if details else {}
    if "data" in piece or any(last.get(key) != piece.get(key) for key in ("type", "index")) or not last:
        details.append(dict(piece))
        return
    for key, value in piece.items():
        if value:
            last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value


class OpenAIChat(OpenAIAdapter):
    protocol = "openai-chat"
    assembler = _Assembler

    def stream(self, client: Any, body: bytes) -> AsyncGenerator[Json, None]:
        from openai import AsyncStream

        return self.post(client, "/chat/completions", body, AsyncStream[object], lambda completion: [completion])

    async def body(self, request: Request) -> bytes:
        tools = [{"type": "function", "function": function(tool)} for tool in request.tools]
        schema = self.enforced_schema(request)
        fields = {
            "stream_options": {"include_usage": True},
            "prompt_cache_key": self.cache_key(request),
            "reasoning_effort": self.effort,
            "response_format": {"type": "json_schema", "json_schema": schema} if schema else None,
            "tools": tools or None,
        }
        items, is_claude = self.encoded(request), "claude" in self.model.lower()
        system = {"role": "system", "content": marked(request.system) if is_claude else request.system}
        items = with_marks(items, request.messages) if is_claude else items
        return self.envelope(fields, "messages", [dump(system) if request.system else b"", *items])

    def encode_reply(self, reply: Reply) -> list[Json]:
        if not (reply.text.strip() or reply.calls):
            return []
        message, source = _assistant(reply), f"{self.model} {self.url}".lower()
        # These refuse a call that comes without their reasoning, as one that another model made does.
        if reply.calls and re.search("deepseek|kimi|moonshot", source) and "reasoning" not in message:
            message.setdefault("reasoning_content", "")
        if reply.calls and "gemini" in source and not {"extra_content", "reasoning_details"} & message.keys():
            message["tool_calls"][0].setdefault("extra_content", _NO_SIGNATURE)
        return [message]

    def encode_note(self, text: str, files: Sequence[File]) -> Json:
        return {"role": "user", "content": [{"type": "text", "text": text}, *map(_part, files)] if files else text}

    def encode_results(self, answers: Answers) -> list[Json]:
        results = [
            {"role": "tool", "tool_call_id": call_id(call), "content": result_text(it)} for call, it, _ in answers
        ]
        return [*results, *self.files_apart(answers)]


def _assistant(reply: Reply) -> Json:
    native = reply.native.get("openai-chat", {})
    extras = iter(native.get("calls", []))
    calls = [
        {
            "id": call_id(call),
            "type": "function",
            "function": {"name": call.name, "arguments": dump(call.input).decode()},
            **next(extras, {}),
        }
        for call in reply.calls
    ]
    message = {"role": "assistant", "content": reply.text if reply.text.strip() else None, **native.get("message", {})}
    return message | {"tool_calls": calls} if calls else message


def _part(file: File) -> Json:
    if file.media_type == PDF:
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": file.url}}
    return {"type": "image_url", "image_url": {"url": file.url, "detail": "high"}}
