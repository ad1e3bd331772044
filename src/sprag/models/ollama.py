"""Ollama's own API, the only one of its four that can set the window and forbid silent truncation."""

import json
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from typing import Any

from sprag.core.messages import Call, ModelError, Reply, Request, Usage
from sprag.media import PDF, pictures_of_pages, text_of_pages
from sprag.models.adapter import Adapter, Answers, Assembler, File, Json, dump
from sprag.models.failures import ended_early, unknown_stop
from sprag.models.openai_common import function, result_text
from sprag.models.strict_schemas import strict_schema
from sprag.util.schemas import inlined
from sprag.util.text import Secrets

# A model's full window can take more memory than the machine has.
_DEFAULT_WINDOW = 32_768
_MOST_BYTES_A_TOKEN = 6
_IMAGES = re.compile(rb',"images":\[[^]]*\]')
# Lines of a Modelfile that make every reply the same, and Ollama's defaults for them.
_FIXED = {"temperature": r"^temperature\s+0(\.0*)?$", "top_k": r"^top_k\s+1$", "seed": r"^seed\s"}
_SAMPLED = {"temperature": 0.8, "top_k": 40, "seed": -1}
_THINKING: Json = {"none": False, "minimal": "low", "low": "low", "medium": "medium"}


class _Assembler(Assembler):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__(on_text)
        self.text: list[str] = []
        self.thinking: list[str] = []
        self.calls: list[Call] = []
        self.end: Json | None = None

    def take(self, event: Json) -> None:
        message = event.get("message") or {}
        self.text.append(message.get("content") or "")
        self.thinking.append(message.get("thinking") or "")
        self.on_text(self.text[-1])
        for call in message.get("tool_calls") or []:
            arguments = call["function"].get("arguments")
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            self.calls.append(Call.parse(call.get("id") or "", call["function"].get("name") or "", text))
        if event.get("done"):
            self.end = event
            self.usage = Usage(event.get("prompt_eval_count") or 0, event.get("eval_count") or 0)

    def finish(self) -> Reply:
        if self.end is None:
            raise ended_early()
        if (reason := self.end.get("done_reason", "stop")) not in ("stop", "length"):
            raise unknown_stop(reason)
        native = {"ollama": {"thinking": "".join(self.thinking)}} if any(self.thinking) else {}
        stop: Any = "cut_off" if reason == "length" else "finished"
        return Reply("".join(self.text), tuple(self.calls), stop, native=native, is_portable=True)


class Ollama(Adapter):
    protocol = "ollama"
    assembler = _Assembler
    key_variables = ("OLLAMA_API_KEY",)
    url_variable = "OLLAMA_HOST"
    is_local = True  # A hosted model of the same name says nothing about this one's price.
    _window: int | None = None
    _parameters = ""
    _sampling = False

    def check(self) -> None:
        """Ollama needs no key, and has an address by default."""

    def sample(self) -> None:
        super().sample()
        self._sampling = True

    def new_client(self) -> Any:
        from ollama import AsyncClient

        return AsyncClient(timeout=self.silence)

    async def window(self) -> int:
        """What was asked for, else what the Modelfile sets, and never more than the model has."""
        from ollama import ResponseError

        if self._window is None:
            try:
                async with self.connection() as client:
                    shown = await client.show(self.model)
            except (ResponseError, ConnectionError):
                return self.context_window or _DEFAULT_WINDOW
            self._parameters = shown.parameters or ""
            limits = [size for key, size in (shown.modelinfo or {}).items() if key.endswith(".context_length")]
            configured = re.search(r"^num_ctx\s+(\d+)", self._parameters, re.MULTILINE)
            wanted = self.context_window or (int(configured[1]) if configured else _DEFAULT_WINDOW)
            self._window = min([wanted, *limits[:1]])
        return self._window

    async def stream(self, client: Any, body: bytes) -> AsyncGenerator[Json, None]:
        # The SDK's chat() can't send `truncate`, and strips nested schemas from tools.
        async for event in await client._request(dict, "POST", "/api/chat", content=body, stream=True):
            yield event

    def enforced_schema(self, request: Request) -> Json | None:
        """With a format, Ollama's models call no tool."""
        return strict_schema(request.answer_schema) if request.answer_schema and not request.tools else None

    async def body(self, request: Request) -> bytes:
        window = await self.window()
        system = dump({"role": "system", "content": request.system}) if request.system else b""
        # The server drops a $ref, and with it all that the model should know of a nested argument.
        tools = [replace(tool, input_schema=inlined(tool.input_schema)) for tool in request.tools]
        fields = {
            "truncate": False,
            "shift": False,
            "think": _THINKING.get(self.effort, "high") if self.effort else None,
            "format": self.enforced_schema(request),
            "tools": [{"type": "function", "function": function(tool)} for tool in tools] or None,
        }
        fixed = [name for name, line in _FIXED.items() if self._sampling and re.search(line, self._parameters, re.M)]
        options = {
            "num_predict": window // 4,
            **{name: _SAMPLED[name] for name in fixed},
            **self.params.get("options", {}),
            "num_ctx": window,
        }
        body = self.envelope(fields, "messages", [system, *self.encoded(request)], options=options)
        # Servers that don't know `truncate` would drop the oldest messages and say nothing.
        if len(body) > (room := window * _MOST_BYTES_A_TOKEN) and len(_IMAGES.sub(b"", body)) > room:
            raise ModelError(f"The conversation doesn't fit the window of {window:,} tokens.", "overflow")
        return body

    def encode_reply(self, reply: Reply) -> list[Json]:
        calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in reply.calls]
        message = {"role": "assistant", "content": reply.text, **reply.native.get("ollama", {})}
        if calls:
            return [message | {"tool_calls": calls}]
        return [message] if reply.text.strip() else []

    def encode_note(self, text: str, files: Sequence[File]) -> Json:
        """Ollama takes no PDF, so one goes as its text and a picture of each page."""
        images = []
        for file in files:
            if file.media_type == PDF:
                text += f"\n\nThe text of the PDF:\n{Secrets().mask(text_of_pages(file.data))}"
                images += [File("image/jpeg", page).base64 for page in pictures_of_pages(file.data)]
            else:
                images.append(file.base64)
        return {"role": "user", "content": text} | ({"images": images} if images else {})

    def encode_results(self, answers: Answers) -> list[Json]:
        results = [
            {"role": "tool", "tool_name": call.name, "tool_call_id": call.id, "content": result_text(result)}
            for call, result, _ in answers
        ]
        return [*results, *self.files_apart(answers)]


def installed_model() -> str | None:
    """The newest model that can call tools, if Ollama is running."""
    import httpx
    from ollama import Client, ResponseError

    try:
        with Client(timeout=2) as client:
            names = [listed.model for listed in client.list().models if listed.model]
            return next((name for name in names if "tools" in (client.show(name).capabilities or ["tools"])), None)
    except (ConnectionError, ResponseError, httpx.HTTPError, ValueError):
        return None
