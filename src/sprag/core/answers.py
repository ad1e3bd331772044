"""Reading the model's final reply. A run completes only on a real answer."""

import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sprag.core.errors import NotAnAnswer
from sprag.core.messages import Reply
from sprag.core.run import Setup
from sprag.core.tool import explain

_NO_WORDS = re.compile(r"(<think(ing)?>.*?(</think(ing)?>|\Z)|[\s\u200b-\u200f\u2060\ufeff\0])*+", re.DOTALL)
_FENCED = re.compile(r"^```(?:json)?\s*\n(.*?)^```", re.DOTALL | re.MULTILINE | re.IGNORECASE)


def read_answer(reply: Reply, setup: Setup) -> Any:
    """The run's output, or `NotAnAnswer`."""
    text = reply.text.strip()
    if reply.stop == "cut_off":
        raise NotAnAnswer(
            "The model's reply was cut off at the output limit.",
            "Your reply was cut off at the output limit. Write less at once: give it again, whole and shorter.",
        )
    offered = [name for name, tool in setup.tools.items() if tool.listed]
    if _NO_WORDS.fullmatch(text):
        # Some servers swallow a call to a tool that doesn't exist, and pass on nothing.
        advice = (
            f"Only these tools exist: {', '.join(offered)}. Call one, or answer." if offered else "Give your answer."
        )
        raise NotAnAnswer("The model's reply was empty.", f"Your reply was empty. {advice}")
    return _validated(text, setup.output, setup.form) if setup.output else text


def json_in(text: str) -> str:
    """The JSON in an answer, which models often put in a code block."""
    blocks: list[str] = _FENCED.findall(text.strip())
    return blocks[0] if len(blocks) == 1 else text


def _validated(text: str, output: TypeAdapter[Any], form: str) -> Any:
    try:
        return output.validate_json(json_in(text))
    except ValidationError as error:
        problems = explain(error)
        raise NotAnAnswer(
            f"The model's answer doesn't fit the output type: {problems}",
            f"Your answer doesn't fit: {problems}\n{form}",
        ) from None
