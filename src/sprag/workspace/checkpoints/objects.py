"""The git directory. It only stores bytes: it has no work tree, so no attribute or filter can change them."""

import hashlib
import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from sprag.core.errors import RunFailed
from sprag.core.files import Change, Entry
from sprag.workspace.repository import ISOLATED
from sprag.workspace.toolchains import trusted_program

_UNSAFE_IN_PATH = re.compile(rb'[\x00-\x1f"\\]')


def blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


class Objects:
    def __init__(self, folder: Path, workspace: Path) -> None:
        self.folder = folder
        self._workspace = workspace

    def command(self, *args: str) -> list[str]:
        if (git := trusted_program("git", self._workspace)) is None:
            raise RunFailed("Checkpoints need git. Install it, or do without undo by `--without checkpoints`.")
        return [git, f"--git-dir={self.folder}", "-c", "core.compression=1", *args]

    def git(self, *args: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(self.command(*args), capture_output=True, env=ISOLATED, cwd="/", input=stdin)

    def has(self, name: str) -> bool:
        return self.git("cat-file", "-e", name).returncode == 0

    def _read(self, blobs: Sequence[str]) -> list[bytes]:
        output, contents, position = self.git("cat-file", "--batch", stdin=_lines(blobs)).stdout, [], 0
        for blob in blobs:
            header = output[position : output.find(b"\n", position)]
            if header.split()[1:2] != [b"blob"]:
                raise _missing(blob)
            start = position + len(header) + 1
            position = start + int(header.split()[2]) + 1
            contents.append(output[start : position - 1])
        return contents

    def contents(self, entries: Sequence[Entry | None]) -> list[bytes]:
        """Each entry's bytes; none for a folder, or for what is absent or wasn't copied."""
        blobs = [entry.blob for entry in entries if entry and entry.blob]
        found = iter(self._read(blobs) if blobs else [])
        return [next(found) if entry and entry.blob else b"" for entry in entries]

    def listing(self, tree: str) -> dict[str, Entry]:
        """A checkpoint's files and links, with the modes that git keeps."""
        listed = self.git("ls-tree", "-r", "-z", tree)
        if listed.returncode:
            raise _missing(tree)
        rows = [os.fsdecode(row).partition("\t") for row in listed.stdout.split(b"\0") if row]
        return {name: Entry(int(facts.split()[0], 8), facts.split()[2]) for facts, _, name in rows}

    def require(self, blobs: Sequence[str]) -> None:
        found = self.git("cat-file", "--batch-check", stdin=_lines(blobs)).stdout
        if found.count(b" blob ") != len(blobs):
            raise _missing(next(blob for blob in blobs if f"{blob} blob ".encode() not in found))

    @contextmanager
    def importing(self) -> Iterator["Import"]:
        # In a session of its own, so that Ctrl-C can't leave a checkpoint half made.
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                self.command("-c", "core.ignoreCase=false", "fast-import", "--quiet", "--force", "--done", "--depth=0"),
                env=ISOLATED,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            ) as process,
        ):
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                yield Import(process.stdin, process.stdout)
            process.communicate()
            if process.returncode:
                errors.seek(0)
                raise RunFailed(f"A checkpoint could not be saved: {errors.read(500).decode(errors='replace')}")


class Import:
    """One `git fast-import`: some blobs, then one commit."""

    def __init__(self, writer: IO[bytes], reader: IO[bytes]) -> None:
        self._writer = writer
        self._reader = reader

    def blob(self, data: bytes) -> None:
        self._writer.write(b"blob\ndata %d\n%b\n" % (len(data), data))

    def commit(self, ref: str, parent: bool, tree: str, changes: Sequence[Change]) -> str:
        """Commit `tree` with the changes made to it, and return the new tree."""
        lines = [f"commit {ref}\ncommitter Sprag <> 0 +0000\ndata 0\n".encode()]
        lines += [f"from {ref}^0\n".encode()] if parent else []
        lines.append(f'M 040000 {tree} ""\n'.encode() if tree else b"deleteall\n")
        lines += [b"D %b\n" % _quoted(change.name) for change in changes if change.before and change.before.blob]
        lines += [
            b"M %o %b %b\n" % (_git_mode(change.after), change.after.blob.encode(), _quoted(change.name))
            for change in changes
            if change.after and change.after.blob
        ]
        self._writer.write(b"".join(lines) + b'ls ""\n\ndone\n')
        self._writer.flush()
        answer = self._reader.readline().split()
        return answer[2].decode() if len(answer) > 2 else ""


def _git_mode(entry: Entry) -> int:
    return 0o120000 if stat.S_ISLNK(entry.mode) else 0o100755 if entry.mode & 0o100 else 0o100644


def _quoted(name: str) -> bytes:
    return b'"%b"' % _UNSAFE_IN_PATH.sub(lambda found: b"\\%03o" % found[0][0], os.fsencode(name))


def _lines(blobs: Iterable[str]) -> bytes:
    return "".join(f"{blob}\n" for blob in blobs).encode()


def _missing(blob: str) -> RunFailed:
    return RunFailed(f"A checkpoint is missing (object {blob[:12]}): it was pruned or deleted. Nothing was changed.")
