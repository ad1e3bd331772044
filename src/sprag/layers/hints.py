"""Remedies for the slips of small models: a call written as text, and commands that fail or quietly do nothing."""

import asyncio
import os
import re
import shlex
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from sprag.core.layer import Layer, NextRun, NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run, Setup
from sprag.errors import NotAnAnswer, ToolError
from sprag.shell.files import written_files
from sprag.shell.line import parse
from sprag.util.edits import nearest
from sprag.util.paths import inside
from sprag.util.text import as_text
from sprag.workspace.checkpoints import store_of

CALL_AS_TEXT = (
    "You wrote a tool call as text, so nothing ran. Make a real call with valid JSON arguments, "
    "or give your answer. The tools are: {tools}."
)
NOT_A_PROGRAM = "{name} is here, but can't be started like that. Call run_bash with: {interpreter} {name}"
NO_FOLDER = "The folder {folder} doesn't exist. To create it, start the command with: mkdir -p {folder} &&"
NOT_EDITED = "The command left {path} exactly as it was.{nearest}"
_MOST_EDITS = 5
_LARGEST_EDITED = 1_000_000
_NOT_STARTED = re.compile(r"^bash: line \d+: (.{1,250}): (?:Permission denied|command not found)$", re.MULTILINE)
_NOT_CREATED = re.compile(
    r"^(?:bash: line \d+: (.{1,250})|\w+: cannot (?:touch|create regular file|move '.{1,250}' to) '(.{1,250})')"
    r": No such file or directory$",
    re.MULTILINE,
)
_INTERPRETERS = {".py": "python3", ".sh": "bash", ".js": "node", ".rb": "ruby", ".pl": "perl"}
_MARKUP = (
    r"</?tool_call>|<function[=_]|<invoke\s|\[TOOL_CALLS\]|<\|python_tag\|>|tool\u2581call|<\|tool_call|\bto=functions\."
    r"|^Action Input:"
)
_QUOTATION = re.compile(r"^ *```.*?^ *```|`[^`\n]+`|^(>|    )[^\n]*", re.DOTALL | re.MULTILINE)
_ANNOUNCEMENT = re.compile(
    r"\b(I(['\u2019]ll| will| need to|(['\u2019]m| am) going to)|let(['\u2019]s| me)|we will)\b"
    r"(?! (know|explain|show|summari))[^.!?\n]*([.:]\s*)?\s*(`+\w*\s*)?[\w.]*[\s\[{]*\Z",
    re.IGNORECASE,
)


class Hints(Layer):
    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        answer = await next(run, setup)
        offered = [name for name, tool in setup.tools.items() if tool.listed]
        if offered and not setup.output and _attempts_a_call(answer, offered):
            advice = CALL_AS_TEXT.format(tools=", ".join(offered))
            raise NotAnAnswer("The model wrote a tool call as plain text.", advice)
        return answer

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if not (line := run.effect_of(call).command):
            return await next(run, call)
        edited = await _to_be_edited(run, line)
        result = await next(run, call)
        if result.exit_code == 0:
            for (path, old), text in edited.items():
                if await asyncio.to_thread(_small_text, run, path) == text:
                    result = result.adding(NOT_EDITED.format(path=path, nearest=nearest(text, old)), gap="\n")
        elif result.exit_code and (remedy := _remedy(result, line, run.files.root)):
            result = result.adding(remedy, gap="\n")
        return result


def _attempts_a_call(text: str, tools: Iterable[str]) -> bool:
    """Whether the text tries to call a tool. A quoted call counts only if it is announced, or is all there is."""
    names = "|".join(map(re.escape, tools))
    as_json = rf"""["'](name|tool|tool_name|function)["']\s*:\s*["']({names})["']"""
    as_any_json = r""""name"\s*:\s*"[\w.-]+"\s*,\s*"arguments"\s*:"""
    prose = _QUOTATION.sub("", text)
    bare = [
        rf"(?<![\"'])({_MARKUP})|<({names})[ >]",
        rf"^[ \t\[]*\{{(?s:.{{0,200}}?)({as_json}|{as_any_json})",
        rf"^[ \t\[]*({names})(\((?!.*\) +\w[^()]*$)|[ :]*\{{)",
    ]
    if re.search("|".join(bare), prose, re.MULTILINE):
        return True
    mentions = re.finditer(rf"""{_MARKUP}|{as_json}|{as_any_json}|\b({names})(\((\w+=)?["'{{]|[ :]*\{{)""", text, re.M)
    before = [text[max(0, found.start() - 300) : found.start()] for found in islice(mentions, 20)]
    return bool(before) and (not re.search(r"\w", prose) or any(map(_ANNOUNCEMENT.search, before)))


def _remedy(result: ToolResult, line: str, folder: Path) -> str | None:
    """How to mend a failed command. Only for paths below the folder that it started in, and if it stayed there."""
    if any(command.program in ("cd", "pushd") for command in parse(line).commands):
        return None
    text = result.output[-5000:]
    if result.exit_code in (126, 127):
        for name in _NOT_STARTED.findall(text):
            path = Path(os.path.normpath(folder / name))
            if inside(path, [folder]) and path.suffix in _INTERPRETERS and os.path.isfile(path):
                return NOT_A_PROGRAM.format(name=shlex.quote(name), interpreter=_INTERPRETERS[path.suffix])
    for name in map("".join, _NOT_CREATED.findall(text)):
        above = Path(os.path.normpath(folder / name)).parent
        is_written = any(path == os.path.join(".", name) for path, _, _ in written_files(line))
        if is_written and inside(above, [folder]) and not os.path.lexists(above):
            return NO_FOLDER.format(folder=shlex.quote(os.path.dirname(name)))
    return None


async def _to_be_edited(run: Run, line: str) -> dict[tuple[str, str], str]:
    """The present text for each path and pattern of a `sed -i`, which exits with 0 even if it matches nothing."""
    texts = {}
    for command in parse(line).commands:
        for path, old, _ in command.substitutions()[:_MOST_EDITS]:
            path = os.path.normpath(os.path.join(command.folders[-1], path))
            if old and (text := await asyncio.to_thread(_small_text, run, path)):
                texts[path, old] = text
    return texts


def _small_text(run: Run, path: str) -> str | None:
    try:
        real = store_of(run).boundary.locate(path, write=False)
        return as_text(real.read_bytes()) if real.is_file() and real.stat().st_size <= _LARGEST_EDITED else None
    except (ToolError, OSError):
        return None
