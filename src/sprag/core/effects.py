"""What a call does: the command that it runs, and how it changes files."""

import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from sprag.util.text import valid

if TYPE_CHECKING:
    from sprag.core.messages import Call, ToolResult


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
    """What a check judges. The tool describes `command`, `network` and `edit`; the rest is added as it is known.

    `paths` are all that the call names or changed. `files` has the texts of those that some check reads.
    At a stop there is no call, but the model's `answer`, and a count of the `refusals` so far.
    """

    tool: str = ""
    input: dict[str, Any] = field(default_factory=dict)
    files: Sequence[FileEffect] = ()
    command: str = ""
    network: bool = False
    edit: Edit | None = None
    paths: Sequence[str] = ()
    call: "Call | None" = None
    result: "ToolResult | None" = None
    seconds: float = 0.0
    answer: str | None = None
    refusals: int = 0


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
    """How one path in the workspace changed. If the path isn't valid Unicode, `raw` has its bytes in hex.

    `moved_in` marks a file that came from a folder that checkpoints leave out, so that undo can't put it back.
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
