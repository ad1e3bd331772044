"""What the four adapters share: the client's life, encoding each message once, and finishing a reply."""

import asyncio
import copy
import json
import os
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

from sprag.core.messages import Call, Message, ModelError, Note, Reply, Request, ToolResult, Usage, media_in
from sprag.errors import UsageError
from sprag.models import prices
from sprag.models.failures import from_exception

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# A stream that sends only keep-alives is never silent, so a whole reply has a deadline too.
_LONGEST_REPLY = 3600
# An SDK client scans its whole pool for each request, and makes any past its 1,000th wait.
_REQUESTS_PER_CLIENT = 50
_CHEAPEST = {"claude-": "claude-haiku-5-5", "gpt-6": "gpt-6-luna"}


class File(NamedTuple):
    """An image or a PDF, ready to send."""

    media_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


Answers = Sequence[tuple[Call, ToolResult, Sequence[File]]]


class Assembler(ABC):
    """Builds one reply from raw stream events. The SDKs' own accumulators hide replies that were cut off."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self.on_text = on_text
        self.usage = Usage()

    @abstractmethod
    def take(self, event: Json) -> None: ...

    @abstractmethod
    def finish(self) -> Reply:
        """The reply, or `ModelError` if the stream didn't end with a usable one."""


class Adapter(ABC):
    """A model behind one protocol.

    `client` is a ready async SDK client. `params` go into every request as they are. `silence` is how many seconds a
    stream may send nothing before it counts as dropped. `price` is in dollars per million tokens, of input and of
    output, for a model whose price is unknown. `effort` is how much the model should reason.
    """

    protocol: ClassVar[str]
    assembler: ClassVar[type[Assembler]]
    key_variables: ClassVar[tuple[str, ...]]
    url_variable: ClassVar[str]
    is_local: ClassVar[bool] = False

    def __init__(
        self,
        model: str,
        *,
        client: Any = None,
        context_window: int | None = None,
        params: Mapping[str, Any] | None = None,
        silence: float = 300,
        price: tuple[float, float] | None = None,
        effort: Effort | None = None,
    ) -> None:
        if client is not None and not type(client).__name__.startswith("Async") and hasattr(client, "__enter__"):
            raise UsageError(f"{type(client).__name__} is a synchronous client. Pass its Async counterpart.")
        self.model = model
        self.name = f"{self.protocol}:{model}"
        self.client = client
        self.context_window = context_window
        self.params = dict(params or {})
        self.silence = silence
        self.effort = _checked(effort)
        self._given_price = price
        self._refused_schemas: list[Json] = []
        self._clients: dict[asyncio.AbstractEventLoop, tuple[Counter[Any], AsyncGenerator[None, None]]] = {}

    def encode(self, message: Message, request: Request) -> list[Json]:
        """The message as this protocol's items. It must give the same items every time."""
        if isinstance(message, Reply):
            return self.encode_reply(replace(message, calls=tuple(call.as_asked() for call in message.calls)))
        media = media_in(message)
        blobs = request.load([part.blob for part in media]) if media and request.load else {}

        def files_of(content: Note | ToolResult) -> list[File]:
            return [File(part.media_type, blobs[part.blob]) for part in content.media if part.blob in blobs]

        if isinstance(message, Note):
            return [self.encode_note(message.whole, files_of(message))]
        return self.encode_results([(call.as_asked(), result, files_of(result)) for call, result in message.answers])

    @abstractmethod
    def encode_note(self, text: str, files: Sequence[File]) -> Json: ...

    def files_apart(self, answers: Answers) -> list[Json]:
        """The results' files in a message of the user's, for a protocol whose results hold only text."""
        files = [file for _, _, own in answers for file in own]
        names = " ".join(part.text for _, result, own in answers if own for part in result.media)
        return [self.encode_note(f"The files of the results above: {names}", files)] if files else []

    @abstractmethod
    def encode_reply(self, reply: Reply) -> list[Json]:
        """A reply as this protocol's items. One that says nothing gives none, since providers refuse it."""

    @abstractmethod
    def encode_results(self, answers: Answers) -> list[Json]: ...

    @abstractmethod
    async def body(self, request: Request) -> bytes: ...

    @abstractmethod
    def new_client(self) -> Any:
        """An SDK client with its own retries off."""

    @abstractmethod
    def stream(self, client: Any, body: bytes) -> AsyncGenerator[Json, None]: ...

    @property
    def keys(self) -> list[str]:
        found = [getattr(self.client, name, None) for name in ("api_key", "auth_token", "access_token")]
        return [key for key in (*found, *map(os.environ.get, self.key_variables)) if isinstance(key, str)]

    @property
    def url(self) -> str:
        """The server's address, if it is not the provider's own."""
        return str(getattr(self.client, "base_url", "") or os.environ.get(self.url_variable, ""))

    @cached_property
    def cheaper(self) -> "Adapter | None":
        for family, model in _CHEAPEST.items():
            if self.model.startswith(family) and not re.search("haiku|luna", self.model):
                return type(self)(model, client=self.client, context_window=self.context_window, silence=self.silence)
        return None

    def with_effort(self, effort: Effort) -> Self:
        changed = copy.copy(self)
        changed.effort = _checked(effort)
        return changed

    def enforced_schema(self, request: Request) -> Json | None:
        """The answer's schema in the form that the server can enforce, if it can without harm to tool calls."""
        return None

    def sample(self) -> None:
        """Drop whatever would make every reply the same, so that trials are independent."""
        self.params = _without_determinism(self.params)

    def check(self) -> None:
        """Refuse now what could only fail later."""
        if not (self.client or self.url or any(self.keys)):
            key = self.key_variables[0]
            raise UsageError(f"{self.name} needs a key. Set {key}, or {self.url_variable} for a server.")

    async def window(self) -> int | None:
        return self.context_window or prices.window(self.model, self.url)

    def price(self, usage: Usage) -> float | None:
        if not usage.total_tokens:
            return None
        known = None if self.is_local else prices.cost(self.model, self.url, usage)
        if known is None and self._given_price:
            return (usage.input_tokens * self._given_price[0] + usage.output_tokens * self._given_price[1]) / 1e6
        return known

    @property
    def has_price(self) -> bool:
        """Whether its use can be held to a cost limit. OpenRouter states the cost of each reply."""
        return self.is_local or "openrouter.ai" in self.url or self.price(Usage(1000, 1000)) is not None

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        if request.answer_schema and request.answer_schema not in self._refused_schemas:
            try:
                return await self._reply(request, on_text)
            except ModelError as error:
                if error.kind != "bad_request" or not self.enforced_schema(request):
                    raise
            # Models and gateways differ in the schemas that they take. The prompt holds this one too.
            reply = await self._reply(replace(request, answer_schema=None), on_text)
            self._refused_schemas.append(request.answer_schema)
            return reply
        return await self._reply(replace(request, answer_schema=None), on_text)

    async def _reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        assembler = self.assembler(on_text)
        async with self.connection() as client:
            try:
                body = await self.body(request)
                async with asyncio.timeout(_LONGEST_REPLY), aclosing(self.stream(client, body)) as events:
                    async for event in events:
                        assembler.take(event)
                reply = assembler.finish()
            except Exception as cause:
                error = (
                    cause if isinstance(cause, ModelError) else from_exception(cause, self.url, self.key_variables[0])
                )
                error.args = (f"{self.name}: {error}",)
                if assembler.usage.total_tokens:
                    error.usage, error.cost = assembler.usage, self.price(assembler.usage)
                raise error from None
        cost = self.price(assembler.usage) if reply.cost is None else reply.cost
        return replace(reply, usage=assembler.usage, cost=cost)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Any]:
        """Lend a client. Each event loop has its own, since connections belong to the loop that opened them."""
        if self.client:
            yield self.client
            return
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self._clients[loop] = (Counter(), closer := self._close_with(loop))
            await anext(closer)
        requests = self._clients[loop][0]
        client = next((c for c, count in requests.items() if count < _REQUESTS_PER_CLIENT), None) or self._connect()
        requests[client] += 1
        try:
            yield client
        finally:
            requests[client] -= 1

    def _connect(self) -> Any:
        try:
            return self.new_client()
        except ValueError as error:
            names = [name for name in os.environ if re.fullmatch(r"(?i)(https?|all)_proxy", name)]
            if "proxy" not in str(error).lower():
                raise
            advice = "A proxy's address starts with http://, https:// or socks5://"
            raise ModelError(f"The proxy in {' or '.join(names)} can't be used. {advice}", "auth") from None

    async def _close_with(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        # A loop finishes its suspended generators as it shuts down: the one hook that it offers for this.
        try:
            yield
        finally:
            for client in self._clients.pop(loop)[0]:
                await client.close()

    def encoded(self, request: Request) -> list[bytes]:
        protocol, messages = self.protocol, request.messages
        for message in reversed(messages):
            if protocol not in message.encodings:
                message.encodings[protocol] = dump(self.encode(message, request))[1:-1]
        return [message.encodings[protocol] for message in messages]

    def envelope(self, fields: Json, key: str, items: Iterable[bytes], **fixed: object) -> bytes:
        """The request, with the conversation last, so that each request extends the one before."""
        shared = {
            name: own | self.params[name] for name, own in fields.items() if _are_objects(own, self.params.get(name))
        }
        fields = {"model": self.model, "stream": True, **fields, **self.params, **shared, **fixed}
        head = dump({name: value for name, value in fields.items() if value is not None})
        return b'%b,"%b":[%b]}' % (head[:-1], key.encode(), b",".join(filter(None, items)))

    async def post(
        self, client: Any, path: str, body: bytes, stream_class: Any, whole: Callable[[Json], list[Json]]
    ) -> AsyncGenerator[Json, None]:
        """Send through the SDK's transport and auth. `whole` makes events of a reply that came unstreamed."""
        # Cloud clients rewrite the request, so a client that we didn't make gets it as data.
        payload = {"body": json.loads(body)} if self.client else {"content": body}
        options = {"max_retries": 0, "timeout": self.silence, "headers": {"Content-Type": "application/json"}}
        stream = await client.post(
            path, cast_to=object, stream=True, stream_cls=stream_class, options=options, **payload
        )
        async with stream:
            if stream.response.headers.get("content-type", "").startswith("application/json"):
                for event in whole(json.loads(await stream.response.aread())):
                    yield event
            else:
                async for event in stream:
                    yield event


def _checked(effort: Effort | None) -> Effort | None:
    if effort not in (None, *get_args(Effort)):
        raise UsageError(f"The effort is {effort!r}. Choose from: {', '.join(get_args(Effort))}.")
    return effort


def _are_objects(*values: object) -> bool:
    return all(isinstance(value, dict) for value in values)


def _without_determinism(params: Json) -> Json:
    fixed = {"temperature": 0, "top_p": 0, "top_k": 1}
    kept = {name: value for name, value in params.items() if name != "seed" and fixed.get(name, ...) != value}
    return {name: _without_determinism(value) if name == "options" else value for name, value in kept.items()}


def dump(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
