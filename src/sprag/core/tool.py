"""Tools, made from typed functions or from hand-written schemas."""

import asyncio
import contextvars
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Self, get_type_hints, overload

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic_core import to_jsonable_python

from sprag.core.effects import Effect
from sprag.core.messages import Call, ToolResult, ToolSpec
from sprag.errors import ToolError, UsageError

Function = Callable[..., Any]

# asyncio's own pool has a handful of threads, too few for tools that wait on the network side by side.
_threads = ThreadPoolExecutor(max_workers=256, thread_name_prefix="sprag-tool")


_NAMED = {"properties", "$defs", "patternProperties"}
_LITERAL = {"default", "const", "enum", "examples"}


class Injected:
    """The base of `Run`. A tool's parameter of such a type is filled in by Sprag, and hidden from the model."""


@dataclass(frozen=True)
class Tool:
    """A function that the model can call.

    `parse` turns the model's input into keyword arguments, or raises `ValueError`. `describe` gives a call's effect.
    A `resumable` tool keeps its own record, so it is called again after a crash. Calls of an `irreversible` one need
    approval. One that is not `listed` is left out of the prompt. One that `obeys_read_only` changes nothing when its
    run is read-only.
    """

    spec: ToolSpec
    function: Function
    parse: Callable[[dict[str, Any]], dict[str, Any]]
    read_only: bool | Callable[[dict[str, Any]], bool] = False
    injected: Mapping[str, type] = field(default_factory=dict)
    resumable: bool = False
    irreversible: bool = False
    listed: bool = True
    obeys_read_only: bool = False
    describe: Callable[[str, dict[str, Any]], Effect] = Effect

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

    @classmethod
    def from_function(cls, function: Function, *, name: str | None = None, read_only: bool = False) -> Self:
        """The docstring describes the tool and its parameters. One of type `Run` or `Call` is filled in by Sprag."""
        source = function.func if isinstance(function, partial) else function
        name = name or getattr(source, "__name__", type(source).__name__)
        if inspect.isasyncgenfunction(source):
            raise UsageError(f"The tool {name} is an async generator. Make it return its result.")
        doc = docstring_parser.parse(inspect.getdoc(source) or "")
        try:
            hints = get_type_hints(source if inspect.isroutine(source) else source.__call__, include_extras=True)  # type: ignore[operator]
            injected = {key: hint for key, hint in hints.items() if _is_injected(hint) and key != "return"}
            fields = _fields(function, hints, {param.arg_name: param.description for param in doc.params})
            arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = tidy_schema(arguments.model_json_schema())
        except (NameError, TypeError, PydanticUserError) as error:
            raise UsageError(f"The parameters of the tool {name} can't be described to a model: {error}") from None

        # Many models send null for an argument that they mean to leave out.
        defaulted = [key for key, it in schema["properties"].items() if "default" in it and _refuses_null(it)]

        def parse(input: dict[str, Any]) -> dict[str, Any]:
            parsed = arguments.model_validate({k: v for k, v in input.items() if v is not None or k not in defaulted})
            return {str(info.alias): getattr(parsed, key) for key, info in arguments.model_fields.items()}

        return cls(ToolSpec(name, (doc.description or "").strip(), schema), function, parse, read_only, injected)

    @classmethod
    def from_schema(cls, definition: Mapping[str, Any], function: Function, *, read_only: bool = False) -> Self:
        """Take `{name, description, input_schema}`. The function gets the validated input as keyword arguments."""
        from jsonschema import SchemaError, validators
        from referencing import Registry

        if missing := [key for key in ("name", "description", "input_schema") if key not in definition]:
            raise UsageError(f"A tool definition needs name, description and input_schema; {missing[0]} is missing.")
        spec = ToolSpec(definition["name"], definition["description"], definition["input_schema"])
        if not isinstance(spec.input_schema, dict) or spec.input_schema.get("type") != "object":
            raise UsageError(f'The input_schema of the tool {spec.name} must have "type": "object".')
        kind = validators.validator_for(spec.input_schema)
        try:
            kind.check_schema(spec.input_schema)
        except SchemaError as error:
            raise UsageError(f"The input_schema of the tool {spec.name} is not valid: {error.message}") from None
        # With a registry of its own, the validator never fetches a remote $ref.
        validator = kind(spec.input_schema, registry=Registry())

        def parse(input: dict[str, Any]) -> dict[str, Any]:
            if problems := [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(input)]:
                raise ValueError("; ".join(problems[:10]))
            return input

        return cls(spec, function, parse, read_only)

    def check(self, input: dict[str, Any]) -> str | None:
        """What is wrong with the input and what would be valid, if anything is."""
        try:
            self._arguments(input)
        except ToolError as error:
            return str(error)
        return None

    async def invoke(self, run: Injected, call: Call) -> ToolResult:
        extras = {key: call if kind is Call else run for key, kind in self.injected.items()}
        value = await call_function(self.function, **self._arguments(call.input), **extras)
        if isinstance(value, ToolResult):
            return value
        if value is not None and not isinstance(value, str):
            value = json.dumps(to_jsonable_python(value, fallback=str, bytes_mode="base64"), ensure_ascii=False)
        return ToolResult(value if value and value.strip() else f"{self.name} finished and returned nothing.")

    def _arguments(self, input: dict[str, Any]) -> dict[str, Any]:
        try:
            return self.parse(input)
        except Exception as error:
            problems = explain(error) if isinstance(error, ValidationError) else str(error)
            advice = f"Call it again. It takes {parameters_of(self.spec.input_schema)}"
            raise ToolError(f"{self.name} did not run. Invalid arguments: {problems}\n{advice}") from None


def _is_injected(hint: Any) -> bool:
    return hint is Call or (type(hint) is type and issubclass(hint, Injected))


def _refuses_null(schema: Mapping[str, Any]) -> bool:
    return "type" in schema and schema["type"] != "null"


def _fields(function: Function, hints: Mapping[str, Any], described: Mapping[str, str | None]) -> dict[str, Any]:
    bound = function.keywords if isinstance(function, partial) else {}
    fields: dict[str, Any] = {}
    for key, parameter in inspect.signature(function).parameters.items():
        if _is_injected(hints.get(key)) or key in bound:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{parameter} can't be passed by name")
        # Under an alias, a parameter may be called `schema` or `_id`, which a pydantic field may not.
        info = Field(alias=key, description=described[key]) if described.get(key) else Field(alias=key)
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"field_{len(fields)}"] = (Annotated[hints.get(key, Any), info], default)
    return fields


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


def tidy_schema(schema: Any) -> Any:
    """Drop the titles that pydantic generates: they repeat the names and cost tokens in every request."""
    if isinstance(schema, list):
        return [tidy_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    tidied = {}
    for key, value in schema.items():
        if key in _NAMED:
            tidied[key] = {name: tidy_schema(item) for name, item in value.items()}
        elif key != "title":
            tidied[key] = value if key in _LITERAL else tidy_schema(value)
    return tidied


def parameters_of(schema: dict[str, Any]) -> str:
    """Describe a tool's parameters: in words if they are all plain values, otherwise as the schema."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (properties and all(isinstance(it, dict) and _is_plain(it) for it in properties.values())):
        return json.dumps(schema)
    needed, optional = (
        ", ".join(f"{name} ({it['type']})" for name, it in properties.items() if (name in required) == wanted)
        for wanted in (True, False)
    )
    return "; ".join(filter(None, [needed, optional and f"optionally {optional}"])) + "."


def _is_plain(schema: dict[str, Any]) -> bool:
    return schema.get("type") in ("string", "integer", "number", "boolean") and not {"enum", "const"} & schema.keys()


def explain(error: ValidationError) -> str:
    problems = [(".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors()[:10]]
    return "; ".join(f"{place}: {message}" if place else message for place, message in problems)
