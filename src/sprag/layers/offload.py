"""Moves a large result to a file, and leaves the model its head, its tail and the way to the rest."""

import asyncio
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from sprag.core.events import OutputKept
from sprag.core.layer import Layer, NextRun, NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.run import SMALL_RESULT, Run, Setup
from sprag.core.tool import Tool
from sprag.errors import ToolError
from sprag.util.paths import private_folder, run_folder
from sprag.util.text import clip, short_hash

IN_A_FILE = "[This is the start and end of {size:,} characters. The whole is in {path}: use read_file or grep on it.]"
BY_NAME = '[This is the start and end of {size:,} characters. For the rest, call read_output with name="{name}".]'
_LARGEST_FILE = 32_000_000


def _folder(run: Run) -> Path:
    return run.workspace.outputs if run.workspace else private_folder(run_folder(run.top.id) / "outputs")


async def read_output(run: Run, name: str, start: int = 0) -> str:
    """Read part of a result that was too large to show whole, from the character at `start`."""
    path = _folder(run) / f"{name}.txt"
    if not (name.isalnum() and path.is_file()):
        raise ToolError(f"No result is kept under the name {name!r}.")
    text, end = path.read_bytes().decode(), start + await run.room_for_a_result() - 100
    return text[start:end] + (f"\n[It goes on. Call again with start={end}.]" if end < len(text) else "")


_READ_OUTPUT = replace(Tool.from_function(read_output, read_only=True), listed=False)


class Offload(Layer):
    """Points to the file. An agent that has no `read_file` is given `read_output` when it first needs it."""

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        return await next(run, setup.adding(tools=[_READ_OUTPUT]))

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        result = await next(run, call)
        if len(result.output) <= SMALL_RESULT or len(result.output) <= (room := await run.room_for_a_result()):
            return result
        text = run.mask(clip(result.text, _LARGEST_FILE))
        # Named by content, so that the same output gives the same result and going in circles still shows.
        path = _folder(run) / f"{short_hash(text)}.txt"
        path.write_bytes(text.encode())
        if run.top.summary.queue:
            blob = hashlib.sha256(text.encode()).hexdigest()
            await asyncio.to_thread(run.journal.store, {blob: text.encode()})
            run.top.record(OutputKept(name=path.name, blob=blob))
        history = run.history
        can_read_files = run.workspace is not None and "read_file" in run.setup.tools
        if not can_read_files and _READ_OUTPUT.spec not in history.tools:
            run.record(history.restarted("offload", tools=(*history.tools, _READ_OUTPUT.spec)))
        pointer = (IN_A_FILE if can_read_files else BY_NAME).format(size=len(text), path=path, name=path.stem)
        return result.with_output(clip(run.mask(result.output), room // 3)).adding(pointer, gap="\n")
