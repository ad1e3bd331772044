"""Building a copy of a project, for a served run or a trial. What is put in it can't lead outside it."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Self

from sprag.errors import UsageError
from sprag.util.git import Git, Repository
from sprag.util.paths import INSTALLED, private_folder, remove_folder, state_folder, workspace_state
from sprag.util.programs import trusted_program
from sprag.util.text import short_hash
from sprag.workspace import Sandbox
from sprag.workspace.apply import apply
from sprag.workspace.tree import Blobs, Tree, changes_between

_IDENTITY = ("-c", "user.name=Sprag", "-c", "user.email=sprag@localhost")
_NO_CONVERSION = "* -text -eol -filter -ident -working-tree-encoding\n"


@dataclass(frozen=True)
class Copy:
    """The copy at `root` of the project at `original`. The folder above `root` is the copy's too."""

    root: Path
    original: Path

    @classmethod
    @contextmanager
    def temporary(cls, original: Path) -> Iterator[Self]:
        copy = cls(Path(tempfile.mkdtemp(prefix="sprag-")).resolve() / "project", original)
        copy.root.mkdir()
        try:
            yield copy
        finally:
            copy.remove()

    @property
    def git(self) -> Git:
        return Git(self.root, trusted_program("git", self.original), isolated=True, options=_IDENTITY)

    def fill(self, tree: Tree, blobs: Blobs) -> None:
        private_folder(self.root.parent)
        self.root.mkdir(exist_ok=True)
        apply(self.root, changes_between({}, tree), blobs)

    def put(self, name: str | Path, content: bytes | None, *, executable: bool = False) -> None:
        """Write or delete one path."""
        path = self.root / name
        in_git = ".git" in PurePath(os.path.relpath(path, self.root).lower()).parts
        if not path.parent.resolve().is_relative_to(self.root) or path.name == ".." or in_git:
            raise UsageError(f"The file {os.path.relpath(path, self.root)!r} would lie outside its workspace.")
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o755 if executable else 0o644)

    def overlay(self, target: Path, source: Path | None) -> None:
        """Copy the regular files of a folder over a folder of the copy."""
        if source is None or source.is_symlink():
            return
        for path in (Path(folder, name) for folder, _, names in os.walk(source) for name in names):
            if path.is_file() and not path.is_symlink():
                self.put(target / path.relative_to(source), path.read_bytes(), executable=os.access(path, os.X_OK))

    def new_repository(self) -> None:
        """Give the copy an empty repository, in place of any that it has."""
        remove_folder(self.root / ".git")
        self.git.run("init", "--quiet", "--template=", "--initial-branch=main")
        (self.root / ".git/info").mkdir(exist_ok=True)
        (self.root / ".git/info/exclude").write_text("".join(f"{name}\n" for name in sorted(INSTALLED)))

    def share_history(self, commit: str, *, check_out: bool = False) -> bool:
        """Give the copy a repository at this commit, which reads the original's objects. Return whether it has it."""
        original = Repository.at(self.original)
        if not (original.folders and original.has_commit(commit)):
            return False
        self.new_repository()
        (self.root / ".git/objects/info/alternates").write_text(f"{original.folders[-1] / 'objects'}\n")
        if (shallow := original.folders[-1] / "shallow").is_file():
            shutil.copy(shallow, self.root / ".git")
        if check_out:
            (self.root / ".git/info/attributes").write_text(_NO_CONVERSION)
        self.git.run("reset", "--quiet", "--hard" if check_out else "--mixed", commit)
        return True

    def remove(self, *workspaces: Path) -> None:
        """Delete the copy, with the checkpoints, caches and locks of its root and of these folders in it."""
        remove_folder(self.root.parent)
        for workspace in (self.root, *workspaces):
            remove_folder(workspace_state(workspace))
            for folder in (workspace, *workspace.parents):
                if folder.is_relative_to(self.root.parent):
                    (state_folder() / "locks" / short_hash(folder)).unlink(missing_ok=True)


def in_a_copy(sandbox: Sandbox, project: Path, borrowed: Sequence[Path]) -> Sandbox:
    """A project's sandbox with no further folder writable, so that work in a scratch copy leaves nothing behind."""
    readable = [(project / Path(name).expanduser()).resolve() for name in (*sandbox.read, *sandbox.write)]
    return replace(sandbox, read=[*readable, *borrowed], write=(), outside=False, original=project)
