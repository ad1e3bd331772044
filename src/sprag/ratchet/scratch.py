"""Building a case's workspace in a scratch folder. A case may come from a clone, so nothing in it can lead outside."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sprag.core import state
from sprag.core.errors import SpragError, UsageError
from sprag.core.paths import child
from sprag.project import Project
from sprag.ratchet.cases import Case
from sprag.workspace.repository import ISOLATED, Repository
from sprag.workspace.toolchains import trusted_program

_IDENTITY = ["-c", "user.name=Sprag", "-c", "user.email=sprag@localhost"]
_NO_CONVERSION = "* -text -eol -filter -ident -working-tree-encoding\n"


class CommitGone(SpragError):
    pass


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A path for a project, which is deleted afterwards."""
    top = Path(tempfile.mkdtemp(prefix="sprag-")).resolve()
    try:
        yield top / "project"
    finally:
        state.remove_folder(top)


class Checkout:
    """A folder under a throwaway repository, which borrows the objects of the project's."""

    def __init__(self, folder: Path, project: Project) -> None:
        self.folder = folder
        self._program = trusted_program("git", project.root) or "git"
        objects = [str(common / "objects") for common in Repository.at(project.root).folders[-1:]]
        self._environment = ISOLATED | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": "".join(objects)}
        folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet", "--template=", "--initial-branch=main")
        (folder / ".git/info").mkdir(exist_ok=True)
        (folder / ".git/info/attributes").write_text(_NO_CONVERSION)

    def git(self, *args: str, stdin: bytes = b"") -> bytes:
        command = [self._program, *_IDENTITY, *args]
        done = subprocess.run(command, cwd=self.folder, env=self._environment, input=stdin, capture_output=True)
        if done.returncode:
            raise SpragError(f"git {args[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def start_from(self, commit: str) -> None:
        try:
            self.git("cat-file", "-e", f"{commit}^{{commit}}")
        except SpragError:
            raise CommitGone(gone(commit)) from None
        self.git("read-tree", "--reset", "-u", commit)

    def tree(self) -> str:
        self.git("add", "--all", "--force")
        return self.git("write-tree").decode().strip()

    def start_afresh(self, *, repository: bool) -> None:
        """Forget the borrowed history, where a model could find what a trial hides from it."""
        shutil.rmtree(self.folder / ".git")
        self._environment = ISOLATED
        if repository:
            self.git("init", "--quiet", "--template=", "--initial-branch=main")
            self.git("add", "--all")
            self.git("commit", "--quiet", "--allow-empty", "--message=Start")


def gone(commit: str) -> str:
    return f"its commit {commit[:12]} is not in this clone. Fetch it (`git fetch --unshallow`), or cut the case again."


def put(root: Path, name: str, content: bytes | None, *, executable: bool = False) -> None:
    """Write or delete a file below `root`."""
    path = root / name
    if not path.parent.resolve().is_relative_to(root) or path.name == ".." or ".git" in Path(name.lower()).parts:
        raise UsageError(f"The case's file {name!r} would lie outside its workspace.")
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    if content is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if executable else 0o644)


def overlay(root: Path, source: Path | None) -> None:
    """Copy the regular files of one folder over another."""
    for folder, _, names in os.walk(source) if source and not source.is_symlink() else ():
        for path in (Path(folder, name) for name in names):
            if path.is_file() and not path.is_symlink() and source:
                put(root, str(path.relative_to(source)), path.read_bytes(), executable=os.access(path, os.X_OK))


def workspace_of(case: Case, root: Path) -> Path:
    folder = (root / case.table.workspace).resolve()
    if not folder.is_relative_to(root):
        raise UsageError(f"The workspace of the case {case.id} lies outside its project.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build(case: Case, project: Project, root: Path, *, at_the_mistake: bool) -> Checkout:
    checkout = Checkout(root, project)
    try:
        if case.table.commit:
            checkout.start_from(case.table.commit)
        for name in ["start.patch", "before.patch"][: 1 + at_the_mistake]:
            if patch := child(case.folder, name):
                checkout.git("apply", "--unidiff-zero", "--whitespace=nowarn", stdin=patch.read_bytes())
    except SpragError as error:
        raise type(error)(f"The case {case.id} can't be rebuilt: {error}") from None
    workspace = workspace_of(case, root)
    overlay(workspace, child(case.folder, "files"))
    write_all(workspace, case.table.files)
    return checkout


def write_all(root: Path, files: Mapping[str, str | None]) -> None:
    for name, text in files.items():
        put(root, name, None if text is None else text.encode())
