"""An MCP tool's schema, in a form that every provider takes. The server still checks what that leaves out."""

import re

from sprag.util.schemas import Schema, inlined, target_of, with_parts
from sprag.util.text import short_hash

_COMBINED = ("oneOf", "anyOf", "allOf")


def adapted(schema: Schema) -> tuple[Schema, dict[str, str]]:
    """The schema, and the real names of the arguments that had to be renamed. It may raise `ValueError`."""

    def mended(part: Schema) -> Schema:
        if isinstance(part.get("$ref"), str):
            target_of(part["$ref"], schema)
        part = {key: value for key, value in with_parts(part, mended).items() if _is_usable(key, value)}
        if isinstance(part.get("items"), list):  # a tuple, before JSON Schema 2020-12
            part["prefixItems"] = part.pop("items")
        part = {"items": {}, **part} if part.get("type") == "array" else part
        return {"anyOf": [part, {"type": "null"}]} if part.pop("nullable", False) else part

    # Arguments may be renamed, so nothing must refer to one.
    top = mended(inlined(schema) if "#/properties/" in repr(schema) else schema)
    if isinstance(top.get("$ref"), str):
        top = target_of(top.pop("$ref"), top) | top
    alternatives: dict[str, list[Schema]] = {}
    for option in (option for keyword in _COMBINED for option in top.get(keyword, [])):
        if not isinstance(option, dict) or "$ref" in option:
            raise ValueError("Its schema has alternatives at the top that can't be flattened.")
        for name, part in option.get("properties", {}).items():
            alternatives.setdefault(name, []).append(part)
    properties = {name: parts[0] if len(parts) == 1 else {"anyOf": parts} for name, parts in alternatives.items()}
    properties |= top.get("properties", {})
    legal = {name: _legal(name, properties) for name in properties}
    flat = {key: value for key, value in top.items() if key not in (*_COMBINED, "not", "enum")}
    flat = {"type": "object", **flat, "properties": {legal[name]: part for name, part in properties.items()}}
    if isinstance(flat.get("required"), list):
        flat["required"] = [legal.get(name, name) for name in flat["required"]]
    return flat, {new: old for old, new in legal.items() if new != old}


def _is_usable(keyword: str, value: object) -> bool:
    """False for what an older draft or another language's regular expressions would have us misread."""
    if keyword == "pattern":
        try:
            re.compile(str(value))
        except re.error:
            return False
    is_of_draft_4 = keyword in ("exclusiveMinimum", "exclusiveMaximum", "required") and isinstance(value, bool)
    return keyword != "$schema" and not is_of_draft_4 and (value is not None or keyword in ("default", "const"))


def _legal(name: str, others: Schema) -> str:
    if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    clashes = sum(re.sub(r"[^A-Za-z0-9_.-]", "_", other) == plain for other in others) > 1
    return f"{plain[:57]}_{short_hash(name)[:6]}" if clashes or not 0 < len(plain) <= 64 else plain
