"""Running one command under a supervisor, with bounded time and output."""

import asyncio
import socket
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

from sprag.core.processes import SUPERVISOR
from sprag.core.protocols import Output
from sprag.workspace.sandbox.launch import Launch

KEPT_OUTPUT = 8_000_000
MAX_OUTPUT = 256_000_000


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


@asynccontextmanager
async def supervised(
    launch: Launch,
    folder: Path,
    environment: Mapping[str, str],
    stdin: IO[bytes] | None,
    if_orphaned: Sequence[str],
    *,
    errors_apart: bool,
) -> AsyncIterator["Command"]:
    """Start a command. If this process dies inside the block, the supervisor ends it and runs `if_orphaned`."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *[*SUPERVISOR, str(theirs.fileno()), str(len(if_orphaned)), *if_orphaned, *launch.argv],
                cwd=folder,
                env=environment,
                stdin=stdin or subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if errors_apart else subprocess.STDOUT,
                pass_fds=[theirs.fileno(), *launch.descriptors],
                start_new_session=True,
            )
        ours.setblocking(False)
        command = Command(process, ours)
        try:
            yield command
        finally:
            command.say(b"sd")
            await process.communicate()


class Command:
    def __init__(self, process: asyncio.subprocess.Process, line: socket.socket) -> None:
        self._process = process
        self._line = line

    def say(self, word: bytes) -> None:
        """`s` stops the command, and `d` dismisses the supervisor."""
        try:
            self._line.send(word)
        except OSError:
            return

    async def finish(self, timeout: float) -> Output:
        """Wait for the shell to exit. However this ends, none of the command's processes is left."""
        out, errors = _Capture(), _Capture()
        pipes = ((out, self._process.stdout), (errors, self._process.stderr))
        reading = [asyncio.create_task(capture.read(pipe)) for capture, pipe in pipes if pipe]
        try:
            done, _ = await asyncio.wait(reading, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.say(b"s")
            status = await asyncio.get_running_loop().sock_recv(self._line, 16)
            await asyncio.wait(reading, timeout=1)
            for task in reading:
                task.cancel()
            await asyncio.wait(reading)
        if done and max(out.size, errors.size) < MAX_OUTPUT:
            return Output(int(status) if status else 137, out.text(), (), errors.text())
        why = (
            f"was ended for printing over {MAX_OUTPUT:,} bytes"
            if done
            else f"timed out after {timeout:g} s and was ended"
        )
        return Output(None, out.text(), (f"The command {why}.",), errors.text())
