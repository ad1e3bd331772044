"""A scratch copy of a case, furnished with the project's present harness, for one trial."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sprag.core import state
from sprag.core.guard import Guard
from sprag.core.markers import without_rules
from sprag.core.paths import DEPENDENCY_FOLDERS, child, from_root
from sprag.core.scripts import scripts
from sprag.project import Project
from sprag.project.loading import Options, sandbox_for
from sprag.project.mcp_servers import McpFile
from sprag.ratchet.cases import Case
from sprag.ratchet.lines import rule_lines
from sprag.ratchet.scratch import Checkout, build, overlay, put, scratch_folder, workspace_of
from sprag.workspace import Sandbox

_CARRIED = ("AGENTS.md", "CLAUDE.md", "sprag.toml", ".claude", ".agents")


class _WithoutMcp(Project):
    """A trial must have no effect outside its folder, and MCP servers aren't confined to it."""

    @cached_property
    def mcp(self) -> McpFile:
        return replace(Project(self.root, self.workspace).mcp, servers=[])


@dataclass(frozen=True)
class Hidden:
    """The rules whose lines a trial must not find, wherever they are written."""

    ids: Sequence[str] = ()
    texts: Sequence[str] = ()

    @classmethod
    def of(cls, project: Project, ids: Sequence[str]) -> "Hidden":
        return cls(ids, [line.advice for line in rule_lines(project) if line.rule in ids and line.advice])

    def scrub(self, text: str) -> str:
        text = without_rules(text, self.ids)
        for advice in self.texts:
            text = re.sub(r"\s+".join(map(re.escape, advice.rstrip(".").split())), "", text, flags=re.IGNORECASE)
        return text


@dataclass(frozen=True)
class Stage:
    project: Project
    sandbox: Sandbox

    @property
    def workspace(self) -> Path:
        return self.project.moved(self.project.workspace)

    @contextmanager
    def copy(self) -> Iterator["Stage"]:
        assert self.project.checkout
        with scratch_folder() as root:
            shutil.copytree(self.project.checkout, root, symlinks=True)
            with _forgetting(replace(self, project=replace(self.project, checkout=root))) as stage:
                yield stage


@contextmanager
def _forgetting(stage: Stage) -> Iterator[Stage]:
    try:
        yield stage
    finally:
        for folder in (stage.workspace, stage.project.moved(stage.project.base)):
            state.remove_folder(state.home() / "workspaces" / state.key(folder))
        for folder in (stage.workspace, *stage.workspace.parents):
            if stage.project.checkout and folder.is_relative_to(stage.project.checkout.parent):
                (state.home() / "locks" / state.key(folder)).unlink(missing_ok=True)


@contextmanager
def staged(
    case: Case | None,
    project: Project,
    *,
    at_the_mistake: bool,
    hidden: Hidden | None = None,
    guard: Guard | None = None,
) -> Iterator[Stage]:
    """With no case, the copy is empty but for the harness."""
    with scratch_folder() as root:
        checkout = build(case, project, root, at_the_mistake=at_the_mistake) if case else Checkout(root, project)
        workspace = project.root / (workspace_of(case, root) if case else root).relative_to(root)
        seen = _WithoutMcp(project.root, workspace, root)
        _furnish(seen, root, guard)
        if hidden and hidden.ids:
            _scrub(root, hidden)
        checkout.start_afresh(repository=bool(case and case.table.commit))
        with _forgetting(Stage(seen, _sandbox(project, _borrow(project, root)))) as stage:
            yield stage


def _furnish(project: Project, root: Path, guard: Guard | None) -> None:
    """The harness is today's, and the rules' and cases' own files stay out of the model's sight."""
    for folder in from_root(project.root, project.workspace):
        place = os.path.relpath(folder, project.root)
        put(root, f"{place}/.sprag", None)
        for path in filter(None, (child(folder, name) for name in _CARRIED)):
            _carry(project, path, root)
    commands = [(project.base, found.run) for found in (guard, *(rule.guard for rule in project.rules)) if found]
    commands += [(Project(project.root, project.workspace).hook_folder, hook.run) for hook in project.settings.hooks]
    for folder, command in commands:
        for name in scripts(command or ""):
            if not set(DEPENDENCY_FOLDERS) & set(Path(name).parts):
                _carry(project, Path(os.path.normpath(folder / name)), root)


def _carry(project: Project, path: Path, root: Path) -> None:
    if not (path.exists() and path.resolve().is_relative_to(project.root) and path.is_relative_to(project.root)):
        return
    name = str(path.relative_to(project.root))
    put(root, name, path.read_bytes() if path.is_file() else None, executable=os.access(path, os.X_OK))
    for part in path.iterdir() if path.is_dir() else ():
        if not part.is_dir():
            _carry(project, part, root)
        elif part.name != "worktrees":
            overlay(root / name / part.name, part)


def _scrub(root: Path, hidden: Hidden) -> None:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(folder, name) for name in names):
            if not path.is_symlink():
                text = path.read_bytes().decode(errors="surrogateescape")
                if (scrubbed := hidden.scrub(text)) != text:
                    path.write_bytes(scrubbed.encode(errors="surrogateescape"))


def _borrow(project: Project, root: Path) -> list[Path]:
    """Link the project's installed dependencies in, to be read but not written."""
    borrowed = [project.root / name for name in DEPENDENCY_FOLDERS if not os.path.lexists(root / name)]
    borrowed = [folder for folder in borrowed if folder.is_dir() and not folder.is_symlink()]
    for folder in borrowed:
        (root / folder.name).symlink_to(folder)
    return borrowed


def _sandbox(project: Project, borrowed: Sequence[Path]) -> Sandbox:
    """No further folder is writable, so that a trial leaves nothing behind."""
    own = sandbox_for(project.settings, Options())
    readable = [(project.root / Path(name).expanduser()).resolve() for name in (*own.read, *own.write)]
    return replace(own, read=[*readable, *borrowed], write=())
