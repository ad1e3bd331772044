"""Running git outside the sandbox, and reading the user's repository with it."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self

from sprag.errors import SpragError
from sprag.util.programs import trusted_program
from sprag.util.text import as_text

# The whole environment for git on Sprag's own repositories, where no setting of the user's may apply.
_ISOLATED = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
_ISOLATED["GIT_ALLOW_PROTOCOL"] = "none"
# Through each of these, a later git command could be made to run code outside the sandbox, or to read there.
_STEERING = ("config", "config.worktree", "commondir", "hooks", "objects/info/alternates")
_INNER = ("worktrees/*/HEAD", "modules/*/HEAD", "modules/*/*/HEAD", "modules/*/*/*/HEAD")
_REPOSITORY_VARIABLES = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"}


class GitError(SpragError):
    """git is missing, or a command of its failed."""


@dataclass(frozen=True)
class Git:
    """git, started in `root` with `options` ahead of each command. If `isolated`, the user's settings don't apply."""

    root: Path
    program: str | None
    isolated: bool = False
    options: tuple[str, ...] = ("-c", "core.fsmonitor=false", "--no-optional-locks")
    # The index that a git hook was told to look at, which under `commit -a` is not the usual one.
    index: str = ""

    def start(
        self, *args: str, stdin: int | IO[bytes] = subprocess.PIPE, errors: int | IO[bytes] = subprocess.PIPE
    ) -> subprocess.Popen[bytes]:
        if self.program is None:
            raise GitError(
                "git is not installed. Install it, or do without undo, and without the hooks and guards that judge "
                "changes, by `--without checkpoints`."
            )
        own = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
        return subprocess.Popen(
            [self.program, *self.options, *args],
            cwd=self.root,
            env=_ISOLATED if self.isolated else own | ({"GIT_INDEX_FILE": self.index} if self.index else {}),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=errors,
            # Ctrl-C must not leave one of Sprag's own repositories half written.
            start_new_session=self.isolated,
        )

    def run(self, *args: str, stdin: bytes = b"") -> bytes:
        """Return the command's output, or raise `GitError`."""
        with self.start(*args) as process:
            output, errors = process.communicate(stdin)
        if process.returncode:
            raise GitError(f"git {args[0]} failed: {as_text(errors).strip()[-500:]}")
        return output

    def ask(self, *args: str, stdin: str = "") -> str:
        """Return the command's output as text, or nothing if it fails."""
        try:
            return os.fsdecode(self.run(*args, stdin=os.fsencode(stdin))).removesuffix("\n")
        except GitError:
            return ""

    def names(self, *args: str, stdin: str = "") -> list[str]:
        """Return what the command lists with `-z`, or nothing if it fails."""
        return [name for name in self.ask(*args, stdin=stdin).split("\0") if name]


@dataclass(frozen=True)
class Repository(Git):
    """The user's repository. `folders` are its git directories: two in a linked worktree, none without git."""

    folders: tuple[Path, ...] = ()

    @classmethod
    def at(cls, root: Path, *, isolated: bool = False) -> Self:
        bare = cls(root, trusted_program("git", root), isolated)
        dot_git = root / ".git"
        if not dot_git.is_file():
            return replace(bare, folders=(dot_git,)) if dot_git.is_dir() and not dot_git.is_symlink() else bare
        found = bare.ask("rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir").splitlines()
        folders = tuple(dict.fromkeys(Path(line).resolve() for line in found))
        return replace(bare, folders=folders) if folders and bare._is_known_to(folders[0]) else bare

    def has_commit(self, commit: str) -> bool:
        return self.ask("cat-file", "-t", commit) == "commit"

    def latest_commit(self) -> str:
        """HEAD's commit, or nothing before the first. If git refuses the repository, that is an error."""
        if not any((folder / "HEAD").exists() for folder in self.folders):
            return ""  # A sandbox may leave an empty `.git` as a mount point.
        return self.run("rev-list", "--max-count=1", "--ignore-missing", "HEAD").decode().strip()

    def message_of(self, commit: str) -> str:
        return self.ask("log", "-1", "--no-show-signature", "--format=%B", commit)

    def _is_known_to(self, folder: Path) -> bool:
        """Whether a git directory points back here, as a real worktree's or submodule's does."""
        if (folder / "gitdir").is_file():
            return (folder / (folder / "gitdir").read_text().strip()).resolve() == self.root / ".git"
        worktree = self.ask("config", "core.worktree")
        return bool(worktree) and (folder / worktree).resolve() == self.root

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

    def borrowed_objects(self) -> list[Path]:
        """The folders of other repositories' objects that this one reads, as after `git clone --shared`."""
        if not any((folder / "objects/info/alternates").exists() for folder in self.folders):
            return []
        counts = self.ask("-c", "core.quotePath=false", "count-objects", "-v").splitlines()
        folders = [Path(line.removeprefix("alternate: ")) for line in counts if line.startswith("alternate: /")]
        return [folder for folder in folders if folder.name == "objects"]

    def without_programs(self) -> Self:
        """git with no hooks and no filters, which may be the workspace's own scripts."""
        filters = {key.rpartition(".")[0] for _, key, _ in self.settings() if key.startswith("filter.")}
        off = [f"{name}.{setting}" for name in filters for setting in ("clean=", "process=", "required=false")]
        options = [word for setting in (f"core.hooksPath={os.devnull}", *off) for word in ("-c", setting)]
        return replace(self, options=(*self.options, *options))

    def worktree_links(self) -> list[Path]:
        """The `.git` file of each of the repository's linked worktrees."""
        records = [record for folder in self.folders[-1:] for record in folder.glob("worktrees/*/gitdir")]
        links = [Path(os.path.normpath(it.parent / os.fsdecode(it.read_bytes()).strip())) for it in records]
        return [link for link in links if link.name == ".git" and link.is_file() and not link.is_symlink()]

    def forget_worktrees_in(self, folder: Path) -> None:
        """Unregister the worktrees in a folder that is about to go, so that their branches are free again."""
        for record in [record for common in self.folders[-1:] for record in common.glob("worktrees/*/gitdir")]:
            path = os.fsdecode(record.read_bytes()).strip()
            # A sandbox may show the folder as /tmp.
            is_shown = path.startswith("/tmp/") and not os.path.lexists(path) and (folder / path[5:]).is_file()
            if (path.startswith(f"{folder}/") or is_shown) and not record.parent.is_symlink():
                shutil.rmtree(record.parent, ignore_errors=True)

    def resolve(self, name: str) -> str:
        """The id that a name such as `HEAD^2` stands for, or nothing."""
        return self.ask("rev-parse", "--verify", "--quiet", name)

    def head(self) -> str:
        """The branch that is checked out, as "ref: refs/heads/NAME", or else the commit."""
        branch = self.ask("symbolic-ref", "--quiet", "HEAD")
        return f"ref: {branch}" if branch else self.resolve("HEAD")

    def settings(self) -> list[tuple[str, str, str]]:
        """Each setting's scope, key and value, in the order that git reads them."""
        fields = self.ask("config", "--list", "--show-scope", "-z").split("\0")
        pairs = [setting.partition("\n") for setting in fields[1::2]]
        return [
            (scope, key, value if newline else "true")
            for scope, (key, newline, value) in zip(fields[::2], pairs, strict=False)
        ]

    def tracks(self, paths: list[Path]) -> set[Path]:
        if not (self.folders and paths):
            return set()
        return {
            self.root / name for name in self.names("--literal-pathspecs", "ls-files", "-z", "--", *map(str, paths))
        }

    def files(self) -> list[str]:
        """Those below `root` that git tracks or would add."""
        return self.names("ls-files", "-z", "--cached", "--others", "--exclude-standard")

    def ignored(self) -> list[str]:
        listed = self.names("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        return [name.rstrip("/") for name in listed] if self.folders else []

    def tips(self) -> tuple[str, ...]:
        """HEAD, then the latest commits that other refs point to, then the stashes."""
        head = self.resolve("HEAD") if self.folders else ""
        others = self.ask("rev-list", "--no-walk", "--all").split()[:200] if head else []
        stashes = self.ask("rev-list", "--walk-reflogs", "--max-count=50", "refs/stash").split() if head else []
        return tuple(dict.fromkeys([head, *others, *stashes])) if head else ()


def steering_files_of_nested(dot_git: Path) -> list[Path]:
    return [dot_git] if dot_git.is_file() else [dot_git / name for name in _STEERING]


def files_in(folder: Path) -> list[str]:
    """Those that git knows of or would add. Outside a repository, the names in the folder's top two levels."""
    nearby = (str(path.relative_to(folder)) for depth in ("*/*", "*") for path in folder.glob(depth))
    return Repository.at(folder).files() or list(nearby)
