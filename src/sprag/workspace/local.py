"""A workspace on this machine: its files, its checkpoints and its shell, for the length of one run."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from sprag.core.messages import Call
from sprag.core.protocols import Output
from sprag.errors import ToolError
from sprag.util.paths import glob_for, locked, private_folder, remove_folder, run_folder, state_folder
from sprag.util.text import short_hash
from sprag.workspace.boundary import (
    Access,
    Boundary,
    PathRule,
    Sandbox,
    check_workspace,
)
from sprag.workspace.checkpoints import CheckpointStore
from sprag.workspace.commands import Invocation, Shell


@contextmanager
def open_workspace(root: Path, project: Path, sandbox: Sandbox, run_id: str) -> Iterator["LocalWorkspace"]:
    check_workspace(root)
    try:
        with _scratch_folder(run_id) as scratch:
            workspace = LocalWorkspace(root, project, sandbox, run_id, scratch)
            with closing(workspace.checkpoints), closing(workspace.shell), ExitStack() as last:
                last.callback(workspace.boundary.repository.forget_worktrees_in, scratch / "tmp")
                yield workspace
    finally:
        with suppress(OSError):
            (run_folder(run_id) / "outputs").rmdir()
            run_folder(run_id).rmdir()


@contextmanager
def _scratch_folder(run_id: str) -> Iterator[Path]:
    """An empty folder. It has the same path each time, unless a conversation's jobs are still using that."""
    scratch = private_folder(state_folder() / "scratch") / short_hash(run_id)
    with ExitStack() as held:
        try:
            held.enter_context(locked(lock := scratch.with_suffix(".lock")))
            held.callback(lock.unlink, missing_ok=True)
        except BlockingIOError:
            scratch = scratch.with_suffix(f".{secrets.token_hex(2)}")
        remove_folder(scratch)
        held.callback(remove_folder, scratch)
        yield scratch


class LocalWorkspace:
    def __init__(self, root: Path, project: Path, sandbox: Sandbox, run_id: str, scratch: Path) -> None:
        self.root = root
        self.project = project
        self.outputs = private_folder(run_folder(run_id) / "outputs")
        self.boundary = Boundary(root, project, sandbox, private_folder(scratch / "tmp"), self.outputs)
        self.checkpoints = CheckpointStore(root, run_id, self.boundary)
        self.shell = Shell(sandbox, self.checkpoints, scratch, run_folder(run_id) / "displaced")
        self.secrets = self.boundary.secret_values

    def protect(self, path: Path, reason: str) -> None:
        self.boundary.protect(path, reason)

    def restrict(self, rule: PathRule) -> None:
        tracked = self.boundary.restrict(rule)
        if rule.hides and tracked:
            # To git these are now binary, so that its diffs and searches don't print them.
            with (self.shell.home.folder / ".config/git/attributes").open("a", errors="surrogateescape") as attributes:
                attributes.writelines(f"{glob_for(path, self.boundary.repository.root)} -diff\n" for path in tracked)

    def why_protected(self, path: Path) -> str | None:
        return self.boundary.why_protected(path)

    def allow_reading(self, folder: Path) -> None:
        self.boundary.readable.append(folder)

    def locate(self, path: str, *, write: bool = False, call: Call | None = None) -> Path:
        real = self.boundary.locate(self.shell.real_name(path), write=write, permits=call.permits if call else ())
        if write and not (call and call.approved) and (reason := self.why_protected(real)):
            raise ToolError(f"{path} is read-only to you, because {reason}. Tell the user if it must change.")
        return real

    def write(self, path: str, content: bytes, call: Call) -> Path:
        """Replace the file in one step, so that a crash leaves the old one or the new one."""
        real = self.locate(path, write=True, call=call)
        if real.exists() and not (real.is_file() and os.access(real, os.W_OK)):
            raise ToolError(f"{path} is {'read-only' if real.is_file() else 'not a regular file'}.")
        if file := next((it for it in real.parents if it.exists() and not it.is_dir()), None):
            raise ToolError(
                f"{path} can't be made, because {os.path.relpath(file, self.root)} is a file, not a folder."
            )
        if (authorship := self.checkpoints.authorship) and real.is_relative_to(self.root):
            self.checkpoints.pin([str(real.relative_to(self.root))])
            accesses = [Access("write", str(it)) for it in (real, *real.parents) if it == real or not it.exists()]
            if authorship.note(accesses, os.getpid(), None, may_destroy=False):
                raise ToolError(f"{path} was not changed, because there is no room to keep a copy of it.")
        real.parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(f".sprag-{secrets.token_hex(4)}.tmp")
        try:
            draft.write_bytes(content)
            if real.exists():
                with suppress(PermissionError):
                    os.chown(draft, real.stat().st_uid, real.stat().st_gid)
                shutil.copystat(real, draft)
                os.utime(draft)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
        return real

    async def run(self, command: str, *, timeout: float, **options: Any) -> Output:
        return await self.shell.run(Invocation(command, timeout, **options))
