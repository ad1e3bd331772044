"""Whether the model's last word is a real answer. A run completes on nothing less."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sprag.core.errors import NotAnAnswer
from sprag.core.layer import Setup
from sprag.core.messages import Reply
from sprag.core.schema import explain

_MARKUP = (
    r"</?tool_call>|<function[=_]|<invoke\s|\[TOOL_CALLS\]|<\|python_tag\|>|tool\u2581call|<\|tool_call|\bto=functions\."
    r"|^Action Input:"
)
_NO_WORDS = re.compile(r"(<think(ing)?>.*?(</think(ing)?>|\Z)|[\s\u200b-\u200f\u2060\ufeff\0])*+", re.DOTALL)
_CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
_INLINE_CODE = re.compile(r"(?<!`)`[^`\n]+`(?!`)")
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
    if setup.output:
        return _validated(text, setup.output, setup.form)
    if offered and _holds_call(text, offered):
        raise NotAnAnswer(
            "The model wrote a tool call as plain text.",
            "You wrote a tool call as text, so nothing ran. Make a real call with valid JSON arguments, "
            f"or give your answer. The tools are: {', '.join(offered)}.",
        )
    return text


def _holds_call(text: str, tools: Iterable[str]) -> bool:
    names = "|".join(map(re.escape, tools))
    as_json = rf"""["'](name|tool|tool_name|function)["']\s*:\s*["']({names})["']"""
    as_any_json = r"""\A[\s`\[]*(json\s*\[?\s*)?\{\s*"name"\s*:\s*"[\w.-]+"\s*,\s*"arguments"\s*:"""
    as_code = rf"^[ \t\[]*({names})(\(|[ :]*\{{)|<({names})[ >]"
    pattern = "|".join([_MARKUP, as_json, as_any_json, as_code])
    text = _INLINE_CODE.sub("", text) or text.strip("`")
    in_a_sentence = re.search(rf"""\b({names})\((\w+=)?["'{{]""", _CODE_BLOCK.sub("", text))
    return bool(in_a_sentence or re.search(pattern, text, re.MULTILINE))


def json_in(text: str) -> str:
    """Models often put it in a code block."""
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
