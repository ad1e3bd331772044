"""A workspace on this machine, for the length of one run: its files, and its commands under a supervisor."""

import asyncio
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO

from sprag.core.messages import Call
from sprag.core.protocols import Output
from sprag.errors import ToolError, UsageError
from sprag.shell.line import parse
from sprag.util.paths import glob_for, inside, private_folder, remove_folder, run_folder, state_folder, workspace_state
from sprag.util.programs import SUPERVISOR, trusted_program
from sprag.util.text import as_text, passwords_in, secrets_among, short_hash, values_in
from sprag.workspace.boundary import (
    GIT_BRINGS,
    OFFLINE,
    REFUSAL,
    SECRET_GLOBS,
    Access,
    Boundary,
    PathRule,
    Policy,
    Sandbox,
    check_workspace,
    holds_secrets,
    is_secret,
)
from sprag.workspace.checkpoints import CheckpointStore
from sprag.workspace.denials import explain_denials
from sprag.workspace.sandbox import Tier, choose_tier
from sprag.workspace.toolchains import environment, write_git_settings
from sprag.workspace.tracker import Tracker
from sprag.workspace.untracked import Untracked

KEPT_OUTPUT = 8_000_000
MAX_OUTPUT = 256_000_000
_STOP, _DISMISS = b"s", b"d"
_A_REFUSAL = re.compile(rf"^\w+: .*({REFUSAL}|{OFFLINE})", re.MULTILINE)
NEEDS_APPROVAL = (
    "The sandbox stopped part of this command, because {reason}. "
    "If that is really needed, make the same call again, and the user will be asked."
)
# The command arrives on a descriptor: an argument has a size limit, and `pkill -f` would match it.
_READ_AND_RUN = 'IFS= read -r -d "" -u {0} SPRAG_COMMAND; exec {0}<&-; eval "$SPRAG_COMMAND"'


@contextmanager
def open_workspace(root: Path, project: Path, sandbox: Sandbox, run_id: str) -> Iterator["LocalWorkspace"]:
    check_workspace(root)
    scratch = private_folder(state_folder() / "scratch") / short_hash(run_id)
    remove_folder(scratch)
    try:
        workspace = LocalWorkspace(root, project, sandbox, run_id, scratch)
        with closing(workspace.checkpoints), ExitStack() as last:
            last.callback(workspace.boundary.repository.forget_worktrees_in, scratch)
            yield workspace
    finally:
        remove_folder(scratch)
        with suppress(OSError):
            (run_folder(run_id) / "outputs").rmdir()
            run_folder(run_id).rmdir()


class LocalWorkspace:
    def __init__(self, root: Path, project: Path, sandbox: Sandbox, run_id: str, scratch: Path) -> None:
        self.root = root
        self.project = project
        self.network = sandbox.network
        self.sandbox = sandbox
        kept = run_folder(run_id)
        self.outputs = private_folder(kept / "outputs")
        self._displaced = kept / "displaced"
        self._home = private_folder(scratch / "home")
        self._temporary = private_folder(scratch / "tmp")
        self._scratch = scratch
        self._caches = private_folder(workspace_state(root) / "caches")
        self.boundary = Boundary(root, project, sandbox, [self._home, self._temporary, self._caches], self.outputs)
        self.checkpoints = CheckpointStore(root, run_id, self.boundary)
        remotes = [
            as_text(it.read_bytes()) for folder in self.boundary.repository.folders for it in folder.glob("config")
        ]
        self._secrets = secrets_among(dict.fromkeys(passwords_in("\n".join(remotes)), "PASSWORD"), self._is_in_source)
        self._secrets_read: set[tuple[Path, int]] = set()
        self.secrets()

    def prepare(self) -> None:
        """Choose the sandbox and set up its environment ahead of the first command, which reports any failure."""
        with suppress(UsageError):
            self.tier, self._bash, self._environment  # noqa: B018

    @cached_property
    def tier(self) -> Tier:
        return choose_tier(self.sandbox.tier, self.root)

    @property
    def tracks_writes(self) -> bool:
        with suppress(UsageError):
            return self.tier.tracks_writes
        return False

    @cached_property
    def _bash(self) -> str:
        return trusted_program("bash", self.root) or "/bin/bash"

    @cached_property
    def _environment(self) -> dict[str, str]:
        top = self.boundary.repository.root
        found = [glob_for(path, top) for path in self.boundary.secret_files() if not is_secret(path)]
        write_git_settings(self._home, self.boundary.repository, [*SECRET_GLOBS, *found])
        return environment(self.project, self._home, self._temporary, self._caches, self.sandbox.env)

    def protect(self, path: Path, reason: str) -> None:
        self.boundary.protect(path, reason)

    def secrets(self) -> Collection[str]:
        """They stay listed when their file changes or goes, since a copy may be about."""
        for path in self.boundary.secret_files():
            with suppress(OSError):
                if (version := (path, path.stat().st_ctime_ns)) not in self._secrets_read:
                    self._secrets_read.add(version)
                    values = values_in(path.read_text("utf-8-sig", errors="replace"))
                    self._secrets |= secrets_among(values, self._is_in_source)
        return self._secrets

    def _is_in_source(self, word: str) -> bool:
        """Whether the project's own files have a word, as they do when a password is the project's name."""
        repository = self.boundary.repository
        where = [] if repository.folders else ["--no-index", "--exclude-standard"]
        found = repository.ask("grep", *where, "-I", "-l", "-z", "-F", "-e", word).split("\0")
        return any(name and not holds_secrets(repository.root / name) for name in found)

    def restrict(self, rule: PathRule) -> None:
        tracked = self.boundary.restrict(rule)
        if rule.hides and tracked and self._environment:
            # To git these are now binary, so that its diffs and searches don't print them.
            with (self._home / ".config/git/attributes").open("a", errors="surrogateescape") as attributes:
                attributes.writelines(f"{glob_for(path, self.boundary.repository.root)} -diff\n" for path in tracked)

    def why_protected(self, path: Path) -> str | None:
        return self.boundary.why_protected(path)

    def allow_reading(self, folder: Path) -> None:
        self.boundary.readable.append(folder)

    def locate(self, path: str, *, write: bool = False, call: Call | None = None) -> Path:
        real = self.boundary.locate(path, write=write, permits=call.permits if call else ())
        if write and not (call and call.approved) and (reason := self.why_protected(real)):
            raise ToolError(f"{path} is read-only to you, because {reason}. Tell the user if it must change.")
        return real

    def write(self, path: str, content: bytes, call: Call) -> Path:
        """Replace the file in one step, so that a crash leaves the old one or the new one."""
        real = self.locate(path, write=True, call=call)
        if real.exists() and not (real.is_file() and os.access(real, os.W_OK)):
            raise ToolError(f"{path} is {'read-only' if real.is_file() else 'not a regular file'}.")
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

    async def run(
        self,
        command: str,
        *,
        timeout: float,
        args: Sequence[str] = (),
        stdin: str = "",
        folder: Path | None = None,
        env: Mapping[str, str] | None = None,
        network: bool = False,
        read_only: bool = False,
        errors_apart: bool = False,
        permits: Collection[str] = (),
    ) -> Output:
        if "\0" in command:
            raise ToolError("The command holds a NUL character, which no shell can take.")
        authorship = None if read_only else self.checkpoints.authorship
        policy = self._policy(command, folder, permits, network=network, read_only=read_only)
        observer: Tracker | Untracked
        if self.tier.tracks_writes:
            observer = Tracker(policy, self.tier, authorship)
        else:
            observer = Untracked(policy, self.tier, authorship, self._scratch, self._displaced, parse(command))

        ours, theirs = socket.socketpair()
        with ours, ExitStack() as held:
            source = held.enter_context(self._holding(command)).fileno()
            argv = [self._bash, "-c", _READ_AND_RUN.format(source), "bash", *args]
            async with AsyncExitStack() as last, observer.observing() as (tracker, if_orphaned, variables):
                launch = held.enter_context(self.tier.wrap(argv, replace(policy, tracker=tracker)))
                with theirs:
                    process = await asyncio.create_subprocess_exec(
                        *[*SUPERVISOR, str(theirs.fileno()), str(len(if_orphaned)), *if_orphaned, *launch.argv],
                        cwd=policy.folder,
                        env={**self._environment, **variables, **(env or {})},
                        stdin=held.enter_context(self._holding(stdin)) if stdin else subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.PIPE if errors_apart else subprocess.STDOUT,
                        pass_fds=[theirs.fileno(), source, *launch.descriptors],
                        start_new_session=True,
                    )
                ours.setblocking(False)
                # The supervisor stays until all is put back, to do that itself if this process dies first.
                last.push_async_callback(process.communicate)
                last.callback(_tell_supervisor, ours, _STOP + _DISMISS)
                output = await _finish(process, ours, timeout)
        return self._explained(output, policy, observer)

    def _policy(
        self, command: str, folder: Path | None, permits: Collection[str], *, network: bool, read_only: bool
    ) -> Policy:
        # What git does to protected files is checked afterwards, which takes a checkpoint.
        lends = GIT_BRINGS in permits and self.checkpoints.authorship is not None
        if lends and not self.tier.tracks_writes:
            lends = any(part.brings_files for part in parse(command).commands)
        lends = lends and os.path.lexists(self.boundary.repository.root / ".git")
        policy = self.boundary.policy(self.tier, self._temporary, permits, read_only=read_only, lends=lends)
        is_visible = folder and inside(folder, [*policy.writable, *policy.readable])
        return replace(policy, folder=folder if folder and is_visible else self.root, network=self.network or network)

    def _explained(self, output: Output, policy: Policy, observer: "Tracker | Untracked") -> Output:
        notes, spared = [*output.notes, *observer.notes(self.root)], ", and ".join(list(observer.spared)[:3])
        # A shell line can succeed as a whole although one of its commands was refused.
        may_be_denied = output.exit_code != 0 or _A_REFUSAL.search(output.text[:5000] + output.text[-5000:])
        if spared:
            notes.append(NEEDS_APPROVAL.format(reason=spared))
        elif may_be_denied and self.tier.name != "off" and notes == list(output.notes):
            notes += explain_denials(output, policy, self.root, self._home, has_loopback=self.tier.has_loopback)
        return replace(output, notes=tuple(notes), needs_approval=spared)

    @contextmanager
    def _holding(self, text: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile(dir=self._temporary) as file:
            file.write(text.encode(errors="replace"))
            file.seek(0)
            yield file


class _Capture:
    """The head and the tail of a stream of any length."""

    def __init__(self) -> None:
        self.head = bytearray()
        self.tail = bytearray()
        self.size = 0

    async def read(self, stream: asyncio.StreamReader) -> None:
        while self.size < MAX_OUTPUT and (chunk := await stream.read(1 << 20)):
            self.size += len(chunk)
            (self.head if len(self.head) < KEPT_OUTPUT // 2 else self.tail).extend(chunk)
            del self.tail[: -KEPT_OUTPUT // 2]

    def text(self) -> str:
        lost = self.size - len(self.head) - len(self.tail)
        gap = f"\n[... {lost:,} bytes left out ...]\n".encode() if lost else b""
        return (self.head + gap + self.tail).decode(errors="replace")


async def _finish(process: asyncio.subprocess.Process, line: socket.socket, timeout: float) -> Output:
    """Wait for the shell to exit. However this ends, none of the command's processes is left."""
    out, errors = _Capture(), _Capture()
    pipes = ((out, process.stdout), (errors, process.stderr))
    reading = [asyncio.create_task(capture.read(pipe)) for capture, pipe in pipes if pipe]
    try:
        done, _ = await asyncio.wait(reading, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        _tell_supervisor(line, _STOP)
        status = await asyncio.get_running_loop().sock_recv(line, 16)
        await asyncio.wait(reading, timeout=1)
        for task in reading:
            task.cancel()
        await asyncio.wait(reading)
    if done and max(out.size, errors.size) < MAX_OUTPUT:
        return Output(int(status) if status else 137, out.text(), (), errors.text())
    why = (
        f"was ended for printing over {MAX_OUTPUT:,} bytes" if done else f"timed out after {timeout:g} s and was ended"
    )
    return Output(None, out.text(), (f"The command {why}.",), errors.text())


def _tell_supervisor(line: socket.socket, word: bytes) -> None:
    with suppress(OSError):
        line.send(word)
