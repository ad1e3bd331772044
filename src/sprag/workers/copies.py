"""A served run's own copy of the workspace: building it from the journal, and applying its changes to the original."""

import asyncio
import os
import secrets
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sprag.agent import Agent
from sprag.carrying import Carried, can_carry, unapplied
from sprag.core import state
from sprag.core.batches import batched
from sprag.core.events import Applied, Event, FilesChanged, OutputKept, WorkspaceBuilt
from sprag.core.files import Change
from sprag.core.paths import DEPENDENCY_FOLDERS
from sprag.core.run import Run
from sprag.core.text import some
from sprag.workspace import Sandbox, open_workspace
from sprag.workspace.checkpoints import objects_of
from sprag.workspace.checkpoints.restore import restore
from sprag.workspace.repository import ISOLATED, Repository
from sprag.workspace.toolchains import trusted_program

A_COPY = "You work in a copy of the project. These were not copied: {missing}."
REBUILT = "Your workspace was rebuilt, now at {root}, from its last checkpoint. Large outputs are now in {outputs}."
NOT_CARRIED = "These could not be carried over, so make them again if you need them: {missing}."


def copy_folder(run_id: str) -> Path:
    return state.home() / "copies" / state.key(run_id)


@asynccontextmanager
async def working_copy(run: Run, agent: Agent) -> AsyncIterator[Agent]:
    """The agent, moved to the run's copy. The copy is deleted afterwards, unless it holds what the journal can't."""
    assert agent.workspace
    carried, top = Carried(run.journal, run.id), copy_folder(run.id)
    shipped, marker = carried.shipped, top / "built"
    root = top / "project"
    workspace = Path(os.path.normpath(root / shipped.folder))
    original = agent.project if agent.workspace.is_relative_to(agent.project) else agent.workspace
    builds = list(run.journal.read(run.id, only=[WorkspaceBuilt]))
    borrowed = [
        folder for name in DEPENDENCY_FOLDERS if (folder := original / name).is_dir() and name in shipped.left_out
    ]
    # If another worker has had the run since, the copy that is here is out of date.
    if not (builds and marker.is_file() and marker.read_text() == builds[-1].token):
        lost = await asyncio.to_thread(_build, carried, top, workspace, original, borrowed)
        marker.write_text(token := secrets.token_hex(8))
        before = run.summary.workspace
        run.record(WorkspaceBuilt(workspace=str(workspace), token=token))
        _tell(run, before, workspace, lost, [name for name in shipped.left_out if original / name not in borrowed])

    run.before_recording.append(lambda event: _carry(run, workspace, event))
    readable = [*borrowed, *(folder / "objects" for folder in Repository.at(original).folders[-1:])]
    own = [
        [(original / Path(name).expanduser()).resolve() for name in names]
        for names in (agent.sandbox.read, agent.sandbox.write)
    ]
    yield agent.at(workspace, root, replace(agent.sandbox, read=[*own[0], *readable], write=own[1]))
    if all(can_carry(name, entry) and os.path.basename(name) != ".git" for name, entry in carried.project().items()):
        await asyncio.to_thread(_remove, top, workspace)


def fetch_outputs(run: Run) -> None:
    """Bring the run's offloaded output to this machine."""
    for event in run.journal.read(run.id, only=[OutputKept]):
        path = state.private_folder(state.run_folder(run.id) / "outputs") / event.name
        if not path.exists() and (found := run.journal.load([event.blob])):
            path.write_bytes(found[event.blob])


def _tell(run: Run, before: str | None, workspace: Path, lost: Sequence[str], left_out: Sequence[str]) -> None:
    if before is None and left_out:
        run.tell(A_COPY.format(missing=some(left_out)), source="workspace")
    elif before and (lost or before != str(workspace)):
        moved = REBUILT.format(root=workspace, outputs=state.run_folder(run.id) / "outputs")
        run.tell(f"{moved} {NOT_CARRIED.format(missing=some(lost)) if lost else ''}".strip(), source="workspace")


def _remove(top: Path, workspace: Path) -> None:
    for folder in (top, state.home() / "workspaces" / state.key(workspace)):
        state.remove_folder(folder)


def _build(carried: Carried, top: Path, workspace: Path, original: Path, borrowed: Sequence[Path]) -> list[str]:
    """Return what the run had made that the journal doesn't hold."""
    _remove(top, workspace)
    root = state.private_folder(top) / "project"
    root.mkdir()
    _share_history(original, root, carried.shipped.commit)
    entries = carried.project()
    restore(root, [Change.of(name, None, entry) for name, entry in entries.items() if can_carry(name, entry)], carried)
    workspace.mkdir(parents=True, exist_ok=True)
    for folder in borrowed:
        if not os.path.lexists(root / folder.name):
            (root / folder.name).symlink_to(folder)
    return [os.path.relpath(root / name, workspace) for name, entry in entries.items() if not can_carry(name, entry)]


def _share_history(original: Path, root: Path, commit: str) -> None:
    """A repository of the copy's own, which reads the original's objects. With those absent, the copy has no git."""
    repository = Repository.at(original)
    if not (commit and repository.ask("cat-file", "-t", commit) == "commit"):
        return
    git = [trusted_program("git", original) or "git", "-C", str(root)]
    subprocess.run([*git, "init", "--quiet", "--template=", "--initial-branch=main"], env=ISOLATED, check=True)
    (root / ".git/objects/info/alternates").write_text(f"{repository.folders[-1] / 'objects'}\n")
    (root / ".git/info").mkdir(exist_ok=True)
    (root / ".git/info/exclude").write_text("".join(f"/{name}\n" for name in DEPENDENCY_FOLDERS))
    if (shallow := repository.folders[-1] / "shallow").is_file():
        (root / ".git/shallow").write_bytes(shallow.read_bytes())
    subprocess.run([*git, "reset", "--quiet", commit], env=ISOLATED, check=True)


def _carry(run: Run, workspace: Path, event: Event) -> None:
    """The bytes reach the journal before the event that refers to them."""
    if isinstance(event, FilesChanged):
        sides = [(change.name, side) for change in event.changes for side in (change.before, change.after)]
        entries = {side.blob: side for name, side in sides if side and side.blob and can_carry(name, side)}
        missing = sorted(run.journal.missing(list(entries)))
        for batch in batched(missing, 20):
            run.journal.store(
                dict(zip(batch, objects_of(workspace).contents([entries[id] for id in batch]), strict=True))
            )


@dataclass(frozen=True)
class Application:
    """With any `conflicts`, nothing was applied. `left` names what can't be carried, or was held back."""

    applied: list[str]
    conflicts: list[str]
    left: list[str]


def apply(run: Run, workspace: Path) -> Application:
    """Make the run's changes in the original workspace, all of them or none. Each is applied once."""
    net = unapplied(run.journal, run.id)
    wanted = [c for c in net if can_carry(c.name, c.before) and can_carry(c.name, c.after)]
    # A deleted file may have been moved into something that can't be carried, and then the project's is the only copy.
    if any(c.after and not can_carry(c.name, c.after) and Path(c.name).name not in DEPENDENCY_FOLDERS for c in net):
        arriving = {change.after.blob for change in wanted if change.after}
        wanted = [change for change in wanted if change.after or (change.before and change.before.blob in arriving)]
    left = sorted({change.path for change in net} - {change.path for change in wanted})
    with open_workspace(workspace, workspace, Sandbox(), f"{run.id}~apply") as opened:
        store = opened.checkpoints
        store.pin(change.name for change in wanted)
        store.begin("apply")
        try:
            if conflicts := store.conflicts(wanted):
                return Application([], conflicts, left)
            store.apply(wanted, Carried(run.journal, run.id))
        finally:
            store.end("apply")
    paths = [change.path for change in wanted if not change.of_a_folder]
    run.record(Applied(paths=tuple(paths)), durable=True)
    return Application(paths, [], left)
