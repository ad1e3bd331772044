"""Sprag, an agent harness. Read `core/loop.py`, then `default_layers` in `agent.py`, then any one layer."""

# Importing `typing` would be a fifth of the time that `sprag hook` takes.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sprag.api import *  # noqa: F403


def __getattr__(name: str) -> "Any":
    """Load the public names on first use, so that the command line starts without importing what it doesn't need."""
    if name[0].isupper() or name in ("__all__", "default_layers", "events", "file_result", "tool", "workflow"):
        import sprag.api

        return getattr(sprag.api, name)
    raise AttributeError(f"module 'sprag' has no attribute {name!r}")
