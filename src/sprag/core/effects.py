"""What a call does: the command that it runs, and how it changes files."""

import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from sprag.util.text import valid

if TYPE_CHECKING:
    from sprag.core.messages import Call, ToolResult


LARGEST_HELD = 1_000_000_000


@dataclass(frozen=True)
class FileEffect:
    """A file's text before and after. None means that there was no such file."""

    path: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Edit:
    """What a file tool sets out to write: `new` in place of `old`, or with no `old`, in place of the whole file."""

    path: str
    new: str
    old: str | None = None
    everywhere: bool = False


@dataclass(frozen=True)
class Effect:
    """What a check judges. The tool describes `command`, how it runs, and `edit`; the rest is added as it is known.

    `paths` are all that the call names or changed. `files` has the texts of those that some check reads.
    At a stop there is no call, but the model's `answer`, and a count of the `refusals` so far.
    At a commit, `commits` says where the branch was before them and where it is now, and `messages` are theirs.
    """

    tool: str = ""
    input: dict[str, Any] = field(default_factory=dict)
    files: Sequence[FileEffect] = ()
    command: str = ""
    network: bool = False
    outside: bool = False
    edit: Edit | None = None
    paths: Sequence[str] = ()
    call: "Call | None" = None
    result: "ToolResult | None" = None
    seconds: float = 0.0
    commits: "GitChange | None" = None
    messages: Sequence[str] = ()
    answer: str | None = None
    refusals: int = 0

    def with_files(self, files: Sequence[FileEffect]) -> Self:
        return replace(self, files=files, paths=[file.path for file in files])


def of_command(tool: str, input: dict[str, Any]) -> Effect:
    """Describe a call of a tool that runs `command`. It takes any input, since a stored call may be invalid."""
    command = given if isinstance(given := input.get("command"), str) else ""
    return Effect(tool, input, command=command, network=bool(input.get("network")), outside=bool(input.get("outside")))


def of_edit(tool: str, input: dict[str, Any]) -> Effect:
    """Describe a call of a tool that gives `path` its whole `content`, or puts `new` in place of `old`."""
    path, new = input.get("path"), input.get("content", input.get("new"))
    if not (isinstance(path, str) and isinstance(new, str)) or "\0" in path:
        return Effect(tool, input)
    old = None if "content" in input else str(input.get("old"))
    return Effect(tool, input, edit=Edit(path, new, old, bool(input.get("replace_all"))))


@dataclass(frozen=True)
class Entry:
    """A file, link or folder. `blob` names its content; what checkpoints don't hold has a `skipped` note instead.

    For a large file that note is "SIZE@MTIME", and `copy` names its content if it was copied just before a change.
    """

    mode: int
    blob: str = ""
    skipped: str = ""
    copy: str = field(default="", compare=False)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode) and bool(self.blob)

    @property
    def is_held(self) -> bool:
        """Whether it can be brought back."""
        return not self.skipped or bool(self.copy)

    @property
    def can_be_held(self) -> bool:
        size, at, _ = self.skipped.partition("@")
        return self.is_held or (bool(at) and int(size) <= LARGEST_HELD)


@dataclass(frozen=True)
class Change:
    """How one path in the workspace changed. If the path isn't valid Unicode, `raw` has its bytes in hex.

    `moved_in` marks a file that came from a folder that checkpoints leave out, so that undo can't put it back.
    `by_git` marks what a checkout, merge or the like brought, which is not the agent's work.
    """

    path: str
    before: Entry | None
    after: Entry | None
    raw: str = ""
    moved_in: bool = False
    by_git: bool = False

    @classmethod
    def of(cls, name: str, before: Entry | None, after: Entry | None) -> Self:
        return cls(valid(name), before, after, "" if valid(name) == name else os.fsencode(name).hex())

    @property
    def name(self) -> str:
        """The path as the file system knows it."""
        return os.fsdecode(bytes.fromhex(self.raw)) if self.raw else self.path

    @property
    def is_lost(self) -> bool:
        """Whether it destroyed something that can't be brought back. A change of mode alone destroys nothing."""
        before, after = self.before, self.after
        return before is not None and not before.is_held and not (after and after.skipped == before.skipped)

    @property
    def reversible(self) -> bool:
        if self.before and self.after and self.before.skipped == self.after.skipped:
            return True
        return not (self.moved_in or self.is_lost) and (self.after is None or self.after.can_be_held)

    @property
    def of_a_folder(self) -> bool:
        return all(entry is None or entry.is_folder for entry in (self.before, self.after))

    def reversed(self) -> "Change":
        return replace(self, before=self.after, after=self.before)


@dataclass(frozen=True)
class GitChange:
    """How a ref, HEAD, or an entry of the index ("index:PATH") changed. A value of None means that there was none.

    `made` lists the commits that the agent made on the way, oldest first. With `by_git`, a merge or the like made them.
    """

    name: str
    before: str | None
    after: str | None
    made: tuple[str, ...] = ()
    by_git: bool = False

    def reversed(self) -> "GitChange":
        return GitChange(self.name, self.after, self.before)


def to_files(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if not change.of_a_folder]


def merged(changes: Iterable[Change]) -> list[Change]:
    """The net effect of changes made one after another."""
    net: dict[str, Change] = {}
    for change in changes:
        first = net.get(change.name, change)
        moved_in, by_git = first.moved_in or change.moved_in, first.by_git and change.by_git
        net[change.name] = replace(change, before=first.before, moved_in=moved_in, by_git=by_git)
        if net[change.name].before == change.after:
            del net[change.name]
    return [change for _, change in sorted(net.items())]


def own_work(changes: Iterable[Change]) -> list[Change]:
    """The net effect of changes, counted for each path from the last thing that git brought there."""
    own: dict[str, list[Change]] = {}
    for change in changes:
        own[change.name] = [] if change.by_git else [*own.get(change.name, ()), change]
    return merged(change for chain in own.values() for change in chain)


def interleaved(changes: Iterable[Change]) -> list[str]:
    """The files that someone else changed between two of these changes."""
    chains: dict[str, Change] = {}
    broken = []
    for change in changes:
        if (earlier := chains.get(change.name)) and earlier.after != change.before and not change.of_a_folder:
            broken.append(change.path)
        chains[change.name] = Change(change.path, (earlier or change).before, change.after)
        if chains[change.name].before == change.after:
            del chains[change.name]
    return broken
