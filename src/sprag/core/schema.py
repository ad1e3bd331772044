"""JSON Schema and validation errors, in the short form that a model reads best."""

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


def explain(error: ValidationError) -> str:
    problems = [(".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors()[:10]]
    return "; ".join(f"{place}: {message}" if place else message for place, message in problems)
