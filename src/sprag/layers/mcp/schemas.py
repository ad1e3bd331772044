"""An MCP tool's schema, in a form that every provider takes. The server still checks what that leaves out."""

import re

from sprag.util.schemas import Schema, target_of, with_parts
from sprag.util.text import short_hash

_COMBINED = ("oneOf", "anyOf", "allOf")


def adapted(schema: Schema) -> tuple[Schema, dict[str, str]]:
    """The schema, and the real names of the arguments that had to be renamed. It may raise `ValueError`."""

    def mended(part: Schema) -> Schema:
        if isinstance(part.get("$ref"), str):
            target_of(part["$ref"], schema)
        part = {key: value for key, value in with_parts(part, mended).items() if key != "$schema"}
        if isinstance(part.get("items"), list):  # a tuple, before JSON Schema 2020-12
            part["prefixItems"] = part.pop("items")
        return {"items": {}, **part} if part.get("type") == "array" else part

    top = mended(schema)
    if isinstance(top.get("$ref"), str):
        top = target_of(top.pop("$ref"), top) | top
    properties = top.get("properties") or {}
    for option in (option for keyword in _COMBINED for option in top.get(keyword, [])):
        if not isinstance(option, dict) or "$ref" in option:
            raise ValueError("Its schema has alternatives at the top that can't be flattened.")
        properties = {**option.get("properties", {}), **properties}
    legal = {name: _legal(name, properties) for name in properties}
    flat = {key: value for key, value in top.items() if key not in (*_COMBINED, "not", "enum")}
    flat = {"type": "object", **flat, "properties": {legal[name]: part for name, part in properties.items()}}
    if isinstance(flat.get("required"), list):
        flat["required"] = [legal.get(name, name) for name in flat["required"]]
    return flat, {new: old for old, new in legal.items() if new != old}


def _legal(name: str, others: Schema) -> str:
    if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    clashes = sum(re.sub(r"[^A-Za-z0-9_.-]", "_", other) == plain for other in others) > 1
    return f"{plain[:57]}_{short_hash(name)[:6]}" if clashes or not 0 < len(plain) <= 64 else plain
