"""JSON Schema and validation errors, in the short form that a model reads best."""

import json
from typing import Any

from pydantic import ValidationError

_NAMED = {"properties", "$defs", "patternProperties"}
_LITERAL = {"default", "const", "enum", "examples"}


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
    """In words if they are all plain values; otherwise the schema itself."""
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
