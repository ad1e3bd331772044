"""An answer's schema in the narrow form that providers can enforce as the model writes."""

from sprag.util.schemas import Schema, inlined, with_parts

# The rest, such as bounds and patterns, is still in the prompt, and is checked when the answer has come.
_KEPT = {"type", "properties", "required", "items", "anyOf", "enum", "const", "description"}


class _Inexpressible(Exception):
    pass


def strict_schema(schema: Schema, *, all_required: bool = False) -> Schema | None:
    """None if that form would rule out a right answer, as for a dict, a tuple or a type that contains itself."""

    def narrowed(part: Schema) -> Schema:
        if "oneOf" in part:
            part = part | {"anyOf": part["oneOf"]}
        is_open = part.get("type") == "object" and ("properties" not in part or part.get("additionalProperties"))
        is_odd_list = part.get("type") == "array" and "items" not in part
        if is_open or is_odd_list or not {"type", "anyOf", "enum", "const"} & part.keys():
            raise _Inexpressible
        kept = with_parts({key: value for key, value in part.items() if key in _KEPT}, narrowed)
        if "properties" in kept:
            required = list(kept["properties"]) if all_required else kept.get("required", [])
            kept |= {"required": required, "additionalProperties": False}
        return kept

    try:
        return narrowed(inlined(schema))
    except _Inexpressible:
        return None
