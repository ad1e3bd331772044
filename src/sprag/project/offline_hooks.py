"""Running a hook's command outside any run: for `init`, `doctor`, and the ratchet's proofs and checks."""

import asyncio
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sprag.checks.guard import Guard, Hit
from sprag.checks.hook import Hook, HookEvent, Outcome
from sprag.core.effects import Effect
from sprag.core.protocols import Output
from sprag.project.files import Project
from sprag.project.loading import Options, sandbox_for
from sprag.project.settings import HookTable
from sprag.tools.effects import SHELL
from sprag.util.paths import NOT_SOURCE, matcher
from sprag.util.text import Secrets, clip
from sprag.workspace import Sandbox, open_workspace

_MOST_FILES = 200


def matching_files(project: Project, globs: Sequence[str]) -> list[str]:
    """Some of the project's own files that match."""
    wanted, found = matcher(globs), list[str]()
    for folder, folders, files in os.walk(project.hook_folder):
        paths = [os.path.relpath(f"{folder}/{name}", project.hook_folder) for name in sorted(files)]
        found += [path for path in paths if wanted.match_file(path)]
        folders[:] = [name for name in sorted(folders) if name[0] != "." and name not in NOT_SOURCE]
        if len(found) >= _MOST_FILES:
            break
    return found[:_MOST_FILES]


def try_hook(
    project: Project, table: HookTable, sandbox: Sandbox | None = None, files: Sequence[str] = ()
) -> tuple[Outcome, Output]:
    """Run one of the project's hooks on some files, by default all that concern it."""
    files = (files or matching_files(project, table.files or ["*"])) if table.on == "after_edit" else []
    event = HookEvent(table.on, "trial", (table.tool or [SHELL])[0], {"command": "true"}, files=files, answer="")
    hook = table.hook(project.hook_folder)
    output = asyncio.run(run_hook(project, hook, event, project.hook_folder, sandbox))
    return hook.outcome(output)[0], output


def run_guard(
    project: Project, guard: Guard, effect: Effect, folder: Path, sandbox: Sandbox | None = None
) -> list[Hit]:
    """The hits of a `run` guard, on the files that are in `folder` now."""
    hook = Hook.for_guard(guard)
    if (event := hook.event_for("check", effect)) is None:
        return []
    outcome, text = hook.outcome(asyncio.run(run_hook(project, hook, event, folder, sandbox)))
    return [] if outcome == "passed" else [Hit(clip(text, 4000), broke=outcome == "broke")]


async def run_hook(
    project: Project, hook: Hook, event: HookEvent, folder: Path, sandbox: Sandbox | None = None
) -> Output:
    sandbox = sandbox or sandbox_for(project, Options())
    root, top = project.moved(project.workspace), project.moved(project.root)
    with open_workspace(root, top, sandbox, f"probe-{secrets.token_hex(4)}") as workspace:
        output = await hook.run_command(workspace, event, folder, read_only=False)
        return replace(output, text=Secrets().mask(output.text, workspace.secrets()))
