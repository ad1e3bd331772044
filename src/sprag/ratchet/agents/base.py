"""What Sprag must know of another agent, and the entries that its transcripts are turned into."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

Row = dict[str, Any]
# A call under the name of Sprag's own tool, if there is one.
OwnCall = tuple[str, Row]
Moment = Literal["before", "after", "stop"]
_LONGEST_LINE = 16_000_000


class Source(NamedTuple):
    """Where an entry stands. `key` is its own id. If `aside`, it is a subagent's."""

    session: str
    key: str
    time: str
    folder: str
    aside: bool = False


class Message(NamedTuple):
    """Words that reach the model. A "queued" one was typed in mid-turn; an "interrupt" has no words of the user's."""

    source: Source
    text: str
    kind: Literal["user", "queued", "interrupt", "harness"]


class Turn(NamedTuple):
    """A reply, or a part of one. `calls` are by id; `usage` is input, output, read from cache and written to it."""

    source: Source
    id: str
    model: str
    text: str = ""
    calls: Mapping[str, Sequence[OwnCall]] = {}
    usage: tuple[int, int, int, int] = (0, 0, 0, 0)


class Outcome(NamedTuple):
    """A call's result. `original` is the text that it overwrote; `said` is the user's reason for a denial."""

    source: Source
    call: str
    text: str
    is_error: bool = False
    exit_code: int | None = None
    denied: bool = False
    said: str = ""
    original: str | None = None


class Feedback(NamedTuple):
    """What a hook said against a call that had been made."""

    source: Source
    call: str
    text: str


Entry = Message | Turn | Outcome | Feedback
Reader = Callable[[Row], Iterable[Entry]]


class Ending(NamedTuple):
    """How a trial in another agent ended. `trouble` is a failure that isn't the model's doing."""

    completed: bool
    trouble: str = ""
    cost: float | None = None


class OtherAgent:
    name: ClassVar[str]
    title: ClassVar[str]
    protocol: ClassVar[str]
    # The instruction files that it loads on each turn. The first group that has any counts.
    instructions: ClassVar[Sequence[Sequence[str]]]
    skills: ClassVar[str] = ".agents/skills"
    # Its settings files that take hooks, its events with their moment and matcher, and what the user must still do.
    settings: ClassVar[Sequence[str]]
    events: ClassVar[Mapping[str, tuple[Moment, str]]]
    to_accept: ClassVar[str]
    can_ask: ClassVar[bool] = False
    # Whether it shows the model a hook's command with each refusal after a call or at a stop, so that must be short.
    quotes_hooks: ClassVar[bool] = False

    def calls(self, tool: str, input: Row) -> list[OwnCall]:
        raise NotImplementedError

    def exit_code(self, event: Row) -> int | None:
        """The exit status of the command that a hook event is about, if it is known."""
        raise NotImplementedError

    def transcripts(self, roots: Sequence[Path]) -> Iterator[Path]:
        """Its transcripts of sessions that began in these folders, or below them."""
        raise NotImplementedError

    def wrote(self, row: Row) -> bool:
        """Whether this is a row that only its transcripts have."""
        raise NotImplementedError

    def reader(self, path: Path | None) -> Reader:
        """A function that is given each row of a transcript in turn. With no `path`, of a trial's output."""
        raise NotImplementedError

    def asides(self, path: Path) -> list[Path]:
        """The transcripts of a session's subagents."""
        return []

    def trial_command(self, model: str, steps: int | None, dollars: float) -> list[str]:
        """The command that does the task on its stdin, confined to its folder, and prints rows of JSON."""
        raise NotImplementedError

    def trial_environment(self) -> dict[str, str]:
        return {}

    def ending(self, row: Row) -> Ending | None:
        raise NotImplementedError


def rows(path: Path, unreadable: Callable[[], None] = lambda: None) -> Iterator[Row]:
    """Each row of a file of JSON lines. A line that is torn or too long is passed over."""
    with path.open("rb") as file:
        while line := file.readline(_LONGEST_LINE):
            rest = line
            while len(rest) == _LONGEST_LINE and not rest.endswith(b"\n"):
                rest = file.readline(_LONGEST_LINE)
            try:
                row = json.loads(line, parse_constant=str) if line.strip() else {}
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield row
            else:
                unreadable()


def text_in(content: Any) -> str:
    """A message's text, whether it is a string or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(str(block["text"]) for block in content if isinstance(block, dict) and "text" in block)
    return str(content or "")


def is_below(folder: Any, roots: Sequence[Path]) -> bool:
    return isinstance(folder, str) and any(Path(folder).resolve().is_relative_to(root) for root in roots)
