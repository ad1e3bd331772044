"""A served run's workspace, stored in the journal: as it was when submitted, plus each recorded change.

Any worker can rebuild the workspace from that, and any server can show its diff or apply it.
"""

import json
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sprag.core.effects import Change, Entry, merged
from sprag.core.events import Applied, CheckpointTaken, FilesChanged, OutputKept, WorkspaceShipped
from sprag.core.history import Summary
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.util.git import Repository
from sprag.util.paths import HARNESS_FILES
from sprag.util.text import batched, valid
from sprag.workspace.boundary import holds_secrets, is_secret
from sprag.workspace.checkpoints import objects_of
from sprag.workspace.objects import Objects, missing
from sprag.workspace.tree import LARGEST_COPY, Scanner, Stamp, Tree, advance, blob_id, read_entry, within

_LARGE = 200_000


def blobs_of(journal: Journal, run: Summary) -> "StoredTree | Objects":
    """Where the contents of a run's checkpoints are."""
    shipped = any(journal.read(run.id, only=[WorkspaceShipped]))
    return StoredTree(journal, run.id) if shipped else objects_of(Path(run.workspace or "."))


@dataclass
class TreeSaver:
    """Puts a project's files in the journal. Equal contents are stored once, and unchanged files aren't read again."""

    journal: Journal
    root: Path
    _known: dict[str, tuple[Stamp, Entry]] = field(default_factory=dict)

    def save(self, workspace: Path) -> WorkspaceShipped:
        repository = Repository.at(self.root)
        ignored = {name for name in repository.ignored() if Path(name).parts[0] not in HARNESS_FILES}
        scanner = Scanner(
            self.root, lambda name, only_if_ignored: not (only_if_ignored or repository.tracks([self.root / name]))
        )
        scanner.oversized |= ignored
        stamps, skipped = scanner.scan({name: stamp for name, (stamp, _) in self._known.items()}), scanner.skipped
        if too_much := scanner.oversized - ignored:
            raise UsageError(f"{self.root} is too large to copy for each run. Move or ignore {min(too_much)}.")
        left = {name for name, stamp in stamps.items() if name in ignored or stamp[1] > LARGEST_COPY}
        keys = {self.root / name: name for name in stamps if holds_secrets(f"{self.root}/{name}")}
        tracked = repository.tracks(list(keys))
        left |= {name for path, name in keys.items() if is_secret(name) or path not in tracked}
        new = stamps.keys() - self._known.keys()
        left |= {name for name in new if not os.access(self.root / name, os.R_OK, follow_symlinks=False)}
        entries = dict(
            self._entries({name: stamp for name, stamp in stamps.items() if name not in left and name not in skipped})
        )
        manifest = json.dumps({name: [entry.mode, entry.blob] for name, entry in sorted(entries.items())}).encode()
        self.journal.store({blob_id(manifest): manifest})
        return WorkspaceShipped(
            manifest=blob_id(manifest),
            folder=os.path.relpath(workspace, self.root),
            commit=next(iter(repository.tips()), ""),
            branch=repository.head() if repository.folders else None,
            left_out=tuple(valid(name) for name in sorted(left | skipped) if os.path.basename(name) != ".git")[:200],
        )

    def _entries(self, stamps: dict[str, Stamp]) -> Iterator[tuple[str, Entry]]:
        absent = self.journal.missing([entry.blob for _, entry in self._known.values()])
        fresh: dict[str, bytes] = {}
        for name, stamp in stamps.items():
            seen, entry = self._known.get(name, (None, Entry(stamp[0])))
            if stat.S_ISDIR(stamp[0]):
                entry = Entry(stamp[0])
            elif seen != stamp or entry.blob in absent:
                entry, data = read_entry(self.root / name, stamp[0])
                fresh[entry.blob], self._known[name] = data, (stamp, entry)
                if len(fresh) >= 500 or len(data) > _LARGE:
                    self._store(fresh)
            yield name, entry
        self._store(fresh)

    def _store(self, blobs: dict[str, bytes]) -> None:
        self.journal.store({id: blobs[id] for id in self.journal.missing(list(blobs))})
        blobs.clear()


def unapplied(journal: Journal, run_id: str) -> list[Change]:
    changes: list[Change] = []
    for event in journal.read(run_id, only=[FilesChanged, Applied]):
        if isinstance(event, FilesChanged):
            changes += event.changes
        else:
            changes.clear()
    return merged(changes)


def can_store(name: str, entry: Entry | None) -> bool:
    return entry is None or not (entry.skipped or is_secret(name))


@dataclass(frozen=True)
class StoredTree:
    journal: Journal
    run_id: str

    @property
    def shipped(self) -> WorkspaceShipped:
        [event] = self.journal.read(self.run_id, only=[WorkspaceShipped])
        return event

    def contents(self, entries: Sequence[Entry | None]) -> Iterator[bytes]:
        """Each entry's bytes. Secret files are never stored, so they read as empty."""
        for batch in batched(entries, 40):
            found = self.journal.load([entry.blob for entry in batch if entry and entry.blob])
            yield from (found.get(entry.blob, b"") if entry else b"" for entry in batch)

    def project(self, until: str | None = None) -> Tree:
        """The whole copy, as it stands or as it was at the checkpoint whose tree is `until`."""
        shipped = self.shipped
        [manifest] = self.contents([Entry(0, shipped.manifest)])
        if not manifest:
            raise missing(shipped.manifest)
        entries = {name: Entry(*fields) for name, fields in json.loads(manifest).items()}
        for event in self.journal.read(self.run_id, only=[CheckpointTaken, FilesChanged]):
            if isinstance(event, CheckpointTaken) and event.tree == until:
                break
            if isinstance(event, FilesChanged):
                advance(entries, event.changes, shipped.folder)
        return entries

    def listing(self, tree: str) -> Tree:
        """The workspace's files and links at a checkpoint."""
        return {name: entry for name, entry in within(self.project(tree), self.shipped.folder).items() if entry.blob}

    def blobs(self) -> set[str]:
        """The ids of all the blobs that the run refers to."""
        changes = [change for event in self.journal.read(self.run_id, only=[FilesChanged]) for change in event.changes]
        manifests = self.journal.load([it.manifest for it in self.journal.read(self.run_id, only=[WorkspaceShipped])])
        return {
            *manifests,
            *(blob for manifest in manifests.values() for _, blob in json.loads(manifest).values()),
            *(event.blob for event in self.journal.read(self.run_id, only=[OutputKept])),
            *(side.blob for change in changes for side in (change.before, change.after) if side),
        }
