"""A guard: the test for one known mistake. This module is light, because `sprag hook` runs before every tool call."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import regex
from pathspec import GitIgnoreSpec

from sprag.core.commands import plain_commands
from sprag.core.effects import Effect, added_lines
from sprag.core.errors import UsageError
from sprag.core.paths import child, matcher, read_document

SECONDS = 2.0
_KINDS = ("adds", "command", "protects", "run", "check")
_LONGEST_PATTERN = 2000
_MOST_REPEATS = 100_000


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
        for name in ("message", "adds", "command", "run", "on", "files", "protects"):
            value = getattr(self, name)
            texts = value if name in ("files", "protects") and isinstance(value, list | tuple) else [value]
            if value is not None and not all(isinstance(text, str) for text in texts):
                raise UsageError(f"guard.{name}: it must be text, not {value!r}")
        if sum(bool(getattr(self, kind)) for kind in _KINDS) != 1:
            raise UsageError("guard: it needs exactly one of adds, command, protects and run")
        if bool(self.run) != bool(self.on) or (self.files and (self.command or self.protects)):
            raise UsageError("guard: `on` goes with `run` and is needed there; `files` goes with `adds` or `run`")
        self._pattern, self._scope  # noqa: B018

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind))

    @cached_property
    def _pattern(self) -> "regex.Pattern[str]":
        text = self.adds or self.command or "unused"
        # Compiling unrolls counted repeats, and no timeout covers that.
        repeats = math.prod(max(1, int(count)) for count in re.findall(r"(?<!\\)\{\s*(\d+)", text[:_LONGEST_PATTERN]))
        if len(text) > _LONGEST_PATTERN or repeats > _MOST_REPEATS:
            raise UsageError(f"guard.{self.kind}: the regular expression is too large")
        try:
            pattern = regex.compile(text, regex.MULTILINE)
        except (regex.error, ValueError, KeyError, RecursionError) as error:
            raise UsageError(f"guard.{self.kind}: {text!r} is not a regular expression: {error}") from None
        if pattern.search("") and pattern.search("\0"):
            raise UsageError(f"guard.{self.kind}: {text!r} matches everything")
        return pattern

    @cached_property
    def _scope(self) -> GitIgnoreSpec:
        return matcher(self.protects or self.files or "*")

    def covers(self, path: str) -> bool:
        return not self.command and self._scope.match_file(path)

    def arguments(self, effect: Effect) -> list[str] | None:
        """The files that a `run` guard is given for a call, or None if the call doesn't concern it."""
        files = [file.path for file in effect.files if self.covers(file.path)]
        needs_files = self.on == "after_edit" or (self.files and self.on != "before_stop")
        return None if needs_files and not files else files

    def had_its_chance(self, effect: Effect) -> bool:
        """Whether the call was of the kind that could have been this mistake."""
        if self.command:
            return bool(effect.command)
        return any(self.protects or (self.covers(file.path) and file.after) for file in effect.files)

    def hits(self, effect: Effect) -> list[Hit]:
        """A guard that breaks or runs out of time fires. A `run` guard is a hook, and has no hits here."""
        try:
            return self._hits(effect, time.monotonic() + SECONDS)
        except TimeoutError:
            return [
                Hit(f"The guard broke: its pattern took over {SECONDS:g} s. The user must simplify it.", broke=True)
            ]
        except Exception as error:
            return [Hit(f"The guard broke with {type(error).__name__}: {error}. The user must mend it.", broke=True)]

    def _hits(self, effect: Effect, deadline: float) -> list[Hit]:
        def count(text: str) -> int:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            return len(self._pattern.findall(text, timeout=left))

        files = [file for file in effect.files if self.covers(file.path)]
        if self.check:
            verdict = self.check(effect)
            return [] if verdict in (None, True, "") else [Hit("" if verdict is False else str(verdict))]
        if self.command and effect.command:
            lines = [*plain_commands(effect.command), effect.command]
            return [Hit(line[:300]) for line in lines if count(line)][:1]
        if self.protects:
            return [Hit(file.path, file.path) for file in files]
        if self.adds:
            # A second more for each megabyte, so that a large honest change can't run the guard out of time.
            deadline += sum(len(file.after or "") + len(file.before or "") for file in files) / 1_000_000
            return [Hit(f"{path}: {line.strip()[:300]}", path, line) for path, line in added_lines(files, count)]
        return []

    @classmethod
    def from_table(cls, id: str, table: Any) -> Self:
        """From the `[guard]` of a rule's file."""
        if not isinstance(table, dict):
            raise UsageError("guard: it must be a table")
        values = {key.lower(): value for key, value in table.items()}
        known = [field.name for field in fields(cls) if field.name not in ("id", "check")]
        if unknown := values.keys() - set(known):
            raise UsageError(f"guard.{unknown.pop()}: there is no such setting. The keys here are: {', '.join(known)}.")
        if isinstance(values.get("on"), str):
            values["on"] = values["on"].lower()
        return cls(id, **values)


def rule_files(folder: Path) -> list[Path]:
    """The rules of the project whose `.sprag` is in this folder."""
    top = child(folder, ".sprag")
    rules = top and child(top, "rules")
    paths = sorted(rules.iterdir()) if rules and rules.is_dir() else []
    return [path for path in paths if path.suffix.lower() == ".toml" and not path.name.startswith(".")]


def guard_in(path: Path) -> Guard | None:
    """The guard alone, for `sprag hook`, which has no time to validate the rest."""
    tables = [value for key, value in read_document(path).items() if key.lower() == "guard"]
    try:
        return Guard.from_table(path.stem.lower(), tables[0]) if tables else None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def explain(guard: Guard, hits: Sequence[Hit]) -> str:
    """What the model is told."""
    evidence = [hit.evidence for hit in hits[:10] if hit.evidence]
    return "\n".join([f'This breaks the rule "{guard.id}". {guard.message}'.strip(), *evidence])
