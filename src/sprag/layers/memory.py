"""Gives the model the project's AGENTS.md files, from the root down to the workspace."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sprag.core.errors import ToolError
from sprag.core.layer import Layer, NextRun, NextTool, Setup
from sprag.core.messages import Call, Note, ToolResult
from sprag.core.paths import child, from_root, read_text
from sprag.core.run import Run
from sprag.core.text import clean

HEADING = "Instructions from {name}:"
ENDING = "(End of {name}.)"
CHANGED = "{name} has changed, and this replaces what it said before."


class Memory(Layer):
    """They go in the system prompt. That is fixed once the run starts, so a later change arrives as a note."""

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace is None:
            return await next(run, setup)
        files = _read(run, from_root(run.workspace.project, run.workspace.root))
        if run.history.model:
            _announce(run, files)
        return await next(run, setup.adding(*files.values()))

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        result = await next(run, call)
        if run.workspace:
            _announce(run, _read(run, from_root(run.workspace.project, run.workspace.root)))
        return result


def _read(run: Run, folders: Iterable[Path]) -> dict[str, str]:
    files = {}
    for folder in folders:
        path = child(folder, "AGENTS.md") or child(folder, "CLAUDE.md")
        if path and path.is_file() and _is_the_projects_own(run, path) and (text := clean(read_text(path)).strip()):
            name = os.path.relpath(path, run.files.root)
            files[name] = run.secrets.scrub(f"{HEADING.format(name=name)}\n{text}\n{ENDING.format(name=name)}")
    return files


def _is_the_projects_own(run: Run, path: Path) -> bool:
    """A cloned project could link its AGENTS.md to a file of credentials."""
    try:
        if path.is_symlink():
            run.files.locate(str(path))
    except ToolError:
        run.notify(f"{path} was not read, because it links to a file that the sandbox hides.")
        return False
    return True


def _announce(run: Run, files: dict[str, str]) -> None:
    history = run.history
    notes = (message for message in (*history.messages, *history.round.notes) if isinstance(message, Note))
    latest = {note.topic: note.text for note in notes if note.topic} if files else {}
    for name, text in files.items():
        known = latest[name].endswith(text) if name in latest else text in history.system
        if not known:
            seen_before = name in latest or HEADING.format(name=name) in history.system
            run.tell(f"{CHANGED.format(name=name)}\n{text}" if seen_before else text, source="memory", topic=name)
