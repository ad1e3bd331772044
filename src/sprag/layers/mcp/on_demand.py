"""Tools that the model looks up when it needs them. A definition arrives as a result, so the prompt only grows."""

import json
import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from sprag.core.messages import Call, Reply, ToolSpec
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool
from sprag.errors import ToolError
from sprag.util.functions import as_meant
from sprag.util.text import clip

NAMES = " The tools are: {names}"
NOTHING = "No tool matches. Try other words, or a tool's name."
_PREFIX = "mcp__"
_MOST_FOUND = 5
_LONGEST_LIST = 12_000


async def find_tools(run: Run, query: str) -> str:
    """Get the definitions of further tools, by their names or by words for what they do. Then call use_tool."""
    known = [tool.spec for name, tool in run.setup.tools.items() if can_be_found(run, name)]
    names = re.findall(r"[\w-]+", query)
    found = [spec for spec in known if spec.name in names] or _search(known, query)
    room, lines = await run.room_for_a_result(), list[str]()
    for spec in found:
        line = json.dumps(asdict(spec), ensure_ascii=False)
        fits = not lines or sum(map(len, lines)) + len(line) < room
        lines.append(line if fits else f"{spec.name} matches too. Ask for it by name.")
    return "\n".join(lines) or NOTHING


def use_tool(name: str, arguments: dict[str, Any]) -> None:
    """Call a tool that find_tools has given you."""
    # A call that names a tool never gets here: `unwrapped` has made it a call of that tool.
    raise ToolError(f"There is no further tool named {name}. Look it up with find_tools.")


_FIND, _USE = (Tool.from_function(function, read_only=True) for function in (find_tools, use_tool))


def can_be_found(run: Run, name: str) -> bool:
    return name.startswith(_PREFIX) and name in run.setup.tools


def specs(hidden: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The two tools that stand in for these."""
    names = NAMES.format(names=clip(", ".join(spec.name for spec in hidden), _LONGEST_LIST))
    return [replace(_FIND.spec, description=_FIND.spec.description + names), _USE.spec]


def offer(setup: Setup, tools: Sequence[Tool], *, listed: bool) -> Setup:
    """Add the tools. If they are `listed`, the stand-ins aren't, but work for a prompt that was frozen with them."""
    find, use = specs([tool.spec for tool in tools])
    stand_ins = [replace(_FIND, spec=find, listed=not listed), replace(_USE, spec=use, listed=not listed)]
    free = [tool for tool in stand_ins if tool.name not in setup.tools]
    return setup.adding(tools=[*(replace(tool, listed=listed) for tool in tools), *free])


def unwrapped(run: Run, reply: Reply) -> Reply:
    """Make each call of `use_tool` a call of the tool that it names, so that every check sees what really runs."""

    def real(call: Call) -> Call:
        if call.name != _USE.name or run.setup.tools[call.name].function is not use_tool:
            return call
        input = as_meant(call.input, _USE.spec.input_schema)
        name, arguments = input.get("name"), input.get("arguments") or {}
        is_well_formed = isinstance(arguments, dict) and input.keys() <= {"name", "arguments"}
        if is_well_formed and isinstance(name, str) and can_be_found(run, name):
            return replace(call, name=name, input=arguments, via=call.name)
        return call

    return replace(reply, calls=tuple(map(real, reply.calls))) if _USE.name in run.setup.tools else reply


def _search(known: Sequence[ToolSpec], query: str) -> list[ToolSpec]:
    def spaced(text: str) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text)

    if not (words := re.findall(r"\w+", spaced(query))[:50]):
        return []
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE tools USING fts5(name, description, tokenize = porter)")
        db.executemany("INSERT INTO tools VALUES (?, ?)", [(spaced(it.name), it.description) for it in known])
        best = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 3, 1) LIMIT ?"
        return [known[row - 1] for (row,) in db.execute(best, [" OR ".join(f'"{it}"' for it in words), _MOST_FOUND])]
