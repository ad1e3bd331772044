"""The built-in tools' names, and the effects of their calls. It is light, for `sprag hook`."""

from typing import Any

from sprag.core.effects import Effect, of_command, of_edit

SHELL, WRITE, EDIT = "run_bash", "write_file", "edit_file"


def effect_of(tool: str, input: dict[str, Any]) -> Effect:
    """The effect of a call outside any run: a stored one, an example, or another agent's."""
    return {SHELL: of_command, WRITE: of_edit, EDIT: of_edit}.get(tool, Effect)(tool, input)
