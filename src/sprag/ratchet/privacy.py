"""Keeping out of a case whatever the agent read from the files that git ignores."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sprag.core.events import CallFinished
from sprag.core.messages import Call
from sprag.project import Project
from sprag.ratchet.backtest import RecordedRun
from sprag.shell.line import parse
from sprag.tools.effects import effect_of
from sprag.util.git import Repository
from sprag.util.paths import CACHES, DEPENDENCIES, HARNESS_FILES, NOT_SOURCE, inside, matcher
from sprag.util.text import as_text

LEFT_OUT = "[left out: from a file that git ignores]"
_WORD = re.compile(r"""[^\s\0,;:=|()'"`\\\[\]{}<>]{3,}(?<![.!?])""")
_MOST_FILES, _MOST_BYTES = 20_000, 100_000_000


class IgnoredText:
    """The words that the run's results took from ignored files. Those that the project also has in the open are not."""

    def __init__(self, project: Project, record: RecordedRun, include: Sequence[str], public: str) -> None:
        self._repository = Repository.at(project.root)
        self._workspace, self._worked_in = project.base / record.prefix, str(record.workspace)
        self._included = matcher(include)
        anyones = CACHES | DEPENDENCIES | set(HARNESS_FILES)
        names = [name for name in self._repository.ignored() if anyones.isdisjoint(Path(name).parts)]
        self._ignored = [project.root / name for name in names]

        calls, words, read = {made.call.id: made.call for made in record.calls}, set(), set()
        for run in {made.run for made in record.calls}:
            for event in record.journal.read(run, only=[CallFinished]):
                words.update(found := _WORD.findall(event.result.output))
                if event.call_id in calls and self.is_read_by(calls[event.call_id]):
                    read.update(found)
        self._words = (read | self._in_ignored_files(words - read)) - set(_WORD.findall(public))
        for path in self._repository.tracks([project.root]) if self._words else ():
            self._words.difference_update(_WORD.findall(as_text(_start_of(path, 1_000_000))))

    def allow(self, text: str) -> None:
        self._words = {word for word in self._words if word not in text}

    def covers(self, name: str) -> bool:
        """Whether git ignores a path of the workspace, and the user hasn't asked to include it."""
        path = Path(os.path.normpath(self._workspace / name.removeprefix(f"{self._worked_in}/")))
        return inside(path, self._ignored) and not self._included.match_file(os.path.relpath(path, self._workspace))

    def is_read_by(self, call: Call) -> bool:
        effect = effect_of(call.name, call.input)
        commands = parse(effect.command).commands
        names = [os.path.join(folder, word) for it in commands for word in it.operands for folder in it.folders]
        names += [path] if isinstance(path := call.input.get("path"), str) and not effect.edit else []
        patterns = [name for name in names if "\0" not in name]
        return any(self.covers(name) for it in patterns for name in (it, *glob.glob(it, root_dir=self._workspace)))

    def redact(self, text: str) -> str:
        return (
            _WORD.sub(lambda found: "[left out]" if found[0] in self._words else found[0], text)
            if self._words
            else text
        )

    def _in_ignored_files(self, words: set[str]) -> set[str]:
        """This finds what a search or a script printed, which no call names."""
        files = list(islice(self._files(), _MOST_FILES)) if words else []
        found, long_words = set[str](), [word for word in words if len(word) >= 6]
        for path in files:
            text = as_text(_start_of(path, max(_MOST_BYTES // len(files), 100_000)))
            found |= words.intersection(_WORD.findall(text))
            if "\0" in text and path.suffix.lower() in (".db", ".sqlite", ".sqlite3"):
                found |= {word for word in long_words if word in text}
        return found

    def _files(self) -> Iterator[Path]:
        for top in (path for path in self._ignored if path.name not in NOT_SOURCE):
            below = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
            yield from (path for path in (below if top.is_dir() else [top]) if self.covers(str(path)))


def _start_of(path: Path, size: int) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""
