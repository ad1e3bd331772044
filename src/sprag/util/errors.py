"""The errors that any part of Sprag may raise. Those that end a run are in `core/errors.py`."""

from typing import ClassVar


class SpragError(Exception):
    """The base of Sprag's errors. The message says what happened and what to do next."""

    exit_code: ClassVar[int] = 1


class UsageError(SpragError, ValueError):
    """A wrong argument or setting."""

    exit_code = 2


class ToolError(SpragError):
    """Raise it in a tool to give the model exactly this message as an error result."""


class Conflict(UsageError):
    """The run is not in a state for this request."""
