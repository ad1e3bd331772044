"""A Python function as a model sees it: a description, a schema for its arguments, and its result as text."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, Unpack, get_args, get_origin, get_type_hints

import docstring_parser
import typing_extensions
from pydantic import ConfigDict, Field, create_model
from pydantic_core import from_json, to_json, to_jsonable_python

from sprag.util.schemas import tidy_schema

Function = Callable[..., Any]
_EMPTY_SECTION = re.compile(
    r"^[\w ]*(arg|param)\w*(:|\n-+)[ \t]*$(?!\n[ \t]*\S|\s*\n[ \t]+\S)\n*", re.IGNORECASE | re.MULTILINE
)
# How tables and arrays give all that they hold. Their text leaves out the middle.
_CONVERSIONS = ("to_dict", "to_pylist", "tolist")
_LEFT_OUT = object()


class Signature:
    """A function's parameters, less those whose type `is_supplied`, which are in `supplied` instead.

    If it `is_a_method`, the first parameter is left out too, since binding the function fills that in.
    """

    def __init__(self, function: Function, name: str, is_supplied: Callable[[Any], bool]) -> None:
        source = inspect.unwrap(function.func if isinstance(function, partial) else function)
        parameters = list(inspect.signature(function).parameters.values())
        is_in_a_class = re.search(r"\w\.\w+$", getattr(source, "__qualname__", ""))
        self.is_a_method = bool(is_in_a_class and parameters and parameters[0].name in ("self", "cls"))
        self._bound = set(function.keywords if isinstance(function, partial) else ())
        self._parameters = [it for it in parameters[self.is_a_method :] if it.name not in self._bound]
        code = source if inspect.isroutine(source) or inspect.isclass(source) else source.__call__
        hints = _hints(code, self._parameters)
        self.supplied = {key: kind for key, hint in hints.items() if is_supplied(kind := _bare(hint))}
        docstring = inspect.getdoc(source) or (inspect.ismethod(code) and code.__doc__) or ""
        self.description, notes = _split_docstring(docstring, [it.name for it in parameters])

        # Under an alias, a parameter may be called `schema` or `_id`, which a pydantic field may not.
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        config = ConfigDict(extra="forbid")
        for parameter, hint in _unpacked(self._parameters, hints):
            if parameter.kind is Parameter.VAR_KEYWORD:
                fields["__pydantic_extra__"], config["extra"] = dict[str, hint], "allow"  # type: ignore[valid-type]
            elif parameter.name not in self.supplied:
                self._names[key := f"field_{len(fields)}"] = parameter.name
                fields[key] = _field(parameter, hint, notes.get(parameter.name))
        self._model = create_model(name, __config__=config, **fields)
        self.schema = tidy_schema(self._model.model_json_schema())

    def parse(self, input: dict[str, Any]) -> dict[str, Any]:
        """Validate arguments as the JSON that they are, in which even a strict date is a string."""
        parsed = self._model.model_validate_json(to_json(input))
        if taken := (parsed.model_extra or {}).keys() & self._bound:
            raise ValueError(f"{', '.join(sorted(taken))} can't be given")
        values = {name: getattr(parsed, key) for key, name in self._names.items()}
        return (parsed.model_extra or {}) | {name: value for name, value in values.items() if value is not _LEFT_OUT}

    def spread(self, values: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The values as positional and keyword arguments. They go by name, unless some parameter can't."""
        named, positional = dict(values), []
        if any(it.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL) for it in self._parameters):
            for parameter in self._parameters:
                if parameter.kind is Parameter.VAR_POSITIONAL:
                    positional += named.pop(parameter.name)
                elif parameter.kind < Parameter.VAR_POSITIONAL:
                    positional.append(named.pop(parameter.name))
        return positional, named


def _hints(source: Function, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """The parameters' types. The return type is never needed, and may be known only to a type checker."""
    annotations = {it.name: it.annotation for it in parameters if it.annotation is not Parameter.empty}
    # A type may have been defined beside the function, inside another function or a class.
    nearby: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if getattr(source, "__qualname__", "").startswith(f"{frame.f_code.co_qualname}."):
            nearby = {**frame.f_locals, **nearby}
    for owner in reversed(type(getattr(source, "__self__", None)).__mro__):
        nearby = {name: value for name, value in vars(owner).items() if isinstance(value, type)} | nearby
    module = getattr(source, "__globals__", None) or vars(inspect.getmodule(source) or SimpleNamespace())
    return get_type_hints(SimpleNamespace(__annotations__=annotations), module, nearby, include_extras=True)


def _bare(hint: Any) -> Any:
    """A type without its metadata and parameters, and without None beside it."""
    if get_origin(hint) is Annotated:
        return _bare(get_args(hint)[0])
    options = [it for it in get_args(hint) if it is not NoneType] if get_origin(hint) in (Union, UnionType) else []
    return _bare(options[0]) if len(options) == 1 else get_origin(hint) or hint


def _unpacked(parameters: Sequence[Parameter], hints: Mapping[str, Any]) -> Iterator[tuple[Parameter, Any]]:
    """Each parameter with its type. `**options: Unpack[Options]` stands for the keys of that."""
    for parameter in parameters:
        hint = hints.get(parameter.name, Any)
        if parameter.kind is Parameter.VAR_KEYWORD and get_origin(hint) in (Unpack, typing_extensions.Unpack):
            [keys] = get_args(hint)
            for name, kind in get_type_hints(keys, include_extras=True).items():
                default = (
                    Parameter.empty if name in keys.__required_keys__ else Field(default_factory=lambda: _LEFT_OUT)
                )
                kind = get_args(kind)[0] if get_origin(kind) in (Required, NotRequired) else kind
                yield Parameter(name, Parameter.KEYWORD_ONLY, default=default), kind
        else:
            yield parameter, hint


def _field(parameter: Parameter, hint: Any, note: str | None) -> Any:
    info = Field(alias=parameter.name, description=note) if note else Field(alias=parameter.name)
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return Annotated[list[hint], info], []
    # Of two settings the later counts, and that must be the user's own.
    kind, *metadata = get_args(hint) if get_origin(hint) is Annotated else [hint]
    described: Any = Annotated[kind, info, *metadata]
    return described if parameter.default is Parameter.empty else (described, parameter.default)


def _split_docstring(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Move what a docstring says of each parameter out of it. All the rest is the description."""
    notes = {}
    for entry in docstring_parser.parse(docstring).params:
        if (name := entry.arg_name.lstrip("*")) in names and entry.description:
            notes[name] = entry.description
            words = r"\s+".join(map(re.escape, entry.description.split()))
            whole_entry = rf"^[ \t]*([:@]\w+ .*?)?\**{name}\b.*?\s*{words}[ \t]*$\n?"
            docstring = re.sub(whole_entry, "", docstring, count=1, flags=re.MULTILINE)
    return _EMPTY_SECTION.sub("", docstring).strip(), notes


def result_as_text(value: Any) -> str:
    """A result in full, as JSON. It raises `TypeError` if the value has no such form."""
    return json.dumps(to_jsonable_python(value, fallback=_in_full, bytes_mode="base64"), ensure_ascii=False)


def _in_full(value: Any) -> Any:
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_json"):
        # Its `to_dict` keeps only one of the rows that share a label.
        return json.loads(value.to_json(orient="split", date_format="iso", double_precision=15, default_handler=str))
    if getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m"):  # NumPy's times would become integers.
        return value.astype(str).tolist()
    for name in _CONVERSIONS:
        if callable(convert := getattr(value, name, None)):
            return convert()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    if re.search(r"\.\.\.|…| at 0x", text := str(value)):
        raise TypeError(f"a {type(value).__name__} is not JSON, and its text doesn't show all of it")
    return text


def takes(function: Function, count: int) -> bool:
    """Whether a function needs at least so many positional arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return False
    return sum(it.kind < Parameter.VAR_POSITIONAL and it.default is Parameter.empty for it in parameters) >= count


def _types(schema: Any) -> Iterator[str]:
    """The types that a schema allows. A reference counts as an object."""
    if not isinstance(schema, dict):
        yield "any"
    elif options := schema.get("anyOf") or schema.get("oneOf"):
        for option in options:
            yield from _types(option)
    else:
        named = schema.get("type", "object" if "$ref" in schema else "any")
        yield from named if isinstance(named, list) else [named]


def as_meant(input: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Mend two slips that many models make: null for an argument to leave out, and a list or object as JSON text."""
    meant = dict(input)
    for name, value in input.items():
        allowed = set(_types(schema.get("properties", {}).get(name)))
        if value is None and not allowed & {"null", "any"} and name not in schema.get("required", ()):
            del meant[name]
        elif isinstance(value, str) and not allowed & {"string", "any"} and value.lstrip().startswith(("[", "{")):
            with suppress(ValueError):
                meant[name] = from_json(value, allow_inf_nan=False)
    return meant
