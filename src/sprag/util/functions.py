"""A Python function as a model sees it: a description, a schema for its arguments, and its result as text."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, create_model
from pydantic_core import to_json, to_jsonable_python

from sprag.util.schemas import tidy_schema

Function = Callable[..., Any]
_EMPTY_SECTION = re.compile(
    r"^[\w ]*(arg|param)\w*(:|\n-+)[ \t]*$(?!\n[ \t]*\S|\s*\n[ \t]+\S)\n*", re.IGNORECASE | re.MULTILINE
)
# How tables and arrays give all that they hold. Their text leaves out the middle.
_CONVERSIONS = ("to_dict", "to_pylist", "tolist")


class Signature:
    """A function's parameters, less those whose type `is_supplied`, which are in `supplied` instead.

    If it `is_a_method`, the first parameter is left out too, since binding the function fills that in.
    """

    def __init__(self, function: Function, name: str, is_supplied: Callable[[Any], bool]) -> None:
        source = inspect.unwrap(function.func if isinstance(function, partial) else function)
        parameters = list(inspect.signature(function).parameters.values())
        self.is_a_method = bool(parameters) and parameters[0].name in ("self", "cls")
        self._signature = inspect.Signature(parameters[1:] if self.is_a_method else parameters)
        bound = function.keywords if isinstance(function, partial) else {}
        self._parameters = [it for it in self._signature.parameters.values() if it.name not in bound]
        hints = _hints(source, self._parameters)
        self.supplied = {key: hint for key, hint in hints.items() if is_supplied(hint)}
        self.description, notes = _split_docstring(inspect.getdoc(source) or "", self._signature.parameters)

        # Under an alias, a parameter may be called `schema` or `_id`, which a pydantic field may not.
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        config = ConfigDict(extra="forbid")
        for parameter in (it for it in self._parameters if it.name not in self.supplied):
            hint = hints.get(parameter.name, Any)
            if parameter.kind is Parameter.VAR_KEYWORD:
                fields["__pydantic_extra__"], config["extra"] = dict[str, hint], "allow"  # type: ignore[valid-type]
            else:
                self._names[key := f"field_{len(fields)}"] = parameter.name
                fields[key] = _field(parameter, hint, notes.get(parameter.name))
        self._model = create_model(name, __config__=config, **fields)
        self.schema = tidy_schema(self._model.model_json_schema())

    def parse(self, input: dict[str, Any]) -> dict[str, Any]:
        """Validate arguments as the JSON that they are, in which even a strict date is a string."""
        parsed = self._model.model_validate_json(to_json(input))
        return (parsed.model_extra or {}) | {name: getattr(parsed, key) for key, name in self._names.items()}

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
    module = getattr(source, "__globals__", None) or vars(inspect.getmodule(source) or SimpleNamespace())
    return get_type_hints(SimpleNamespace(__annotations__=annotations), module, nearby, include_extras=True)


def _field(parameter: Parameter, hint: Any, note: str | None) -> Any:
    info = Field(alias=parameter.name, description=note) if note else Field(alias=parameter.name)
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return Annotated[list[hint], info], []
    return Annotated[hint, info] if parameter.default is Parameter.empty else (Annotated[hint, info], parameter.default)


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
    for name in _CONVERSIONS:
        if callable(convert := getattr(value, name, None)):
            return convert()
    if isinstance(value, Mapping):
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
