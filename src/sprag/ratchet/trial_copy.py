"""A case's workspace in a scratch copy, with the project's present harness, for one trial."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sprag.checks.guard import Guard
from sprag.errors import SpragError, UsageError
from sprag.project import Project
from sprag.project.loading import Options, sandbox_for
from sprag.project.mcp_servers import McpFile
from sprag.ratchet.cases import Case
from sprag.ratchet.instructions import rule_lines
from sprag.shell.files import scripts
from sprag.util.markers import without_rules
from sprag.util.paths import child, from_root, is_dependency, remove_folder
from sprag.workspace import Sandbox
from sprag.workspace.copies import Copy, in_a_copy
from sprag.workspace.dependencies import lend_dependencies

_HARNESS = ("AGENTS.md", "CLAUDE.md", "CLAUDE.local.md", "GEMINI.md", "sprag.toml", ".claude", ".agents")


class _WithoutMcp(Project):
    """A project without its MCP servers, which could have effects outside a trial's folder."""

    @cached_property
    def mcp(self) -> McpFile:
        return replace(Project(self.root, self.workspace).mcp, servers=[])


@dataclass(frozen=True)
class HiddenRules:
    """The rules whose lines a trial must not find, wherever they are written."""

    ids: Sequence[str] = ()
    texts: Sequence[str] = ()

    @classmethod
    def of(cls, project: Project, ids: Sequence[str]) -> "HiddenRules":
        return cls(ids, [line.advice for line in rule_lines(project) if set(line.rules) & set(ids) and line.advice])

    def scrub(self, text: str) -> str:
        text = without_rules(text, self.ids)
        for advice in self.texts:
            text = re.sub(r"\s+".join(map(re.escape, advice.rstrip(".").split())), "", text, flags=re.IGNORECASE)
        return text


class CommitGone(SpragError):
    """A case's commit is not in this clone."""


def gone(commit: str) -> str:
    return f"its commit {commit[:12]} is not in this clone. Fetch it (`git fetch --unshallow`), or cut the case again."


@dataclass(frozen=True)
class TrialCopy:
    project: Project
    sandbox: Sandbox
    files: Copy
    lent: Sequence[Path]

    @property
    def workspace(self) -> Path:
        return self.project.moved(self.project.workspace)

    @contextmanager
    def duplicate(self) -> Iterator["TrialCopy"]:
        with Copy.temporary(self.project.root) as files:
            lent = {str(self.project.moved(folder)) for folder in self.lent}

            def left_out(folder: str, names: list[str]) -> list[str]:
                return [name for name in names if f"{folder}/{name}" in lent]

            shutil.copytree(self.files.root, files.root, symlinks=True, ignore=left_out, dirs_exist_ok=True)
            lend_dependencies(self.project.root, files.root)
            with closing(replace(self, project=replace(self.project, checkout=files.root), files=files)) as duplicate:
                yield duplicate

    def close(self) -> None:
        self.files.remove(self.workspace, self.project.moved(self.project.base))


@contextmanager
def trial_copy(
    case: Case | None,
    project: Project,
    *,
    at_the_mistake: bool,
    hidden: HiddenRules | None = None,
    guard: Guard | None = None,
) -> Iterator[TrialCopy]:
    """Build a case's workspace, at its start or just before the mistake. With no case, it holds only the harness."""
    with Copy.temporary(project.root) as files:
        folder = _build(files, case, at_the_mistake) if case else files.root
        seen = _WithoutMcp(project.root, project.root / folder.relative_to(files.root), files.root)
        _add_harness(files, seen, guard)
        if hidden and hidden.ids:
            _scrub(files.root, hidden)
        # In the borrowed history, a model could find what the trial hides from it.
        remove_folder(files.root / ".git")
        if case and case.table.commit:
            files.new_repository()
            files.git.run("add", "--all")
            files.git.run("commit", "--quiet", "--allow-empty", "--message=Start")
        lent = lend_dependencies(project.root, files.root)
        sandbox = in_a_copy(sandbox_for(project, Options()), project.root, lent)
        with closing(TrialCopy(seen, sandbox, files, lent)) as copy:
            yield copy


def _build(files: Copy, case: Case, at_the_mistake: bool) -> Path:
    """Write the case's files, and return its workspace. The case may come from a clone, so it isn't trusted."""
    try:
        if not case.table.commit:
            files.new_repository()
        elif not files.share_history(case.table.commit, check_out=True):
            raise CommitGone(gone(case.table.commit))
        for name in ["start.patch", "before.patch"] if at_the_mistake else ["start.patch"]:
            if patch := child(case.folder, name):
                files.git.run("apply", "--unidiff-zero", "--whitespace=nowarn", stdin=patch.read_bytes())
    except SpragError as error:
        raise type(error)(f"The case {case.id} can't be rebuilt: {error}") from None

    workspace = (files.root / case.table.workspace).resolve()
    if not workspace.is_relative_to(files.root):
        raise UsageError(f"The workspace of the case {case.id} lies outside its project.")
    workspace.mkdir(parents=True, exist_ok=True)
    files.overlay(workspace, child(case.folder, "files"))
    for name, text in case.table.files.items():
        files.put(workspace / name, text.encode())
    return workspace


def _add_harness(files: Copy, project: Project, guard: Guard | None) -> None:
    """Copy in today's settings, instructions and hook scripts. Rules and cases stay out of the model's sight."""
    for folder in from_root(project.root, project.workspace):
        files.put(f"{os.path.relpath(folder, project.root)}/.sprag", None)
        for path in filter(None, (child(folder, name) for name in _HARNESS)):
            _copy_in(files, path)
    commands = [(project.base, found.run) for found in (guard, *(rule.guard for rule in project.rules)) if found]
    commands += [(Project(project.root, project.workspace).hook_folder, hook.run) for hook in project.settings.hooks]
    for folder, command in commands:
        for name in scripts(command or ""):
            if not is_dependency(name):
                _copy_in(files, Path(os.path.normpath(folder / name)))


def _copy_in(files: Copy, path: Path) -> None:
    if not (path.exists() and path.resolve().is_relative_to(files.original) and path.is_relative_to(files.original)):
        return
    name = path.relative_to(files.original)
    if path.is_file():
        files.put(name, path.read_bytes(), executable=os.access(path, os.X_OK))
    elif path.is_dir():
        files.put(name, None)
        for part in path.iterdir():
            if not part.is_dir():
                _copy_in(files, part)
            elif part.name != "worktrees":
                files.overlay(name / part.name, part)


def _scrub(root: Path, hidden: HiddenRules) -> None:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(folder, name) for name in names):
            if not path.is_symlink():
                text = path.read_bytes().decode(errors="surrogateescape")
                if (scrubbed := hidden.scrub(text)) != text:
                    path.write_bytes(scrubbed.encode(errors="surrogateescape"))
