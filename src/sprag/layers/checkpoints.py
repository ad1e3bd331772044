"""Records the workspace before and after each call that can write, which is what diff, undo and rollback use."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sprag.core.calls import can_write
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
        if call.name in ("write_file", "edit_file") and "\0" not in call.input["path"]:
            real = os.path.realpath(run.files.root / call.input["path"])
            run.files.checkpoints.pin(
                [os.path.relpath(real, run.files.root)] if inside(Path(real), [run.files.root]) else []
            )
        async with watching(run, call, call.name):
            result = await next(run, call)
        changes = changes_by(run, call)
        if lost := [change.path for change in changes if change.before and change.before.skipped]:
            result = result.adding(LOST.format(paths=some(lost)))
        return replace(result, changed=tuple(change.path for change in changes if not change.of_a_folder))
