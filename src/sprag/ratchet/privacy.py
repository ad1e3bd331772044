"""Keeping out of a case whatever the agent read from the files that git ignores."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sprag.checks.guard import Guard
from sprag.checks.patterns import Pattern
from sprag.core.effects import Effect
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
_COMMON = re.compile(r"[a-z]{1,7}")
_QUOTED = re.compile(r"""["']([\w./-]{1,200})["']""")
_SCRIPTS = {".py", ".sh", ".js", ".mjs", ".ts", ".rb", ".pl", ".R", ".sql"}
_MOST_FILES, _MOST_BYTES = 20_000, 100_000_000


class IgnoredText:
    """The words that the run's results took from ignored files. Those that the project also has in the open are not."""

    def __init__(self, project: Project, record: RecordedRun, include: Sequence[str], public: str) -> None:
        self._repository = Repository.at(project.root)
        self._workspace, self._worked_in = project.base / record.prefix, str(record.workspace)
        self._included = matcher(include)
        self._record = record
        named = {
            name for made in record.calls for name in self._named_by(made.call) if not name.startswith(("/", ".."))
        }
        # A file that was read may be gone by now.
        paths = "".join(f"{self._workspace / name}\0" for name in named)
        gone = self._repository.names("check-ignore", "-z", "--stdin", stdin=paths) if paths else []
        ignored = [project.root / name for name in (*self._repository.ignored(), *gone)]
        anyones = CACHES | DEPENDENCIES | set(HARNESS_FILES)
        self._ignored = [it for it in dict.fromkeys(ignored) if anyones.isdisjoint(it.relative_to(project.root).parts)]

        read, unexplained, own = self._sorted_words()
        self._words = (read | self._in_ignored_files(unexplained - read - own)) - own - set(_WORD.findall(public))
        if self._words:
            for path in self._repository.tracks([project.root]):
                self._words.difference_update(_WORD.findall(as_text(_start_of(path, 1_000_000))))

    def _sorted_words(self) -> tuple[set[str], set[str], set[str]]:
        """The words read from ignored files; all those in results and changed files; those the model had first."""
        record, read, seen, own = self._record, set[str](), set[str](), set[str]()
        runs = {made.run for made in record.calls}
        results = {it.call_id: it.result for run in runs for it in record.journal.read(run, only=[CallFinished])}
        for made, effect in record.effects():
            own |= {word for text in made.call.input.values() for word in _WORD.findall(str(text))} - seen
            printed = _WORD.findall(results[made.call.id].output) if made.call.id in results else []
            written = [word for file in effect.files for word in _WORD.findall((file.after or "")[:200_000])]
            seen.update(printed, written)
            if self.is_read_by(made.call):
                read.update(printed)
        return read, seen, own

    def allow(self, guard: Guard | None) -> None:
        """What the rule itself names is in the open already."""
        for pattern in filter(None, [guard.adds, guard.removes, guard.command] if guard else []):
            find = Pattern(pattern).finder(Effect())
            self._words = {word for word in self._words if word not in pattern and not find(word)}

    def covers(self, name: str) -> bool:
        """Whether git ignores a path of the workspace, and the user hasn't asked to include it."""
        path = Path(os.path.normpath(self._workspace / name.removeprefix(f"{self._worked_in}/")))
        return inside(path, self._ignored) and not self._included.match_file(os.path.relpath(path, self._workspace))

    def is_read_by(self, call: Call) -> bool:
        """Whether a call names an ignored file, or runs code that does."""
        names = self._named_by(call)
        if not (command := effect_of(call.name, call.input).command):
            return any(map(self.covers, names))
        scripts = [self._workspace / name for name in names if Path(name).suffix in _SCRIPTS]
        code = "\n".join([command, *(as_text(_start_of(path, 100_000)) for path in scripts)])
        quoted = [name for name in _QUOTED.findall(code) if not name.startswith("/")]
        return any(map(self.covers, [*names, *quoted]))

    def _named_by(self, call: Call) -> list[str]:
        effect = effect_of(call.name, call.input)
        commands = parse(effect.command).commands
        names = [os.path.join(folder, word) for it in commands for word in it.operands for folder in it.folders]
        names += [path] if isinstance(path := call.input.get("path"), str) and not effect.edit else []
        patterns = [
            os.path.normpath(name) for name in names if "\0" not in name and "\n" not in name and len(name) < 250
        ]
        return [name for pattern in patterns for name in (pattern, *glob.glob(pattern, root_dir=self._workspace))]

    def without_lines(self, result: str) -> str:
        """A result without the lines that hold any of the words."""
        return "\n".join(
            line if self._words.isdisjoint(_WORD.findall(line)) else LEFT_OUT for line in result.split("\n")
        )

    def redact(self, text: str) -> str:
        """Hide the words in what the model wrote, except short plain ones, which are any text's."""

        def hide(found: re.Match[str]) -> str:
            return "[left out]" if found[0] in self._words and not _COMMON.fullmatch(found[0]) else found[0]

        return _WORD.sub(hide, text) if self._words else text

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
