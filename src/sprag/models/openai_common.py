"""What OpenAI's two protocols share."""

import os
import re
from typing import Any

from sprag.core.messages import Call, Request, ToolResult, ToolSpec, Usage
from sprag.models.adapter import Adapter, Json
from sprag.models.strict_schemas import strict_schema
from sprag.util.text import short_hash

_LONGEST_ID = 40


class OpenAIAdapter(Adapter):
    key_variables = ("OPENAI_API_KEY",)
    url_variable = "OPENAI_BASE_URL"

    def new_client(self) -> Any:
        from openai import AsyncOpenAI

        # The SDK insists on a key, which a local server doesn't need.
        return AsyncOpenAI(max_retries=0, api_key=os.environ.get(self.key_variables[0]) or "none")

    @property
    def is_openais(self) -> bool:
        """Whether the model is one that OpenAI hosts. Other servers refuse some fields, or then call no tool."""
        return not self.url or bool(re.match(r"gpt-\d|o\d", self.model))

    def cache_key(self, request: Request) -> str | None:
        """Sends all of a run's requests to the same cache."""
        return short_hash(request.run_id) if self.is_openais and request.run_id else None

    def enforced_schema(self, request: Request) -> Json | None:
        schema = request.answer_schema and self.is_openais and strict_schema(request.answer_schema, all_required=True)
        if not schema or schema.get("type") != "object":
            return None
        return {"name": "answer", "schema": schema, "strict": True}


def call_id(call: Call) -> str:
    return call.id if len(call.id) <= _LONGEST_ID else f"call_{short_hash(call.id)}"


def function(tool: ToolSpec) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}


def result_text(result: ToolResult) -> str:
    """A result's text, marked if it is an error, since these protocols have no flag for that."""
    return f"Error: {result.text}" if result.is_error else result.text


def read_usage(usage: Json, inputs: str, outputs: str) -> Usage:
    details = usage.get(f"{inputs}_details") or {}
    read = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens") or 0
    # Some providers count reasoning in the total alone, though they bill it as output.
    output = max(usage.get(outputs) or 0, (usage.get("total_tokens") or 0) - (usage.get(inputs) or 0))
    return Usage(usage.get(inputs) or 0, output, read, details.get("cache_write_tokens") or 0)
