"""What a call of each built-in tool sets out to do. It is light, and takes any input: stored calls may be invalid."""

from typing import Any

from sprag.core.effects import Edit, Effect

SHELL, WRITE, EDIT = "run_bash", "write_file", "edit_file"


def of_command(tool: str, input: dict[str, Any]) -> Effect:
    command = input.get("command")
    return Effect(tool, input, command=command if isinstance(command, str) else "", network=bool(input.get("network")))


def of_edit(tool: str, input: dict[str, Any]) -> Effect:
    path, new = input.get("path"), input.get("content" if tool == WRITE else "new")
    if not (isinstance(path, str) and isinstance(new, str)) or "\0" in path:
        return Effect(tool, input)
    old = None if tool == WRITE else str(input.get("old"))
    return Effect(tool, input, edit=Edit(path, new, old, bool(input.get("replace_all"))))


def effect_of(tool: str, input: dict[str, Any]) -> Effect:
    """The effect of a call outside any run: a stored one, an example, or another agent's."""
    return {SHELL: of_command, WRITE: of_edit, EDIT: of_edit}.get(tool, Effect)(tool, input)
