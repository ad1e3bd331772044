"""A workspace on this machine, for the length of one run: its files, and its commands under a supervisor."""

import asyncio
import io
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO

from dotenv.parser import parse_stream

from sprag.core.protocols import Output
from sprag.errors import ToolError, UsageError
from sprag.util.paths import inside, private_folder, remove_folder, run_folder, state_folder, workspace_state
from sprag.util.programs import SUPERVISOR, script, trusted_program
from sprag.util.text import passwords_in, short_hash
from sprag.workspace import protect
from sprag.workspace.boundary import SECRET_GLOBS, Boundary, Policy, Sandbox, check_workspace, explain_denials
from sprag.workspace.checkpoints import CheckpointStore
from sprag.workspace.sandbox import Tier, choose_tier
from sprag.workspace.toolchains import environment, write_git_settings

KEPT_OUTPUT = 8_000_000
MAX_OUTPUT = 256_000_000
_STOP, _DISMISS = b"s", b"d"
_PUT_BACK = script(Path(protect.__file__))
# The command arrives on a descriptor: an argument has a size limit, and `pkill -f` would match it.
_READ_AND_RUN = 'IFS= read -r -d "" -u {0} SPRAG_COMMAND; exec {0}<&-; eval "$SPRAG_COMMAND"'


@contextmanager
def open_workspace(root: Path, project: Path, sandbox: Sandbox, run_id: str) -> Iterator["LocalWorkspace"]:
    check_workspace(root)
    scratch = private_folder(state_folder() / "scratch") / short_hash(run_id)
    remove_folder(scratch)
    try:
        workspace = LocalWorkspace(root, project, sandbox, run_id, scratch)
        with closing(workspace.checkpoints):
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
        self._protected = private_folder(scratch / "protected")
        self._caches = private_folder(workspace_state(root) / "caches")
        self.boundary = Boundary(root, project, sandbox, [self._home, self._temporary, self._caches], self.outputs)
        self.checkpoints = CheckpointStore(root, run_id, self.boundary.repository, self.boundary.note_changes)
        self._secrets: dict[str, str] = {}
        self._secrets_read: set[tuple[Path, int]] = set()
        self.secrets()

    def prepare(self) -> None:
        """Choose the sandbox and set up its environment ahead of the first command, which reports any failure."""
        with suppress(UsageError):
            self.tier, self._bash, self._environment  # noqa: B018

    @cached_property
    def tier(self) -> Tier:
        return choose_tier(self.sandbox.tier, self.root)

    @cached_property
    def _bash(self) -> str:
        return trusted_program("bash", self.root) or "/bin/bash"

    @cached_property
    def _environment(self) -> dict[str, str]:
        write_git_settings(self._home, self.boundary.repository, SECRET_GLOBS)
        return environment(self.project, self._home, self._temporary, self._caches, self.sandbox.env)

    def protect(self, path: Path, reason: str) -> None:
        self.boundary.protect(path, reason)

    def secrets(self) -> Mapping[str, str]:
        """The values in secret files. They stay listed when their file changes or goes, since a copy may be about."""
        for path in self.boundary.secret_files():
            with suppress(OSError):
                if (version := (path, path.stat().st_ctime_ns)) not in self._secrets_read:
                    self._secrets_read.add(version)
                    text = path.read_text("utf-8-sig", errors="replace")
                    self._secrets |= dict.fromkeys(passwords_in(text), "PASSWORD")
                    bindings = parse_stream(io.StringIO(text))
                    self._secrets |= {bound.value: bound.key for bound in bindings if bound.key and bound.value}
        return self._secrets

    def why_protected(self, path: Path) -> str | None:
        return self.boundary.why_protected(path)

    def allow_reading(self, folder: Path) -> None:
        self.boundary.readable.append(folder)

    def locate(self, path: str, *, write: bool = False, approved: bool = False) -> Path:
        real = self.boundary.locate(path, write=write)
        if write and not approved and (reason := self.why_protected(real)):
            raise ToolError(f"{path} is read-only to you, because {reason}. Tell the user if it must change.")
        return real

    def write(self, path: str, content: bytes, *, approved: bool = False) -> Path:
        """Replace the file in one step, so that a crash leaves the old one or the new one."""
        real = self.locate(path, write=True, approved=approved)
        if real.exists() and not (real.is_file() and os.access(real, os.W_OK)):
            raise ToolError(f"{path} is {'read-only' if real.is_file() else 'not a regular file'}.")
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
    ) -> Output:
        if "\0" in command:
            raise ToolError("The command holds a NUL character, which no shell can take.")
        policy = self._policy(folder or self.root, network=network, read_only=read_only)
        # Read-only commands run side by side, and have nothing to put back.
        manifest = self._protected / ("nothing.json" if read_only else "manifest.json")
        protect.remember(manifest, self.tier.cannot_protect(policy), list(policy.writable), self._displaced)
        if_orphaned = [*_PUT_BACK, str(manifest)]

        ours, theirs = socket.socketpair()
        with ours, ExitStack() as held:
            source = held.enter_context(self._holding(command)).fileno()
            argv = [self._bash, "-c", _READ_AND_RUN.format(source), "bash", *args]
            launch = held.enter_context(self.tier.wrap(argv, policy))
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *[*SUPERVISOR, str(theirs.fileno()), str(len(if_orphaned)), *if_orphaned, *launch.argv],
                    cwd=policy.folder,
                    env={**self._environment, **(env or {})},
                    stdin=held.enter_context(self._holding(stdin)) if stdin else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE if errors_apart else subprocess.STDOUT,
                    pass_fds=[theirs.fileno(), source, *launch.descriptors],
                    start_new_session=True,
                )
            ours.setblocking(False)
            try:
                output = await _finish(process, ours, timeout)
            finally:
                undone = protect.put_back(manifest)
                _tell_supervisor(ours, _STOP + _DISMISS)
                await process.communicate()

        notes = list(output.notes)
        if self.tier.name != "off":
            notes += explain_denials(output, policy, self.root, self._home, has_loopback=self.tier.has_loopback)
        if undone:
            names = ", ".join(os.path.relpath(path, self.root) for path in undone)
            notes.append(f"The sandbox put back {names}: read-only to you. The changed copy is in {self._displaced}.")
        return replace(output, notes=tuple(notes))

    def _policy(self, folder: Path, *, network: bool, read_only: bool) -> Policy:
        boundary = self.boundary
        everything = [*boundary.writable, *boundary.readable]
        return Policy(
            writable=boundary.private if read_only else boundary.writable,
            readable=everything if read_only else boundary.readable,
            hidden=boundary.hidden(),
            protected=[] if read_only else boundary.protected(),
            temporary=self._temporary,
            folder=folder if inside(folder, everything) else self.root,
            network=self.network or network,
        )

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
