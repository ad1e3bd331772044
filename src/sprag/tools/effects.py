"""What a call of each built-in tool sets out to do. It is light, and takes any input: stored calls may be invalid."""

from typing import Any

from sprag.core.effects import Edit, Effect


def of_command(tool: str, input: dict[str, Any]) -> Effect:
    command = input.get("command")
    return Effect(tool, input, command=command if isinstance(command, str) else "", network=bool(input.get("network")))


def of_write(tool: str, input: dict[str, Any]) -> Effect:
    match input:
        case {"path": str(path), "content": str(content)} if "\0" not in path:
            return Effect(tool, input, edit=Edit(path, content))
    return Effect(tool, input)


def of_edit(tool: str, input: dict[str, Any]) -> Effect:
    match input:
        case {"path": str(path), "new": str(new)} if "\0" not in path:
            return Effect(tool, input, edit=Edit(path, new, str(input.get("old")), bool(input.get("replace_all"))))
    return Effect(tool, input)


SHELL, WRITE, EDIT = "run_bash", "write_file", "edit_file"
_BY_NAME = {SHELL: of_command, WRITE: of_write, EDIT: of_edit}


def effect_of(tool: str, input: dict[str, Any]) -> Effect:
    """The effect of a call outside any run: a stored one, an example, or another agent's."""
    return _BY_NAME.get(tool, Effect)(tool, input)
