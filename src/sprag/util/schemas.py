"""JSON schemas: tidying and inlining them, checking JSON against one, and putting either into words."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

Schema = dict[str, Any]
_FENCED = re.compile(r"^```(?:json)?\s*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_BY_NAME = {"properties", "$defs", "definitions", "patternProperties"}
_NESTED = {"items", "prefixItems", "additionalProperties", "propertyNames", "contains", "anyOf", "oneOf", "allOf"}
_NESTED |= {"not", "if", "then", "else"}


def with_parts(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy of a schema, with each schema directly inside it changed."""

    def changed(part: Any) -> Any:
        if isinstance(part, list):
            return [changed(item) for item in part]
        return change(part) if isinstance(part, dict) else part

    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: changed(part) for name, part in value.items()}
        elif key in _NESTED:
            copy[key] = changed(value)
    return copy


def tidy_schema(schema: Schema) -> Schema:
    """Drop the titles that pydantic generates: they repeat the names and cost tokens in every request."""
    return {key: value for key, value in with_parts(schema, tidy_schema).items() if key != "title"}


def inlined(schema: Schema) -> Schema:
    """The schema without `$ref`. Where a type contains itself, the inner one is any object."""

    def expand(part: Schema, within: tuple[str, ...]) -> Schema:
        rest = {key: value for key, value in part.items() if key not in ("$ref", "$defs", "definitions")}
        if (reference := part.get("$ref")) is None:
            return with_parts(rest, lambda inner: expand(inner, within))
        if reference in within:
            return {"type": "object"}
        return expand(target_of(reference, schema) | rest, (*within, reference))

    return expand(schema, ("#",))


def target_of(reference: str, schema: Schema) -> Schema:
    """What a `$ref` names, or `ValueError` if that is not in this schema."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        found = Registry().resolver_with_root(DRAFT202012.create_resource(schema)).lookup(reference).contents
    except Unresolvable:
        raise ValueError(f"Its schema refers to {reference}, which is not in it.") from None
    return found if isinstance(found, dict) else {}


class InvalidSchema(ValueError):
    """Its message goes on from the words "The schema"."""


def parser_for(schema: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A function that returns an object if it fits the schema, and otherwise raises `ValueError`."""
    from jsonschema import SchemaError, validators
    from referencing import Registry

    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise InvalidSchema('must have "type": "object".')
    kind = validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise InvalidSchema(f"is not valid: {error.message}") from None
    # With a registry of its own, the validator never fetches a remote $ref.
    validator = kind(schema, registry=Registry())

    def parse(input: dict[str, Any]) -> dict[str, Any]:
        if problems := [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(input)]:
            raise ValueError("; ".join(problems[:10]))
        return input

    return parse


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


def json_in(text: str) -> str:
    """The JSON in an answer, which models often put after their thoughts, or in a code block."""
    for candidate in (text, text.partition("</think>")[2], text.partition("</thinking>")[2]):
        with suppress(ValueError):
            from_json(candidate)
            return candidate
    blocks: list[str] = _FENCED.findall(re.split("</think(?:ing)?>", text, maxsplit=1)[-1].strip())
    return blocks[0].rstrip().removesuffix("```") if len(blocks) == 1 else text
