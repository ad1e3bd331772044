"""Tools, made from typed functions or from hand-written schemas."""

import asyncio
import contextvars
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, overload

from pydantic import PydanticUserError, ValidationError

from sprag.core.effects import Effect
from sprag.core.messages import Call, ToolResult, ToolSpec
from sprag.errors import ToolError, UsageError
from sprag.util.functions import Function, Signature, as_meant, result_as_text
from sprag.util.schemas import InvalidSchema, explain, parameters_of, parser_for

# asyncio's own pool has a handful of threads, too few for tools that wait on the network side by side.
_threads = ThreadPoolExecutor(max_workers=256, thread_name_prefix="sprag-tool")


class Injected:
    """The base of `Run`. A tool's parameter of such a type is filled in by Sprag, and hidden from the model."""


@dataclass(frozen=True)
class Tool:
    """A function that the model can call.

    `parse` turns the model's input into keyword arguments, or raises `ValueError`. `describe` gives a call's effect.
    A `resumable` tool keeps its own record, so it is called again after a crash. Calls of an `irreversible` one need
    approval. One that is not `listed` is left out of the prompt. One that `obeys_read_only` changes nothing when its
    run is read-only. A method `is_unbound` until it is taken from an object.
    """

    spec: ToolSpec
    function: Function
    parse: Callable[[dict[str, Any]], dict[str, Any]]
    read_only: bool | Callable[[dict[str, Any]], bool] = False
    signature: Signature | None = None
    resumable: bool = False
    irreversible: bool = False
    listed: bool = True
    obeys_read_only: bool = False
    describe: Callable[[str, dict[str, Any]], Effect] = Effect
    is_unbound: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise UsageError(f"A tool's name is 1 to 64 letters, digits, _ or -, and {self.name!r} is not.")
        if not self.spec.description.strip():
            raise UsageError(f"The tool {self.name} has no description. Give it a docstring that says when to use it.")

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def suits_a_reader(self) -> bool:
        return self.read_only is True or self.obeys_read_only

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if not self.is_unbound or (bound := self.function.__get__(instance, owner)) is self.function:
            return self
        return replace(self, function=bound, is_unbound=False)

    @classmethod
    def from_function(cls, function: Function, *, name: str | None = None, read_only: bool = False) -> Self:
        """The docstring describes the tool and its parameters. One of type `Run` or `Call` is filled in by Sprag."""
        source = function.func if isinstance(function, partial) else function
        name = name or getattr(source, "__name__", type(source).__name__)
        if inspect.isasyncgenfunction(source):
            raise UsageError(f"The tool {name} is an async generator. Make it return its result.")
        try:
            signature = Signature(
                function.__func__ if isinstance(function, classmethod) else function, name, _is_injected
            )
        except (NameError, TypeError, ValueError, PydanticUserError) as error:
            raise UsageError(f"The parameters of the tool {name} can't be described to a model: {error}") from None
        spec = ToolSpec(name, signature.description, signature.schema)
        return cls(spec, function, signature.parse, read_only, signature, is_unbound=signature.is_a_method)

    @classmethod
    def from_schema(cls, definition: Mapping[str, Any], function: Function, *, read_only: bool = False) -> Self:
        """Take `{name, description, input_schema}`. The function gets the validated input as keyword arguments."""
        if missing := [key for key in ("name", "description", "input_schema") if key not in definition]:
            raise UsageError(f"A tool definition needs name, description and input_schema; {missing[0]} is missing.")
        spec = ToolSpec(definition["name"], definition["description"], definition["input_schema"])
        try:
            return cls(spec, function, parser_for(spec.input_schema), read_only)
        except InvalidSchema as error:
            raise UsageError(f"The input_schema of the tool {spec.name} {error}") from None

    def check(self, input: dict[str, Any]) -> str | None:
        """What is wrong with the input and what would be valid, if anything is."""
        try:
            self._arguments(input)
        except ToolError as error:
            return str(error)
        return None

    async def invoke(self, run: Injected, call: Call) -> ToolResult:
        positional: Sequence[Any] = ()
        named: Mapping[str, Any] = self._arguments(call.input)
        if self.signature:
            supplied = {key: call if kind is Call else run for key, kind in self.signature.supplied.items()}
            positional, named = self.signature.spread({**named, **supplied})
        value = await call_function(self.function, *positional, **named)
        if isinstance(value, ToolResult):
            return value
        try:
            text = value if value is None or isinstance(value, str) else result_as_text(value)
        except (TypeError, ValueError) as error:
            raise ToolError(f"{self.name} ran, but its result can't be shown: {error}") from None
        return ToolResult(text if text and text.strip() else f"{self.name} finished and returned nothing.")

    def _arguments(self, input: dict[str, Any]) -> dict[str, Any]:
        try:
            return self.parse(as_meant(input, self.spec.input_schema))
        except Exception as error:
            problems = explain(error) if isinstance(error, ValidationError) else str(error)
            advice = f"Call it again. It takes {parameters_of(self.spec.input_schema)}"
            raise ToolError(f"{self.name} did not run. Invalid arguments: {problems}\n{advice}") from None


def _is_injected(kind: Any) -> bool:
    return kind is Call or (type(kind) is type and issubclass(kind, Injected))


async def call_function(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function; give any other a thread, so that it can't stall other runs."""
    bound = partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        return await bound()
    value = await asyncio.get_running_loop().run_in_executor(
        _threads, contextvars.copy_context().run, _in_thread, bound
    )
    return await value if isinstance(value, Awaitable) else value


def _in_thread(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:
        # A future can't carry this one, and would never finish.
        raise RuntimeError("StopIteration: next() found nothing") from error


@overload
def tool(function: Function, /) -> Tool: ...
@overload
def tool(*, name: str | None = None, read_only: bool = False) -> Callable[[Function], Tool]: ...
def tool(function: Function | None = None, /, *, name: str | None = None, read_only: bool = False) -> Any:
    """Make a function a tool. Calls of a `read_only` one run side by side, and again after a crash."""
    make = partial(Tool.from_function, name=name, read_only=read_only)
    return make(function) if function else make
