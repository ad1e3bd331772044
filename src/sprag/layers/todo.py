"""Gives the model a to-do list, which the user sees and which outlasts compaction."""

import re
from typing import Annotated, Any

from pydantic import Field

from sprag.core.layer import Layer, NextRun
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool

LIST = "Your to-do list:\n{items}"


async def todo(run: Run, items: Annotated[list[str], Field(max_length=50)]) -> str:
    """Replace your to-do list, which the user sees. For work of several steps; update it as you go.

    Args:
        items: Each starts with "[ ] ", "[>] " for the one under way, or "[x] ".
    """
    lines = [" ".join(item.split()).removeprefix("- ")[:300] for item in items if item.strip()]
    marked = [line if re.match(r"\[.\]", line) else f"[ ] {line}" for line in lines]
    run.tell(LIST.format(items="\n".join(marked) or "(empty)"), source="todo", topic="todo")
    return "Noted."


class Todo(Layer):
    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        return await next(run, setup.adding(tools=[_TODO]) if run.workspace else setup)


_TODO = Tool.from_function(todo, read_only=True)
