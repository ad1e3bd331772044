"""A conversation, in a form that belongs to no provider."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, Self

from pydantic import model_serializer, model_validator
from pydantic_core import from_json

from sprag.errors import RunFailed


@dataclass(frozen=True)
class Usage:
    """Token counts. `input_tokens` includes those read from the cache and those written to it."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True)
class Call:
    """The model's request to run a tool. One with a `problem` never runs.

    Only a person can make one `approved`, and only a check can give it `permits` for what the sandbox would refuse.
    If the model named the tool as an argument of another, that one is `via`.
    """

    id: str
    name: str
    input: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    approved: bool = False
    permits: tuple[str, ...] = ()
    via: str = ""

    def as_asked(self) -> Self:
        """The call as the model wrote it."""
        return replace(self, name=self.via, input={"name": self.name, "arguments": self.input}) if self.via else self

    def describe(self) -> str:
        """The call in a line: the tool, and its main argument."""
        if self.name == "todo":
            return self.name
        main = next((self.input[key] for key in ("command", "path", "task", "question") if key in self.input), None)
        return f"{self.name} {main if isinstance(main, str) else json.dumps(self.input, ensure_ascii=False)}"

    @classmethod
    def parse(cls, id: str, name: str, arguments: str) -> Self:
        """Read arguments as they came over the wire. Broken ones are stored as `{}`, which every API takes back."""
        try:
            parsed = from_json(arguments.strip().encode() or b"{}", allow_inf_nan=False)
        except ValueError as error:
            return cls(id, name, problem=f"The arguments are not valid JSON ({error}): {arguments[:200]}")
        if parsed is not None and not isinstance(parsed, dict):
            return cls(id, name, problem=f"The arguments must be a JSON object, not {arguments[:200]}")
        return cls(id, name, parsed or {})


@dataclass(frozen=True)
class Text:
    """A part of a message's content. One that is `model_only` is left out of live progress."""

    text: str
    model_only: bool = False
    type: Literal["text"] = "text"


@dataclass(frozen=True)
class Media:
    """An image or a PDF, whose bytes the journal holds under `blob`. `text` describes it in a few words."""

    text: str
    media_type: str
    blob: str
    size: int
    tokens: int
    type: Literal["media"] = "media"


Part = Text | Media


@dataclass(frozen=True)
class _Content:
    """Content for the model: a list of parts, or a string as short for one part of text."""

    content: str | tuple[Part, ...]

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Text(self.content),) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    @property
    def size(self) -> int:
        """In characters, with four for each token of an image or a PDF."""
        return len(self.text) + sum(4 * part.tokens for part in self.media)

    @model_serializer(mode="wrap")
    def _dump(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """The JSON has all the `text`, for any reader, and under `added` the parts after the first."""
        fields = dump(self)
        content = fields.pop("content")
        return {"text": self.text} | fields | ({} if isinstance(content, str) else {"added": content[1:]})

    @model_validator(mode="before")
    @classmethod
    def _load(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(text := fields.get("text"), str)):
            return fields
        added = fields.get("added", ())
        ending = "".join(part.get("text", "") for part in added)
        in_parts = added and text.endswith(ending)
        return fields | {"content": (Text(text.removesuffix(ending)), *added) if in_parts else text}


@dataclass(frozen=True)
class ToolResult(_Content):
    """The outcome of a call: content for the model, and details for code and screens.

    `changed` holds the paths that it changed, relative to the workspace. `from_user` holds any words of the user's
    in the content, so that compaction keeps them. With a `halt`, the run stops for that reason after this result.
    `needs_approval` says what the sandbox stopped it from destroying, and `wanted` names the permits that it lacked.
    If it `has_reached_out` to some host, it may have had an effect there.
    `seen` is a file that the model now knows, with the hash of its content.
    """

    is_error: bool = False
    changed: tuple[str, ...] = ()
    from_user: str = ""
    exit_code: int | None = None
    denied: bool = False
    halt: str = ""
    needs_approval: str = ""
    wanted: tuple[str, ...] = ()
    has_reached_out: bool = False
    seen: tuple[str, str] | None = None

    @property
    def output(self) -> str:
        """The first part: what the tool itself gave, without what was added to it."""
        return self.parts[0].text

    def with_output(self, text: str) -> Self:
        return replace(self, content=(Text(text), *self.parts[1:]))

    def adding(self, note: str, *, is_error: bool = False, gap: str = "\n\n", model_only: bool = False) -> Self:
        return replace(self, content=(*self.parts, Text(gap + note, model_only)), is_error=self.is_error or is_error)


class _Encodable:
    @cached_property
    def encodings(self) -> dict[str, bytes]:
        """Adapters keep their encoding of the message here, so that it is made once and never varies."""
        return {}


@dataclass(frozen=True)
class Note(_Content, _Encodable):
    """Content for the model, from the user or from a layer.

    A note with a `topic` is a standing fact: it outlasts compaction, until a later note has the same topic.
    A `preface` is sent ahead of the text. It is true only at the start, so compaction and cases drop it.
    """

    source: str = "user"
    topic: str | None = None
    preface: str = ""
    role: Literal["note"] = "note"

    @classmethod
    def of(cls, text: str, attached: Sequence[Part]) -> Self:
        return cls((Text(text), *attached) if attached else text)

    @property
    def whole(self) -> str:
        return f"{self.preface} {self.text}" if self.preface else self.text

    @property
    def is_the_users(self) -> bool:
        """Whether the user sent it, as a message or along with an answer."""
        return self.source in ("user", "answer")


@dataclass(frozen=True)
class Reply(_Encodable):
    """One whole reply. `native` holds what its protocol wants back untouched, such as signed reasoning.

    Most reasoning is bound to all that came before it. If it `is_portable`, its model wants it back even so.
    """

    text: str = ""
    calls: tuple[Call, ...] = ()
    stop: Literal["finished", "cut_off", "paused"] = "finished"
    usage: Usage = field(default_factory=Usage)
    cost: float | None = None
    native: dict[str, Any] = field(default_factory=dict)
    is_portable: bool = False
    role: Literal["reply"] = "reply"


@dataclass(frozen=True)
class Results(_Encodable):
    """The answers to all the calls of one reply, in the order asked."""

    answers: tuple[tuple[Call, ToolResult], ...]
    role: Literal["results"] = "results"


Message = Note | Reply | Results


@dataclass(frozen=True)
class ToolSpec:
    """A tool as the model sees it."""

    name: str
    description: str
    input_schema: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One model call. In the loop, `messages` is the run's own list: a note added on the way is sent too."""

    model: "Model"
    system: str
    tools: Sequence[ToolSpec]
    messages: Sequence[Message]
    purpose: str = "step"
    load: Callable[[Sequence[str]], dict[str, bytes]] | None = None  # gives the bytes of `Media`
    answer_schema: dict[str, Any] | None = None
    run_id: str = ""


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def keys(self) -> Sequence[str]:
        """Credentials that must be kept out of the journal."""

    @property
    def context_window(self) -> int | None:
        """The window, if the user has set it."""

    @property
    def cheaper(self) -> "Model | None":
        """A model from the same source that will do for summaries."""

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        """Return a whole reply or raise `ModelError`."""

    async def window(self) -> int | None:
        """The context window in tokens, if it is known."""


FailureKind = Literal[
    "transient", "overflow", "quota", "auth", "not_found", "refusal", "stale_reasoning", "bad_request", "bad_reply"
]


class ModelError(RunFailed):
    """A model call gave no usable reply. Only a `transient` one is worth repeating as it is."""

    def __init__(
        self, message: str, kind: FailureKind, *, retry_after: float | None = None, http_status: int = 0
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.http_status = http_status
        self.usage = Usage()
        self.cost: float | None = 0.0


def characters(message: Message) -> int:
    """A message's rough size. Each message and call is given some extra for its framing."""
    if isinstance(message, Note):
        return 30 + len(message.preface) + message.size
    if isinstance(message, Reply):
        return 30 + len(message.text) + sum(60 + len(json.dumps(call.input)) for call in message.calls)
    return sum(60 + result.size for _, result in message.answers)


def media_in(message: Message) -> list[Media]:
    if isinstance(message, Results):
        return [part for _, result in message.answers for part in result.media]
    return message.media if isinstance(message, Note) else []


def without_reasoning(messages: Sequence[Message], *, portable_too: bool = False) -> tuple[Message, ...]:
    """Drop the reasoning that is void under a new prefix."""
    return tuple(
        replace(it, native={}) if isinstance(it, Reply) and (portable_too or not it.is_portable) else it
        for it in messages
    )
