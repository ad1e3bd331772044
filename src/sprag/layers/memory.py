"""Gives the model the project's AGENTS.md files: those down to the workspace at once, deeper ones on arrival."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sprag.core.layer import Layer, NextModel, NextRun
from sprag.core.messages import Call, Message, Note, Reply, Request, Results, ToolResult
from sprag.core.run import Run, Setup
from sprag.errors import ToolError, UsageError
from sprag.shell.line import parse
from sprag.util.markers import without_rules
from sprag.util.paths import from_root, inside, instructions_file, is_dependency, read_text
from sprag.util.text import clean

HEADING = "Instructions from {name}:"
ENDING = "(End of {name}.)"
_MOST_PATHS = 200
CHANGED = "{name} has changed, and this replaces what it said before."


@dataclass(frozen=True)
class Memory(Layer):
    """Puts the files in the system prompt. That is frozen once the run starts, so a later change arrives as a note.

    The lines of the rules in `left_out` are not given.
    """

    left_out: Sequence[str] = ()

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.workspace is None:
            return await next(run, setup)
        files = _read(run, from_root(run.workspace.project, run.workspace.root), self.left_out)
        if run.history.model:
            _announce(run, files)
        return await next(run, setup.adding(*files.values()))

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if run.workspace and isinstance(latest := _last_turn(request.messages), Results):
            folders = from_root(run.workspace.project, run.workspace.root)
            folders += [folder for call, result in latest.answers for folder in _visited(run, call, result)]
            try:
                _announce(run, _read(run, dict.fromkeys(folders), self.left_out))
            except UsageError as error:
                run.notify(f"{error} Its instructions were not given to the model.")
        return await next(run, request)


def _last_turn(messages: Sequence[Message]) -> Message | None:
    return next((message for message in reversed(messages) if not isinstance(message, Note)), None)


def _visited(run: Run, call: Call, result: ToolResult) -> list[Path]:
    """The folders inside the workspace that a call names or changed, and those above them."""
    root = run.files.root
    names = [str(call.input.get("path", "")), *result.changed[:_MOST_PATHS]]
    if line := run.effect_of(call).command:
        names += [word for command in parse(line).commands for word in command.words][:_MOST_PATHS]
    paths = {Path(os.path.normpath(root / name)) for name in names if name and os.path.exists(root / name)}
    folders = {folder for path in paths for folder in (path, *path.parents) if inside(folder.parent, [root])}
    return sorted(folder for folder in folders if folder.is_dir() and not is_dependency(folder.relative_to(root)))


def _read(run: Run, folders: Iterable[Path], without: Sequence[str]) -> dict[str, str]:
    files = {}
    for folder in folders:
        path = instructions_file(folder)
        if not (path and path.is_file() and _is_the_projects_own(run, path)):
            continue
        if text := clean(without_rules(read_text(path), without)).strip():
            name = os.path.relpath(path, run.files.root)
            files[name] = run.secrets.scrub(f"{HEADING.format(name=name)}\n{text}\n{ENDING.format(name=name)}")
    return files


def _is_the_projects_own(run: Run, path: Path) -> bool:
    """Whether the file may be read. A cloned project could link its AGENTS.md to a file of credentials."""
    try:
        if path.resolve() != path:
            run.files.locate(str(path))
    except ToolError:
        run.notify(f"{path} was not read, because it links to a file that the sandbox hides.")
        return False
    return True


def _announce(run: Run, files: dict[str, str]) -> None:
    history = run.history
    latest = history.standing() if files else {}
    for name, text in files.items():
        known = latest[name].text.endswith(text) if name in latest else text in history.system
        if not known:
            seen_before = name in latest or HEADING.format(name=name) in history.system
            run.tell(f"{CHANGED.format(name=name)}\n{text}" if seen_before else text, source="memory", topic=name)
