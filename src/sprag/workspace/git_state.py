"""Reading and setting what an agent can change in the user's repository: HEAD, the refs and the index."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

from sprag.core.effects import GitChange
from sprag.shell.line import Command
from sprag.util.git import Git, Repository
from sprag.util.paths import prefixes
from sprag.util.text import valid
from sprag.workspace.boundary import Access

INDEX, STASH = "index:", "stash:"
State = dict[str, str]
_REF_FILE = re.compile(r"(HEAD|refs/.+|logs/refs/stash|packed-refs|reftable/tables\.list)")
_TIPS = ("rev-list", "--no-walk", "--all", "--ignore-missing")
UNDER_WAY = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}
UNDER_WAY |= {"rebase-merge": "rebase", "rebase-apply": "rebase"}


def read_refs(repository: Repository) -> State:
    listed = repository.ask(
        "for-each-ref", "--format=%(refname) %(objectname)", "refs/heads", "refs/tags", "refs/stash"
    )
    refs = {"HEAD": repository.head()} | dict(line.split(" ") for line in listed.splitlines())
    stashes = repository.ask("rev-list", "--walk-reflogs", "refs/stash").split() if "refs/stash" in refs else []
    paths = [folder / name for folder in repository.folders[:1] for name in UNDER_WAY]
    started = {path.name: path.read_text().strip() if path.is_file() else "started" for path in paths if path.exists()}
    return refs | started | {STASH + commit: commit for commit in stashes}


def read_index(repository: Repository) -> State:
    """Each entry as "TAG MODE BLOB STAGE", or in a conflict several, with ";" between. The tag S is for sparse."""
    entries: State = {}
    for row in repository.names("ls-files", "--stage", "-t", "-z"):
        facts, _, path = row.partition("\t")
        name = INDEX + valid(path)
        entries[name] = f"{entries[name]};{facts}" if name in entries else facts
    return entries


class GitWrites:
    """Compares the repository before and after a burst of the agent's writes to it."""

    def __init__(self, root: Path) -> None:
        self._repository = Repository.at(root)
        self._index: State | None = None
        self._refs: State | None = None
        self._known: set[str] | None = None
        self._names: set[str] = set()
        self._lines: list[Command] = []

    def begin(self, access: Access, git: Command) -> bool:
        """Hear that git is about to write a file. Return whether that changes the state."""
        path = access.path
        if not self._repository.folders and path.endswith("/.git/HEAD"):
            self._repository = Repository.at(self._repository.root)
        folder = next((it for it in prefixes(self._repository.folders) if path.startswith(it)), None)
        name = path.removeprefix(folder) if folder else ""
        if _REF_FILE.fullmatch(name.removesuffix(".lock")):
            self._read_reflogs()
        if (top := name.partition("/")[0]) in UNDER_WAY:
            self.begin_refs([top], [git])
            return True
        if access.kind not in ("replace", "remove"):
            return False
        if name == "index" and self._index is None:
            self._index = read_index(self._repository)
        elif _REF_FILE.fullmatch(name) and not name.endswith(".lock"):
            self.begin_refs([name], [git])
        return name == "index" or name in self._names

    def begin_refs(self, names: Iterable[str], lines: Sequence[Command]) -> None:
        if self._refs is None:
            self._refs = read_refs(self._repository)
            self._read_reflogs().update(self._repository.ask(*_TIPS).split())
        self._names.update(names)
        self._lines += lines

    def _read_reflogs(self) -> set[str]:
        """Once, when git first locks a ref: it logs a new commit before it moves the ref there."""
        if self._known is None:
            self._known = set(self._repository.ask(*_TIPS, "--reflog").split())
        return self._known

    @classmethod
    def from_now(cls, root: Path, lines: Sequence[Command]) -> Self:
        """For a command whose writes aren't tracked. `end` must then be told which refs it wrote."""
        writes = cls(root)
        if writes._repository.folders:
            writes._index = read_index(writes._repository)
            writes.begin_refs(UNDER_WAY, lines)
        return writes

    def end(self, names: Iterable[str] = (), *, any_name: bool = False) -> list[GitChange]:
        self._names.update(names)
        changes = [] if self._index is None else _differences(self._index, read_index(self._repository))
        if self._refs is not None:
            any_name |= "reftable/tables.list" in self._names
            for change in _differences(self._refs, read_refs(self._repository)):
                if change.name.startswith(STASH):
                    changes += [change] if any_name or self._names & {"refs/stash", "logs/refs/stash"} else []
                elif any_name or change.name in self._names or (change.after is None and "packed-refs" in self._names):
                    changes.append(self._with_commits(change))
        if changes and not any(change.name == "HEAD" for change in changes):
            # Undo must know which branch all this happened on.
            changes.append(GitChange("HEAD", head := self._repository.head(), head))
        self._index, self._refs, self._names, self._lines = None, None, set(), []
        return changes

    def _with_commits(self, change: GitChange) -> GitChange:
        """Add the commits that are new, less those that were fetched."""
        if change.after is None or change.after.startswith("ref: ") or change.name in UNDER_WAY:
            return change
        pushed = any(line.plain.startswith("git push") for line in self._lines)
        fetched = [] if pushed else ["--not", "--remotes", "FETCH_HEAD"]
        known = "".join(f"^{commit}\n" for commit in self._known or ())
        listing = ["rev-list", "--reverse", "--topo-order", "--ignore-missing", change.after, "--stdin", *fetched]
        made = self._repository.ask(*listing, stdin=known).split()
        return replace(
            change, made=tuple(made), by_git=bool(self._lines) and all(it.brings_files for it in self._lines)
        )


def _differences(before: State, after: State) -> list[GitChange]:
    names = sorted({name for name, _ in before.items() ^ after.items()})
    return [GitChange(name, before.get(name), after.get(name)) for name in names]


def net(changes: Iterable[GitChange]) -> dict[str, GitChange]:
    """The net effect of changes made one after another, by name. HEAD is listed even if it ended where it began."""
    found: dict[str, GitChange] = {}
    for change in changes:
        first = found.get(change.name, replace(change, made=()))
        found[change.name] = replace(change, before=first.before, made=(*first.made, *change.made))
    return {name: change for name, change in found.items() if change.before != change.after or name == "HEAD"}


def set_state(repository: Repository, changes: Sequence[GitChange]) -> None:
    """Bring each name to its `after`, or raise with nothing changed. A ref must still be at its `before`."""
    git = repository.without_programs()
    steps: list[Callable[[Repository, Sequence[GitChange]], None]] = [
        _set_refs,
        _set_head,
        _set_index,
        _set_under_way,
        _store_stashes,
    ]
    with ExitStack() as rollback:
        for step in steps:
            step(git, changes)
            rollback.callback(step, git, [change.reversed() for change in changes])
        rollback.pop_all()


def _set_refs(git: Git, changes: Sequence[GitChange]) -> None:
    lines = []
    for change in (change for change in changes if change.name.startswith("refs/")):
        verb = "create" if change.before is None else "delete" if change.after is None else "update"
        lines.append(" ".join(filter(None, [verb, change.name, change.after, change.before])) + "\n")
    if lines:
        git.run("update-ref", "-m", "sprag: taken back", "--stdin", stdin="".join(lines).encode())


def _set_head(git: Git, changes: Sequence[GitChange]) -> None:
    for change in changes:
        if change.name == "HEAD" and change.after and change.after != change.before:
            if change.after.startswith("ref: "):
                git.run("symbolic-ref", "-m", "sprag: taken back", "HEAD", change.after.removeprefix("ref: "))
            else:
                git.run("update-ref", "--no-deref", "-m", "sprag: taken back", "HEAD", change.after)


def _set_index(git: Git, changes: Sequence[GitChange]) -> None:
    rows, sparse = [], []
    for change in (change for change in changes if change.name.startswith(INDEX)):
        path, blob = change.name.removeprefix(INDEX), str(change.before or change.after).split()[2]
        rows.append(f"0 {'0' * len(blob)}\t{path}\0")
        if change.after:
            rows += [f"{stage[2:]}\t{path}\0" for stage in change.after.split(";")]
        if change.after and change.after.startswith("S"):
            sparse.append(f"{path}\0")
    if rows:
        git.run("update-index", "-z", "--index-info", stdin="".join(rows).encode())
    if sparse:
        git.run("update-index", "-z", "--skip-worktree", "--stdin", stdin="".join(sparse).encode())


def _set_under_way(git: Repository, changes: Sequence[GitChange]) -> None:
    for change in (change for change in changes if change.name in UNDER_WAY):
        if change.after:
            (git.folders[0] / change.name).write_text(f"{change.after}\n")
        else:
            (git.folders[0] / change.name).unlink(missing_ok=True)


def _store_stashes(git: Git, changes: Sequence[GitChange]) -> None:
    for change in changes:
        if change.name.startswith(STASH) and change.after:
            subject = git.ask("log", "-1", "--no-show-signature", "--format=%s", change.after)
            git.run("update-ref", "--create-reflog", "-m", subject, "refs/stash", change.after)
