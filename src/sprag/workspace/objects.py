"""Reading and writing git objects. They are only bytes here: no attribute or filter can change them."""

import io
import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, cast

from sprag.core.effects import Change, Entry
from sprag.errors import RunFailed
from sprag.util.git import Git
from sprag.workspace.tree import Tree

_UNSAFE_IN_PATH = re.compile(rb'[\x00-\x1f"\\]')


class Objects:
    """The objects of one git directory."""

    def __init__(self, folder: Path, program: str | None) -> None:
        self.folder = folder
        options = (f"--git-dir={folder}", "-c", "core.compression=1", "-c", "core.ignoreCase=false")
        self.git = Git(Path("/"), program, isolated=True, options=options)

    def has(self, name: str) -> bool:
        return bool(self.git.ask("cat-file", "-t", name))

    def contents(self, entries: Sequence[Entry | None]) -> Iterator[bytes]:
        with self._reading([entry.blob for entry in entries if entry and entry.blob]) as output:
            for entry in entries:
                if entry and entry.blob:
                    yield output.read(_size(output, entry.blob))
                    output.read(1)
                else:
                    yield b""

    def keep(self, content: Path | bytes, refs: str) -> str:
        """Store bytes, or a file of any size, under a ref in the folder `refs`, and return its id."""
        source, data = ("--stdin", content) if isinstance(content, bytes) else (str(content), b"")
        blob = self.git.run("hash-object", "-w", "--no-filters", source, stdin=data).decode().strip()
        self.git.run("update-ref", f"{refs}/{blob}", blob)
        return blob

    def write_out(self, blob: str, file: IO[bytes]) -> None:
        """Copy a blob of any size to a file."""
        with self._reading([blob]) as output:
            size = _size(output, blob)
            while file.tell() < size:
                if not file.write(output.read(min(size - file.tell(), 1 << 20))):
                    raise missing(blob)

    @contextmanager
    def _reading(self, blobs: Sequence[str]) -> Iterator[IO[bytes]]:
        if not blobs:
            yield io.BytesIO()
            return
        with tempfile.TemporaryFile() as wanted:
            wanted.write("".join(f"{blob}\n" for blob in blobs).encode())
            wanted.seek(0)
            with self.git.start("cat-file", "--batch", stdin=wanted, errors=subprocess.DEVNULL) as process:
                assert process.stdout
                yield process.stdout

    def listing(self, tree: str) -> Tree:
        """The files and links of a tree or commit, with the modes that git keeps."""
        if not self.has(tree):
            raise missing(tree)
        rows = [row.partition("\t") for row in self.git.names("ls-tree", "-r", "-z", tree)]
        return {name: Entry(int(facts[:6], 8), facts.split()[2]) for facts, _, name in rows if " blob " in facts}

    @contextmanager
    def importing(self) -> Iterator["Import"]:
        """git is started only if something is written."""
        with ExitStack() as held:
            yield Import(lambda: held.enter_context(self._fast_import()))

    @contextmanager
    def _fast_import(self) -> Iterator[subprocess.Popen[bytes]]:
        with (
            tempfile.TemporaryFile() as errors,
            self.git.start("fast-import", "--quiet", "--force", "--done", "--depth=0", errors=errors) as process,
        ):
            with suppress(BrokenPipeError):
                yield process
            process.communicate()
            if process.returncode:
                errors.seek(0)
                raise RunFailed(f"A checkpoint could not be saved: {errors.read(500).decode(errors='replace')}")


class Import:
    """One `git fast-import`: some blobs, then one commit."""

    def __init__(self, start: Callable[[], subprocess.Popen[bytes]]) -> None:
        self._process = cache(start)

    @property
    def _writer(self) -> IO[bytes]:
        return cast(IO[bytes], self._process().stdin)

    def blob(self, data: bytes) -> None:
        self._writer.write(b"blob\ndata %d\n%b\n" % (len(data), data))

    def commit(self, ref: str, parent: bool, tree: str, changes: Sequence[Change]) -> str:
        """Commit `tree` with the changes made to it, and return the new tree."""
        lines = [f"commit {ref}\ncommitter Sprag <> 0 +0000\ndata 0\n".encode()]
        if parent:
            lines.append(f"from {ref}^0\n".encode())
        lines.append(f'M 040000 {tree} ""\n'.encode() if tree else b"deleteall\n")
        lines += [b"D %b\n" % quoted(change.name) for change in changes if change.before and change.before.blob]
        for change in changes:
            if change.after and change.after.blob:
                lines.append(
                    b"M %o %b %b\n" % (git_mode(change.after), change.after.blob.encode(), quoted(change.name))
                )
        self._writer.write(b"".join(lines) + b'ls ""\n\ndone\n')
        self._writer.flush()
        answer = cast(IO[bytes], self._process().stdout).readline().split()
        return answer[2].decode() if len(answer) > 2 else ""


def _size(output: IO[bytes], blob: str) -> int:
    header = output.readline().split()
    if header[1:2] != [b"blob"]:
        raise missing(blob)
    return int(header[2])


def git_mode(entry: Entry) -> int:
    return 0o120000 if stat.S_ISLNK(entry.mode) else 0o100755 if entry.mode & 0o100 else 0o100644


def quoted(name: str) -> bytes:
    """A path as git writes an unusual one."""
    return b'"%b"' % _UNSAFE_IN_PATH.sub(lambda found: b"\\%03o" % found[0][0], os.fsencode(name))


def missing(blob: str) -> RunFailed:
    return RunFailed(f"A checkpoint is missing (object {blob[:12]}): it was pruned or deleted. Nothing was changed.")
