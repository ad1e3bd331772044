"""A conversation, in a form that belongs to no provider."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic_core import from_json

if TYPE_CHECKING:
    from sprag.core.protocols import Model


@dataclass(frozen=True)
class Usage:
    """Token counts. `input_tokens` includes those read from the cache and those written to it."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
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
    """The model's request to run a tool. One with a `problem` never runs. Only a person can make one `approved`."""

    id: str
    name: str
    input: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    approved: bool = False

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
class ToolResult:
    """What the model is told about a call.

    `changed` holds the paths that it changed, relative to the workspace. `from_user` holds any words of the user's
    in the text, so that compaction keeps them.
    """

    text: str
    is_error: bool = False
    changed: tuple[str, ...] = ()
    from_user: str = ""

    def adding(self, note: str, *, is_error: bool = False, from_user: str = "") -> Self:
        text = f"{self.text}\n\n{note}"
        return replace(self, text=text, is_error=self.is_error or is_error, from_user=from_user or self.from_user)


class _Encodable:
    @cached_property
    def encodings(self) -> dict[str, bytes]:
        """Adapters keep their encoding of the message here, so that it is made once and never varies."""
        return {}


@dataclass(frozen=True)
class Note(_Encodable):
    """Text for the model, from the user or from a layer.

    A note with a `topic` is a standing fact: it outlasts compaction, until a later note has the same topic.
    A `preface` is sent ahead of the text. It describes a moment, so neither compaction nor a case keeps it.
    """

    text: str
    source: str = "user"
    topic: str | None = None
    preface: str = ""
    role: Literal["note"] = "note"

    @property
    def whole(self) -> str:
        return f"{self.preface} {self.text}" if self.preface else self.text


@dataclass(frozen=True)
class Reply(_Encodable):
    """One whole reply. `native` holds what its protocol wants back untouched, such as signed reasoning."""

    text: str = ""
    calls: tuple[Call, ...] = ()
    stop: Literal["finished", "cut_off", "paused"] = "finished"
    usage: Usage = field(default_factory=Usage)
    cost: float | None = None
    native: dict[str, Any] = field(default_factory=dict)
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

    model: Model
    system: str
    tools: Sequence[ToolSpec]
    messages: Sequence[Message]
    purpose: str = "step"


def without_reasoning(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Reasoning is bound to everything before it, so it can't be carried under a new prefix."""
    return tuple(replace(message, native={}) if isinstance(message, Reply) else message for message in messages)
