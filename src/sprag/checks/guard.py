"""A guard: the test for one known mistake, as a pure function of an `Effect`.

A live run, `sprag hook`, a proof and a backtest all call `Guard.hits`. A new kind of guard is a field of `Guard`, a
function that finds its hits, and a row of `KINDS`. This module is light, since `sprag hook` runs before every call.
"""

import math
import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import regex
from pathspec import GitIgnoreSpec

from sprag.core.effects import Effect, FileEffect
from sprag.errors import UsageError
from sprag.shell.line import parse
from sprag.util.paths import child, matcher, read_document
from sprag.util.text import short_hash

SECONDS = 2.0
_LONGEST_PATTERN = 2000
_MOST_REPEATS = 100_000
_UNSET: tuple[Any, ...] = (None, "", [], ())
Finder = Callable[[str], list[str]]
_REST_OF_NAME = re.compile(r"[\w.]*")
_WORD = re.compile(r"\w+")
_COMMENT = re.compile(r"\s*(#(?![a-z!\[])|//|/\*|\* |-- |<!--)")


@dataclass(frozen=True)
class Hit:
    """Why a guard fires. A hit with no `path` is about the call as a whole."""

    evidence: str
    path: str | None = None
    line: str | None = None
    broke: bool = False


@dataclass(frozen=True)
class Guard:
    """Give one of `adds` or `command` (regular expressions), `protects` (globs), `run` with `on`, or `check`.

    `check` is a function of an `Effect`. It passes by returning None or True, and fires by returning False or text.
    """

    id: str
    message: str = ""
    files: str | Sequence[str] | None = None
    adds: str | None = None
    command: str | None = None
    protects: str | Sequence[str] | None = None
    run: str | None = None
    on: str | None = None
    check: Callable[[Effect], Any] | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) not in _UNSET for kind in KINDS) != 1:
            raise UsageError(f"guard: it needs exactly one of {', '.join(kind for kind in KINDS if kind != 'check')}")
        if bool(self.run) != bool(self.on) or (self.files and self.looks_at != "texts"):
            raise UsageError("guard: `on` goes with `run`, which needs it; `files`, with a kind that reads files")
        _setting("message", _text, self.message)
        _setting("on", _text, self.on or "")
        self._value, self._scope  # noqa: B018

    @cached_property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) not in _UNSET)

    @property
    def looks_at(self) -> str:
        return KINDS[self.kind].looks_at

    @cached_property
    def _value(self) -> Any:
        return _setting(self.kind, KINDS[self.kind].parse, getattr(self, self.kind))

    @cached_property
    def _scope(self) -> GitIgnoreSpec:
        scope: GitIgnoreSpec = self._value if self.looks_at == "paths" else _setting("files", _globs, self.files or "*")
        return scope

    @property
    def fingerprint(self) -> str:
        """A hash of what the guard tests. Cases store it, so a kind that is added must not change the others'."""
        first = ["files", "adds", "command", "protects", "run", "on"]
        later = [] if self.kind in first else [self.kind, getattr(self, self.kind)]
        return short_hash(repr([*(getattr(self, name) for name in first), *later]))

    def covers(self, path: str) -> bool:
        return self.looks_at != "command" and self._scope.match_file(path)

    def had_its_chance(self, effect: Effect) -> bool:
        """Whether the call was of the kind that could have been this mistake."""
        if self.looks_at == "command":
            return bool(effect.command)
        if self.looks_at == "paths":
            return bool(effect.files or (effect.paths and (effect.edit or effect.result)))
        return any(self.covers(file.path) and file.after for file in effect.files)

    def hits(self, effect: Effect) -> list[Hit]:
        """Why the guard fires, if it does. One that breaks or runs out of time fires too."""
        covered = replace(effect, files=[file for file in effect.files if self.covers(file.path)])
        try:
            hits = list(KINDS[self.kind].hits(self._value, covered))
        except TimeoutError:
            problem = f"its pattern took over {SECONDS:g} s. The user must simplify it."
            return [Hit(f"The guard broke: {problem}", broke=True)]
        except Exception as error:
            return [Hit(f"The guard broke with {type(error).__name__}: {error}. The user must mend it.", broke=True)]
        return hits

    def explain(self, hits: Sequence[Hit]) -> str:
        """What the model is told."""
        evidence = [hit.evidence for hit in hits[:10] if hit.evidence]
        return "\n".join([f'This breaks the rule "{self.id}". {self.message}'.strip(), *evidence])

    @classmethod
    def from_table(cls, id: str, table: Any) -> Self:
        """Make a guard from the `[guard]` of a rule's file."""
        if not isinstance(table, dict):
            raise UsageError("guard: it must be a table")
        values = {key.lower(): value for key, value in table.items()}
        known = [field.name for field in fields(cls) if field.name not in ("id", "check")]
        if unknown := values.keys() - set(known):
            raise UsageError(f"guard.{unknown.pop()}: there is no such setting. The keys here are: {', '.join(known)}.")
        if isinstance(values.get("on"), str):
            values["on"] = values["on"].lower()
        return cls(id, **values)


def _setting(name: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return parse(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"guard.{name}: {error}") from None


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it must be text, not {value!r}")
    return value


def _globs(value: Any) -> GitIgnoreSpec:
    return matcher([_text(glob) for glob in value] if isinstance(value, list | tuple) else _text(value))


class Pattern:
    """A regular expression from a rule, which can't hang the run."""

    def __init__(self, value: Any) -> None:
        text = _text(value)
        # Compiling unrolls counted repeats, and no timeout covers that.
        repeats = math.prod(max(1, int(count)) for count in re.findall(r"(?<!\\)\{\s*(\d+)", text[:_LONGEST_PATTERN]))
        if len(text) > _LONGEST_PATTERN or repeats > _MOST_REPEATS:
            raise ValueError("the regular expression is too large")
        try:
            self._compiled = regex.compile(text, regex.MULTILINE)
        except (regex.error, ValueError, KeyError, RecursionError) as error:
            raise ValueError(f"{text!r} is not a regular expression: {error}") from None
        if self._compiled.search("") and self._compiled.search("\0"):
            raise ValueError(f"{text!r} matches everything")

    def finder(self, effect: Effect) -> Finder:
        """A function that lists the matches in a text, each with the name that it is part of. It can time out."""
        # A second more for each megabyte, so that a large honest change can't run the guard out of time.
        size = sum(len(file.after or "") + len(file.before or "") for file in effect.files)
        deadline = time.monotonic() + SECONDS + size / 1_000_000

        def find(text: str) -> list[str]:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            matches = self._compiled.finditer(text, timeout=left)
            return [found[0] + _REST_OF_NAME.findall(text, found.end(), found.end() + 100)[0] for found in matches]

        return find


def _new_lines(pattern: Pattern, effect: Effect) -> Iterator[Hit]:
    for path, line in added_lines(effect.files, pattern.finder(effect)):
        yield Hit(f"{path}: {line.strip()[:300]}", path, line)


def _matching_command(pattern: Pattern, effect: Effect) -> list[Hit]:
    if not effect.command:
        return []
    find = pattern.finder(effect)
    lines = [*(command.plain for command in parse(effect.command).commands), effect.command]
    return [Hit(line[:300]) for line in lines if find(line)][:1]


def _changed_files(globs: GitIgnoreSpec, effect: Effect) -> list[Hit]:
    return [Hit(file.path, file.path) for file in effect.files]


def _objection(function: Callable[[Effect], Any], effect: Effect) -> list[Hit]:
    verdict = function(effect)
    return [] if verdict in (None, True, "") else [Hit("" if verdict is False else str(verdict))]


@dataclass(frozen=True)
class Kind:
    """A kind of guard. `parse` checks its key's value, or raises `ValueError`; `hits` is given the result.

    `looks_at` is "command" for the shell line, "texts" for the files that match the guard's `files`, or "paths" for
    the files that match the key's own globs. `effect.files` holds only those.
    """

    looks_at: Literal["command", "texts", "paths"]
    parse: Callable[[Any], Any]
    hits: Callable[[Any, Effect], Iterable[Hit]]


KINDS = {
    "adds": Kind("texts", Pattern, _new_lines),
    "command": Kind("command", Pattern, _matching_command),
    "protects": Kind("paths", _globs, _changed_files),
    "run": Kind("texts", _text, lambda command, effect: []),  # It runs as a hook, and only that can fire.
    "check": Kind("texts", lambda function: function, _objection),
}


def added_lines(files: Sequence[FileEffect], find: Finder) -> Iterator[tuple[str, str]]:
    """Each new line with a match, and its file. An old one that was moved, reformatted or edited isn't new."""
    removed: list[tuple[str, str]] = []
    added: list[tuple[str, str]] = []
    for file in files:
        before, after = (file.before or "").splitlines(), (file.after or "").splitlines()
        removed += [(file.path, line) for line in only_in(before, after)]
        added += [(file.path, line) for line in only_in(after, before) if find(line)]
    if not added:
        return
    moved = Counter(line.strip() for _, line in removed)
    code = [(path, line, find(line)) for path, line in removed if not _COMMENT.match(line)]
    # A formatter splits, joins and sorts, but brings in no new word, and leaves no more matches than there were.
    words = {word for _, line, _ in code for word in _WORD.findall(line)}
    spare = sum(len(matches) for _, _, matches in code)
    old: dict[str, deque[tuple[str, list[str]]]] = defaultdict(deque)
    for path, line, matches in (item for item in code if item[2]):
        old[path].append((line, matches))
    for path, line in sorted(added, key=lambda item: not moved[item[1].strip()]):
        matches = find(line)
        if _COMMENT.match(line) and moved[line.strip()]:
            moved[line.strip()] -= 1
        elif spare >= len(matches) and (
            words.issuperset(_WORD.findall(line)) or _take_original(line, matches, old[path])
        ):
            spare -= len(matches)
        else:
            yield path, line


def _take_original(line: str, matches: list[str], old: deque[tuple[str, list[str]]]) -> bool:
    """Find the old line that this one is an edit of, and remove it. Lines come in order, so it is near the front."""
    for candidate in islice(old, 50):
        likeness = SequenceMatcher(None, candidate[0].strip()[:500], line.strip()[:500], autojunk=False).ratio()
        if len(matches) <= len(candidate[1]) and likeness >= (0.5 if set(matches) <= set(candidate[1]) else 0.85):
            old.remove(candidate)
            return True
    return False


def only_in(lines: Sequence[str], others: Sequence[str]) -> list[str]:
    unmatched, found = Counter(others), []
    for line in lines:
        unmatched[line] -= 1
        if unmatched[line] < 0:
            found.append(line)
    return found


def rule_files(folder: Path) -> list[Path]:
    """The rules of the project whose `.sprag` is in this folder."""
    top = child(folder, ".sprag")
    rules = top and child(top, "rules")
    paths = sorted(rules.iterdir()) if rules and rules.is_dir() else []
    return [path for path in paths if path.suffix.lower() == ".toml" and not path.name.startswith(".")]


def guard_in(path: Path) -> Guard | None:
    """Read only the guard of a rule's file, for `sprag hook`, which has no time to validate the rest."""
    tables = [value for key, value in read_document(path).items() if key.lower() == "guard"]
    try:
        return Guard.from_table(path.stem.lower(), tables[0]) if tables else None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
