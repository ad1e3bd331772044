"""Records the workspace before and after each call that can write, which is what diff, undo and rollback use."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sprag.core.calls import can_write
from sprag.core.effects import FILE_TOOLS
from sprag.core.files import Change
from sprag.core.layer import Layer, NextRun, NextTool, Setup
from sprag.core.messages import Call, ToolResult
from sprag.core.paths import inside
from sprag.core.run import Run
from sprag.core.text import some
from sprag.core.watching import changes_by, watching

LOST = "No copy exists of {paths}, so this change can't be undone. Tell the user."


@dataclass(frozen=True)
class Checkpoints(Layer):
    inherited = True

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        run.checkpointing = run.workspace is not None
        return await next(run, setup)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if not can_write(run, call):
            return await next(run, call)
        if call.name in FILE_TOOLS and "\0" not in call.input["path"]:
            real = os.path.realpath(run.files.root / call.input["path"])
            run.files.checkpoints.pin(
                [os.path.relpath(real, run.files.root)] if inside(Path(real), [run.files.root]) else []
            )
        async with watching(run, call, call.name):
            result = await next(run, call)
        changes = changes_by(run, call)
        if lost := [change.path for change in changes if change.before and change.before.skipped]:
            result = result.adding(LOST.format(paths=some(lost)))
        files = [change for change in changes if not change.of_a_folder]
        if files and call.name == "run_bash":
            result = replace(result, text=f"{result.text}\n{_described(files)}")
        return replace(result, changed=tuple(change.path for change in files))


def _described(files: Sequence[Change]) -> str:
    """Most commands that write do so in silence, which looks the same whether they hit the right files or not."""
    by_verb = {
        "Created": [change.path for change in files if change.before is None],
        "Changed": [change.path for change in files if change.before and change.after],
        "Deleted": [change.path for change in files if change.after is None],
    }
    return " ".join(f"{verb} {some(paths)}." for verb, paths in by_verb.items() if paths)
