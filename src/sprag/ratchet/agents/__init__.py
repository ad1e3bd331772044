"""The other agents, one module each: their hook events, their transcripts, and how to run them."""

from importlib import import_module

from sprag.ratchet.agents.base import OtherAgent

NAMES = ("claude-code", "codex", "gemini")


def named(name: str) -> OtherAgent:
    agent: OtherAgent = import_module(f"sprag.ratchet.agents.{name.replace('-', '_')}").AGENT
    return agent
