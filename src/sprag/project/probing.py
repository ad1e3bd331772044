"""Running a hook's command outside any run: for `init`, `doctor`, and the ratchet's proofs and checks."""

import asyncio
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from sprag.core.hook import HookEvent
from sprag.core.masking import Secrets
from sprag.core.paths import matcher
from sprag.core.protocols import Output
from sprag.project.files import Project
from sprag.project.loading import Options, sandbox_for
from sprag.project.settings import HookTable
from sprag.workspace import Sandbox, open_workspace

_MOST_FILES = 200
_NOT_OWN = {"node_modules", "venv", "target", "build", "dist", "vendor"}


def matching_files(project: Project, globs: Sequence[str]) -> list[str]:
    """Some of the project's own files that match."""
    wanted, found = matcher(globs), list[str]()
    for folder, folders, files in os.walk(project.hook_folder):
        paths = ["./" + os.path.relpath(f"{folder}/{name}", project.hook_folder) for name in sorted(files)]
        found += [path for path in paths if wanted.match_file(path)]
        folders[:] = [name for name in sorted(folders) if name[0] != "." and name not in _NOT_OWN]
        if len(found) >= _MOST_FILES:
            break
    return found[:_MOST_FILES]


def try_hook(project: Project, hook: HookTable) -> Output:
    files = matching_files(project, hook.files or ["*"]) if hook.on == "after_edit" else []
    event = HookEvent(hook.on, "trial", (hook.tool or ["run_bash"])[0], {"command": "true"}, files=files, answer="")
    return asyncio.run(try_command(project, hook.run, event, project.hook_folder, timeout=hook.timeout))


async def try_command(
    project: Project,
    command: str,
    event: HookEvent,
    folder: Path,
    *,
    timeout: float = 300,
    sandbox: Sandbox | None = None,
) -> Output:
    """Run a command in the project's sandbox as a hook would be run, but outside any run."""
    sandbox = sandbox or sandbox_for(project.settings, Options())
    root, top = project.moved(project.workspace), project.moved(project.root)
    with open_workspace(root, top, sandbox, f"probe-{secrets.token_hex(4)}") as workspace:
        args = [os.path.join(".", name.removeprefix("./")) for name in event.files if (folder / name).is_file()]
        output = await workspace.run(
            command, timeout=timeout, args=args, stdin=json.dumps(asdict(event)), folder=folder
        )
        return Output(output.exit_code, Secrets().mask(output.text, workspace.secrets()), output.notes)
