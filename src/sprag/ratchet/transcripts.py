"""Finding other agents' transcripts, and reading one as rounds, in bounded memory."""

import heapq
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from pathlib import Path

from sprag.errors import UsageError
from sprag.ratchet import agents
from sprag.ratchet.agents.base import Entry, Feedback, Message, OtherAgent, Outcome, OwnCall, Source, Turn, rows
from sprag.util.git import Repository
from sprag.util.text import short_hash

_MOST_OPEN_ROUNDS = 50


@dataclass
class Round:
    """One reply, which may span several rows, with the results of its calls. Or else a `message`.

    `step` counts the session's own replies, so a subagent's round has the step that started it.
    """

    source: Source
    time: datetime
    step: int
    message: Message | None = None
    turn: Turn | None = None
    texts: list[str] = field(default_factory=list)
    calls: dict[str, list[OwnCall]] = field(default_factory=dict)
    results: dict[str, Outcome] = field(default_factory=dict)
    feedback: dict[str, str] = field(default_factory=dict)

    def add(self, turn: Turn) -> None:
        self.turn = turn
        self.texts += filter(None, [turn.text])
        self.calls |= {id: list(calls) for id, calls in turn.calls.items()}


@dataclass
class Transcript:
    """`skipped` counts the unreadable rows so far."""

    path: Path
    agent: OtherAgent
    skipped: int = 0

    @classmethod
    def at(cls, path: Path) -> "Transcript":
        every = list(map(agents.named, agents.NAMES))
        authors = (agent for row in islice(rows(path), 200) for agent in every if agent.wrote(row))
        return cls(path, next(authors, every[0]))

    @cached_property
    def _first(self) -> Source | None:
        return next((entry.source for entry in Transcript(self.path, self.agent).entries()), None)

    def run_id(self, project: Path) -> str:
        """The id that it has as a run of this project. An empty transcript has none."""
        if self._first is None:
            return ""
        session = re.sub(r"[^\w-]", "", self._first.session or self.path.stem, flags=re.ASCII)[:36]
        digest = short_hash(repr((session, self._first.key or None, str(project))))[:6]
        return f"{self.agent.name.partition('-')[0]}-{session[:8]}-{digest}"

    def _skip(self) -> None:
        self.skipped += 1

    def entries(self) -> Iterator[Entry]:
        read = self.agent.reader(self.path)
        for row in rows(self.path, self._skip):
            try:
                yield from list(read(row))
            except (KeyError, TypeError, ValueError, AttributeError):
                self._skip()

    def _with_asides(self) -> Iterator[Entry]:
        """A subagent's work is in files of its own, or else in the session's, and sometimes in both."""
        paths = self.agent.asides(self.path)
        own = (entry for entry in self.entries() if not (paths and entry.source.aside))
        others = [_aside(Transcript(path, self.agent).entries()) for path in paths]
        return heapq.merge(own, *others, key=lambda entry: entry.source.time)

    def rounds(self, *, with_asides: bool = False) -> Iterator[Round]:
        open: deque[Round] = deque()
        time, step = datetime.fromtimestamp(self.path.stat().st_mtime, UTC), 0
        for entry in self._with_asides() if with_asides else (it for it in self.entries() if not it.source.aside):
            with suppress(ValueError, OverflowError):
                time = datetime.fromisoformat(entry.source.time).astimezone(UTC)
            if isinstance(entry, Outcome):
                for round in (round for round in open if entry.call in round.calls):
                    round.results[entry.call] = entry
            elif isinstance(entry, Feedback):
                for round in (round for round in open if entry.call in round.calls):
                    round.feedback[entry.call] = f"{round.feedback.get(entry.call, '')}\n{entry.text}"
            elif isinstance(entry, Message):
                if not entry.source.aside:
                    open.append(Round(entry.source, time, step, entry))
            else:
                begun = next((it for it in open if it.turn and it.turn.id == entry.id), None)
                if begun is None:
                    step += 0 if entry.source.aside else 1
                    open.append(begun := Round(entry.source, time, step))
                begun.add(entry)
            # Results can come late, so a round waits for them, but not for ever.
            while len(open) > _MOST_OPEN_ROUNDS or (len(open) > 2 and open[0].calls.keys() <= open[0].results.keys()):
                yield open.popleft()
        yield from open


def _aside(entries: Iterator[Entry]) -> Iterator[Entry]:
    return (entry._replace(source=entry.source._replace(aside=True)) for entry in entries)


def find_transcripts(root: Path, path: Path | None = None) -> list[Transcript]:
    """Those of a project, its subfolders and its worktrees; or else all at a path."""
    if path is None:
        listing = Repository.at(root).ask("worktree", "list", "--porcelain") if (root / ".git").exists() else ""
        roots = [root, *(Path(it) for it in re.findall(r"(?m)^worktree (.*)", listing))]
        every = map(agents.named, agents.NAMES)
        return [Transcript(found, agent) for agent in every for found in agent.transcripts(roots)]
    files = sorted(it for it in path.rglob("*") if it.suffix.lower() == ".jsonl") if path.is_dir() else [path]
    if not (found := [Transcript.at(file) for file in files if file.is_file()]):
        raise UsageError(f"There are no transcripts at {path}. Give the path of a .jsonl file or a folder.")
    asides = {aside for transcript in found for aside in transcript.agent.asides(transcript.path)}
    return [transcript for transcript in found if transcript.path not in asides]
