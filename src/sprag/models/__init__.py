"""One adapter for each protocol, and the choice between them. No SDK is imported until a model is called."""

import os
from typing import Any

from sprag.errors import UsageError
from sprag.models.adapter import Adapter, Effort
from sprag.models.anthropic import Anthropic
from sprag.models.ollama import Ollama, installed_model
from sprag.models.openai_chat import OpenAIChat
from sprag.models.openai_responses import OpenAI

__all__ = ["Adapter", "Anthropic", "Effort", "Ollama", "OpenAI", "OpenAIChat", "connect", "default_name"]

_ADAPTERS = {adapter.protocol: adapter for adapter in (Anthropic, OpenAI, OpenAIChat, Ollama)}
_BY_KEY = {"anthropic:claude-sonnet-5-6": Anthropic.key_variables, "openai:gpt-6.2-sol": OpenAI.key_variables}

NO_MODEL = """No model is chosen. Any one of these will do:
  export ANTHROPIC_API_KEY=...   or   export OPENAI_API_KEY=...
  start Ollama with a model that can call tools
  name one with --model, SPRAG_MODEL or `model` in sprag.toml, as in anthropic:claude-sonnet-5-6
`sprag demo` works with none."""


def connect(name: str, **options: Any) -> Adapter:
    """The model for `PROTOCOL:NAME`. The options are those of `Adapter`, such as a ready SDK `client`."""
    protocol, _, model = name.strip().partition(":")
    if protocol.lower() not in _ADAPTERS or not model.strip():
        forms = ", ".join(f"{known}:NAME" for known in _ADAPTERS)
        raise UsageError(f"{name!r} doesn't name a model. Write one of: {forms}.")
    return _ADAPTERS[protocol.lower()](model.strip(), **options)


def default_name() -> str:
    """The model for whichever key is set, else one from a running Ollama."""
    for name, variables in _BY_KEY.items():
        if any(map(os.environ.get, variables)):
            return name
    if model := installed_model():
        return f"ollama:{model}"
    raise UsageError(NO_MODEL)
