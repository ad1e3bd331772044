"""How a path in the workspace changed, and the store that can put it back."""

import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

from sprag.core.text import valid

LARGEST_COPY = 20_000_000


@dataclass(frozen=True)
class Entry:
    """A file, link or folder. `blob` names its content; what was too big to copy has a `skipped` stamp instead."""

    mode: int
    blob: str = ""
    skipped: str = ""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode) and bool(self.blob)


@dataclass(frozen=True)
class Change:
    """`path` is relative to the workspace. If it isn't valid Unicode, `raw` has its bytes in hex.

    A file that was `moved_in` from a folder that checkpoints leave out has no place that they could put it back in.
    """

    path: str
    before: Entry | None
    after: Entry | None
    raw: str = ""
    moved_in: bool = False

    @classmethod
    def of(cls, name: str, before: Entry | None, after: Entry | None) -> Self:
        return cls(valid(name), before, after, "" if valid(name) == name else os.fsencode(name).hex())

    @property
    def name(self) -> str:
        """The path as the file system knows it."""
        return os.fsdecode(bytes.fromhex(self.raw)) if self.raw else self.path

    @property
    def reversible(self) -> bool:
        return not self.moved_in and not any(entry and entry.skipped for entry in (self.before, self.after))

    @property
    def of_a_folder(self) -> bool:
        return all(entry is None or entry.is_folder for entry in (self.before, self.after))

    def reversed(self) -> "Change":
        return replace(self, before=self.after, after=self.before)


def merged(changes: Iterable[Change]) -> list[Change]:
    """The net effect of changes made one after another."""
    net: dict[str, Change] = {}
    for change in changes:
        first = net.get(change.name, change)
        net[change.name] = replace(change, before=first.before, moved_in=first.moved_in or change.moved_in)
        if net[change.name].before == change.after:
            del net[change.name]
    return [change for _, change in sorted(net.items())]


@dataclass(frozen=True)
class Snapshot:
    tree: str
    too_big: Sequence[str]
    commits: tuple[str, ...]


class Contents(Protocol):
    """Where a run's checkpoints can be read."""

    def contents(self, entries: Sequence[Entry | None]) -> list[bytes]: ...

    def require(self, blobs: Sequence[str]) -> None:
        """Raise unless all of these are there."""

    def listing(self, tree: str) -> dict[str, Entry]: ...


class Checkpoints(Protocol):
    """Its methods block, so call them in a thread."""

    def pin(self, names: Iterable[str]) -> None:
        """From now on, copy these files even if they lie in a folder that is left out."""

    def begin(self, token: str) -> Snapshot: ...

    def was_committed(self, commits: Sequence[str], path: str, line: str) -> bool:
        """Whether the file ever had this line, in the history of these commits of the user's."""

    def end(self, token: str) -> list[Change]:
        """What has changed since `begin`, even if a crash came between."""

    def beat(self) -> None:
        """Mark this process as alive, so that what changes after a crash isn't taken for the agent's work."""

    def conflicts(self, changes: Sequence[Change]) -> list[str]:
        """The paths that weren't as these changes need them to be, at `begin`."""

    def apply(self, changes: Sequence[Change]) -> None:
        """Bring each path to its `after`, or raise before touching any."""

    def contents(self, entries: Sequence[Entry | None]) -> list[bytes]: ...
