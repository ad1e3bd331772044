"""What the sandbox must know about the user's git repository."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sprag.workspace.toolchains import trusted_program

# The whole environment for git on Sprag's own repositories, where no setting of the user's may apply.
ISOLATED = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "LC_ALL": "C"}
# Through each of these, a later git command of the user's could be made to run code outside the sandbox.
_STEERING = ("config", "config.worktree", "commondir", "hooks")
_INNER = ("worktrees/*/HEAD", "modules/*/HEAD", "modules/*/*/HEAD", "modules/*/*/*/HEAD")
_REPOSITORY_VARIABLES = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"}


@dataclass(frozen=True)
class Repository:
    """`folders` are the git directories that a commit writes to: two in a linked worktree, none without git."""

    root: Path
    git: str | None
    folders: tuple[Path, ...] = ()

    @classmethod
    def at(cls, root: Path) -> Self:
        bare = cls(root, trusted_program("git", root))
        dot_git = root / ".git"
        if not dot_git.is_file():
            return cls(root, bare.git, (dot_git,)) if dot_git.is_dir() and not dot_git.is_symlink() else bare
        found = bare.ask("rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir").splitlines()
        folders = tuple(dict.fromkeys(Path(line).resolve() for line in found))
        return cls(root, bare.git, folders) if folders and bare._is_known_to(folders[0]) else bare

    def _is_known_to(self, folder: Path) -> bool:
        """A `.git` file can point anywhere. A real worktree or submodule is pointed back at."""
        if (folder / "gitdir").is_file():
            return (folder / (folder / "gitdir").read_text().strip()).resolve() == self.root / ".git"
        worktree = self.ask("config", "core.worktree")
        return bool(worktree) and (folder / worktree).resolve() == self.root

    def ask(self, *args: str) -> str:
        """The output of a git command that only reads, or nothing if it fails."""
        if self.git is None:
            return ""
        environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
        command = [self.git, "-c", "core.fsmonitor=false", "--no-optional-locks", *args]
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
        return os.fsdecode(done.stdout).removesuffix("\n") if done.returncode == 0 else ""

    def steering_files(self) -> list[Path]:
        folders = list(self.folders)
        for folder in self.folders:
            folders += [head.parent for glob in _INNER for head in folder.glob(glob) if "logs" not in head.parts[-2:]]
        files = [folder / name for folder in folders for name in _STEERING]
        if (self.root / ".git").is_file():
            files.append(self.root / ".git")
        if self.folders and (hooks := self.ask("config", "--type=path", "core.hooksPath")):
            files.append(Path(os.path.normpath(self.root / hooks)))
        return files

    def tracks(self, paths: list[Path]) -> set[Path]:
        if not (self.folders and paths):
            return set()
        listed = self.ask("--literal-pathspecs", "ls-files", "-z", "--", *map(str, paths))
        return {self.root / name for name in listed.split("\0") if name}

    def ignored(self) -> list[str]:
        listed = self.ask("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        return [name.rstrip("/") for name in listed.split("\0") if name and self.folders]

    def tips(self) -> tuple[str, ...]:
        """HEAD, then the latest commits that other refs point to."""
        head = self.ask("rev-parse", "--verify", "--quiet", "HEAD") if self.folders else ""
        others = self.ask("rev-list", "--no-walk", "--all").split()[:200] if head else []
        return tuple(dict.fromkeys([head, *others])) if head else ()

    def ever_had(self, commits: Sequence[str], path: Path, line: str) -> bool:
        search = [
            "--literal-pathspecs",
            "log",
            "-1",
            "--format=%h",
            "--no-textconv",
            "--no-show-signature",
            f"-S{line}",
        ]
        return bool(commits and "\0" not in line and self.ask(*search, "--ignore-missing", *commits, "--", str(path)))

    def global_ignores(self) -> bytes:
        default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "git" / "ignore"
        path = Path(self.ask("config", "--global", "--type=path", "core.excludesFile") or default)
        return path.read_bytes() if os.path.isfile(path) else b""


def steering_files_of_nested(dot_git: Path) -> list[Path]:
    return [dot_git] if dot_git.is_file() else [dot_git / name for name in _STEERING]
