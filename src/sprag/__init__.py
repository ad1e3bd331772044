"""Sprag, an agent harness. Read `core/loop.py`, then `default_layers` in `agent.py`, then any one layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sprag.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Load the public names on first use, so that the command line starts without importing what it doesn't need."""
    if name[0].isupper() or name in ("__all__", "default_layers", "events", "tool", "workflow"):
        return getattr(import_module("sprag.api"), name)
    raise AttributeError(f"module 'sprag' has no attribute {name!r}")
