"""`--branch`: a run in a git worktree of its own, which leaves its work on a branch."""

import asyncio
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from sprag.errors import SpragError, UsageError
from sprag.project.files import Project
from sprag.util.git import Git, GitError, Repository
from sprag.util.paths import CACHES, HARNESS_FILES, child, from_root, private_folder, state_folder
from sprag.util.programs import trusted_program
from sprag.util.text import short_hash, some
from sprag.workspace import Sandbox, open_workspace
from sprag.workspace.dependencies import Lendable, lend_dependencies

# It runs in the sandbox, since the model could have named a script of its own as a filter in .gitattributes.
_COMMIT = """message=$1 branch=refs/heads/$2; shift 2
git add -A --sparse . && git reset -q -- "$@" || exit
git diff --cached --quiet || git commit -q --no-verify -m "$message" || exit
git merge-base --is-ancestor "$branch" HEAD || { echo "the agent left for an unrelated commit"; exit 1; }
git update-ref "$branch" HEAD"""


@dataclass(frozen=True)
class Branch:
    project: Project
    name: str
    run_id: str

    @property
    def checkout(self) -> Path:
        return state_folder() / "worktrees" / short_hash(self.run_id)

    def _git(self, *args: str, folder: Path | None = None) -> str:
        try:
            git = Git(folder or self.project.root, trusted_program("git", self.project.root))
            return os.fsdecode(git.run(*args)).strip()
        except GitError as error:
            raise UsageError(f"--branch {self.name}: {error}") from None

    def open(self, *, new: bool) -> Project:
        """The project as the run sees it. It starts from the last commit, with the user's own harness files."""
        if not (self.project.root / ".git").exists():
            raise UsageError(f"--branch needs a git repository, and {self.project.root} is not one.")
        self._git("check-ref-format", "--branch", self.name)
        private_folder(self.checkout.parent)
        if self.checkout.exists():
            self._git("switch", "--quiet", self.name, folder=self.checkout)
        elif new:
            self._git("worktree", "add", "--quiet", "-b", self.name, str(self.checkout), "HEAD")
        else:
            self._git("worktree", "add", "--quiet", str(self.checkout), self.name)
        self._add_submodules(Path())
        seen = replace(self.project, checkout=self.checkout)
        seen.moved(self.project.workspace).mkdir(parents=True, exist_ok=True)
        for path in self._uncommitted():
            if not (copy := seen.moved(path)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy, follow_symlinks=False)
        lend_dependencies(self.project.root, self.checkout)
        return seen

    def _add_submodules(self, below: Path) -> None:
        """Check out each submodule that the user has, from their own copy of it, so that this needs no network."""
        folder = self.checkout / below
        listing = ["config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$"]
        listed = Repository.at(folder).names(*listing) if (folder / ".gitmodules").is_file() else []
        for key, _, path in (entry.partition("\n") for entry in listed):
            name, source = key.removesuffix(".path"), self.project.root / below / path
            if (source / ".git").exists() and (folder / path).is_dir() and not (folder / path / ".git").exists():
                local = [f"{name}.url={source}", f"{name}.active=true", "protocol.file.allow=always"]
                options = [word for setting in local for word in ("-c", setting)]
                self._git(*options, "submodule", "--quiet", "update", "--checkout", "--", path, folder=folder)
                self._add_submodules(below / path)

    def _uncommitted(self) -> list[Path]:
        folders = from_root(self.project.root, self.project.workspace)
        paths = [str(path) for folder in folders for name in HARNESS_FILES if (path := child(folder, name))]
        listed = self._git("ls-files", "-z", "--others", "--", *paths) if paths else ""
        return [self.project.root / name for name in listed.split("\0") if name and not name.endswith("/")]

    def _is_as_the_user_has_it(self, submodule: Path) -> bool:
        copy, theirs = (Repository.at(top / submodule) for top in (self.checkout, self.project.root))
        if not (copy.folders and theirs.folders) or copy.without_programs().ask("status", "--porcelain"):
            return False
        return all(map(theirs.has_commit, copy.tips()))

    def has_uncommitted_work(self) -> bool:
        return bool(self._git("status", "--porcelain", "--untracked-files=no"))

    def close(self, task: str, status: str, sandbox: Sandbox) -> str:
        """Commit what is left, and let go of the branch. The worktree stays only if it holds more than the commit."""
        if status == "waiting":
            return f"The run's worktree for the branch {self.name} is {self.checkout}."
        names = [str(path.relative_to(self.project.root)) for path in self._uncommitted()]
        lendable = Lendable(self.project.root)
        names += lendable.generated()
        installed = lendable.installed()
        lent = [name for name in names if _same(self.project.root / name, self.checkout / name)]
        subject = " ".join(task.split())[:70] if status == "completed" else f"Unfinished: {' '.join(task.split())[:58]}"
        with open_workspace(self.checkout, self.checkout, sandbox, f"{self.run_id}~branch") as workspace:
            args = [
                f"{subject}\n\nSprag run {self.run_id}: {status}.",
                self.name,
                ".git",
                *lent,
                *installed,
            ]
            output = asyncio.run(workspace.run(_COMMIT, timeout=600, args=args))
        if output.exit_code != 0:
            raise SpragError(f"The work is not on {self.name} ({output.text.strip()}). It is in {self.checkout}.")
        excluded = [f":(exclude,literal){name}" for name in installed]
        others = self._git("ls-files", "-z", "--others", "--", ".", *excluded, folder=self.checkout).split("\0")
        ignored = [name for name in others if name and name not in lent and not CACHES & set(Path(name).parts)]
        # A commit holds only a pointer to a repository inside this one.
        inner = [path.parent.relative_to(self.checkout) for path in self.checkout.glob("*/**/.git")]
        nested = [str(folder) for folder in inner if not self._is_as_the_user_has_it(folder)]
        if ignored or nested:
            self._git("switch", "--quiet", "--detach", folder=self.checkout)
            return f"The work is on the branch {self.name}, except for {some(nested + ignored)}. See {self.checkout}."
        self._git("worktree", "remove", "--force", str(self.checkout))
        return f"The work is on the branch {self.name}."


def _same(one: Path, other: Path) -> bool:
    return one.is_symlink() or (other.is_file() and one.read_bytes() == other.read_bytes())
