"""A served run's own copy of the workspace: building it from the journal, and applying its changes to the original."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sprag.agent import Agent
from sprag.core.effects import Change, to_files
from sprag.core.events import Applied, Event, FilesChanged, Notice, OutputKept, WorkspaceBuilt, WorkspaceShipped
from sprag.core.protocols import Journal
from sprag.core.run import Run
from sprag.errors import Conflict
from sprag.util.git import Repository
from sprag.util.paths import INSTALLED, private_folder, project_root, run_folder, state_folder
from sprag.util.text import batched, short_hash, some
from sprag.workspace.apply import ChangedMeanwhile, apply
from sprag.workspace.checkpoints import hold_workspace, objects_of
from sprag.workspace.copies import Copy
from sprag.workspace.dependencies import lend_dependencies
from sprag.workspace.stored_tree import StoredTree, can_store, unapplied

A_COPY = "You work in a copy of the project. These were not copied: {missing}."
REBUILT = "Your workspace was rebuilt, now at {root}, from its last checkpoint. Large outputs are now in {outputs}."
NOT_CARRIED = "These could not be carried over, so make them again if you need them: {missing}."
CONFLICT = (
    "Nothing was applied, because these files have changed in the project since the run began: {paths}. "
    "Set your own changes to them aside and apply again, or start a new run from the project as it is now."
)
LEFT = (
    "These were not applied, because they are large, secret or ignored, or may have been moved into such a place: "
    "{paths}. Make them again in the project, or take them from the run's copy in {copy}."
)


@asynccontextmanager
async def working_copy(run: Run, agent: Agent) -> AsyncIterator[Agent]:
    """The agent, moved to the run's copy. The copy is deleted afterwards, unless it holds what the journal can't."""
    assert agent.workspace
    stored = StoredTree(run.journal, run.id)
    original = agent.project if agent.workspace.is_relative_to(agent.project) else agent.workspace
    copy = Copy(state_folder() / "copies" / short_hash(run.id) / "project", original)
    shipped, marker = stored.shipped, copy.root.with_name("built")
    workspace = Path(os.path.normpath(copy.root / shipped.folder))
    builds = run.events(WorkspaceBuilt)

    # If another worker has had the run since, the copy that is here is out of date.
    is_current = builds and marker.is_file() and marker.read_text() == builds[-1].token
    lost = [] if is_current else await asyncio.to_thread(_build, copy, stored, workspace)
    lent = await asyncio.to_thread(lend_dependencies, original, copy.root)
    if not is_current:
        marker.write_text(token := secrets.token_hex(8))
        before = run.summary.workspace
        run.record(WorkspaceBuilt(workspace=str(workspace), token=token))
        absent = [name for name in shipped.left_out if not os.path.lexists(copy.root / name)]
        _tell(run, before, workspace, lost, [name for name in absent if Path(name).name not in INSTALLED])
    run.before_changes.append(lambda event: _store_contents(run, workspace, event))

    def resolved(names: Sequence[str | Path]) -> list[Path]:
        return [(original / Path(name).expanduser()).resolve() for name in names]

    read, write = [*resolved(agent.sandbox.read), *lent], resolved(agent.sandbox.write)
    yield agent.at(
        workspace, copy.root, replace(agent.sandbox, read=read, write=write, outside=False, original=original)
    )

    await run.saved()
    tree = await asyncio.to_thread(stored.project)
    if all(can_store(name, entry) and os.path.basename(name) != ".git" for name, entry in tree.items()):
        await asyncio.to_thread(copy.remove, workspace)


def _build(copy: Copy, stored: StoredTree, workspace: Path) -> list[str]:
    """Return what the run had made that the journal doesn't hold."""
    copy.remove(workspace)
    tree = stored.project()
    copy.fill({name: entry for name, entry in tree.items() if can_store(name, entry)}, stored)
    copy.share_history(stored.shipped.commit)
    workspace.mkdir(parents=True, exist_ok=True)
    return [os.path.relpath(copy.root / name, workspace) for name, entry in tree.items() if not can_store(name, entry)]


def fetch_outputs(run: Run) -> None:
    """Bring the run's offloaded output to this machine."""
    for event in run.events(OutputKept):
        path = private_folder(run_folder(run.id) / "outputs") / event.name
        if not path.exists() and (found := run.journal.load([event.blob])):
            path.write_bytes(found[event.blob])


def _tell(run: Run, before: str | None, workspace: Path, lost: Sequence[str], left_out: Sequence[str]) -> None:
    if before is None and left_out:
        run.tell(A_COPY.format(missing=some(left_out)), source="workspace")
    elif before and (lost or before != str(workspace)):
        moved = REBUILT.format(root=workspace, outputs=run_folder(run.id) / "outputs")
        run.tell(f"{moved} {NOT_CARRIED.format(missing=some(lost)) if lost else ''}".strip(), source="workspace")


def _store_contents(run: Run, workspace: Path, event: Event) -> None:
    """Put the bytes of changed files in the journal, ahead of the event that refers to them."""
    if isinstance(event, FilesChanged):
        sides = [(change.name, side) for change in event.changes for side in (change.before, change.after)]
        entries = {side.blob: side for name, side in sides if side and side.blob and can_store(name, side)}
        missing = sorted(run.journal.missing(list(entries)))
        for batch in batched(missing, 20):
            contents = objects_of(workspace).contents([entries[id] for id in batch])
            run.journal.store(dict(zip(batch, contents, strict=True)))


@dataclass(frozen=True)
class Application:
    """The outcome of applying a run. With any `conflicts`, nothing was applied.

    `left` names what the journal can't store, or was held back.
    """

    applied: list[str]
    conflicts: list[str]
    left: list[str]


def applicable(journal: Journal, run_id: str) -> tuple[list[Change], list[str]]:
    """The changes that applying the run would make now, and the paths that it would leave."""
    net = unapplied(journal, run_id)
    wanted = [c for c in net if can_store(c.name, c.before) and can_store(c.name, c.after)]
    # A deleted file may have been moved into something that can't be stored, and then the project's is the only copy.
    if any(c.after and not can_store(c.name, c.after) and Path(c.name).name not in INSTALLED for c in net):
        arriving = {change.after.blob for change in wanted if change.after}
        wanted = [change for change in wanted if change.after or (change.before and change.before.blob in arriving)]
    return wanted, sorted({change.path for change in net} - {change.path for change in wanted})


def apply_to_original(run: Run, workspace: Path) -> Application:
    """Make the run's changes in the original workspace, all of them or none. Each is applied once.

    What stood in the way, or was left out, stays in the run as a notice.
    """
    if problem := _other_branch(StoredTree(run.journal, run.id).shipped, Repository.at(project_root(workspace))):
        run.record(Notice(text=problem))
        raise Conflict(problem)
    wanted, left = applicable(run.journal, run.id)
    with ExitStack() as held:
        hold_workspace(workspace, held)
        try:
            apply(workspace, wanted, StoredTree(run.journal, run.id))
        except ChangedMeanwhile as error:
            run.record(Notice(text=CONFLICT.format(paths=some(error.paths))))
            return Application([], error.paths, left)
    paths = [change.path for change in to_files(wanted)]
    run.record(Applied(paths=tuple(paths)), durable=True)
    if left:
        run.record(Notice(text=LEFT.format(paths=some(left), copy=run.summary.workspace)))
    return Application(paths, [], left)


def _other_branch(shipped: WorkspaceShipped, repository: Repository) -> str | None:
    """The branch must be the one that the run started on. If that has no name, its commit must be in HEAD's history."""
    then, now = shipped.branch or shipped.commit, repository.head() if repository.folders else ""
    is_named = then.startswith("ref: ")
    if then and then != now and (is_named or repository.ask("merge-base", then, "HEAD") != then):
        was, current = (name.removeprefix("ref: refs/heads/") for name in (then, now))
        return f"Nothing was applied: the run was made on {was}, and the project is on {current}. Switch back."
    return None
