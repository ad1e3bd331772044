"""A guard: the test for one known mistake, as a pure function of an `Effect` and the `Trail` that led to it.

A live run, `sprag hook`, a proof, a backtest, an audit and `check --diff` all call `Guard.hits`. A new kind of guard is
a field of `Guard`, a function that finds its hits, and a row of `KINDS`. This module is light, for `sprag hook`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Literal, Self

from sprag.checks.patterns import SECONDS, Files, Pattern, added_lines, removed_lines, words_needed
from sprag.checks.trail import Trail, names_written
from sprag.core.effects import Effect, FileEffect
from sprag.errors import UsageError
from sprag.shell.executed import commit_messages
from sprag.shell.line import parse
from sprag.shell.steps import Step, is_run_by, steps_of
from sprag.shell.words import unquoted
from sprag.util.paths import DISK, Disk, child, matcher, read_document
from sprag.util.text import short_hash, some

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

STOP = Effect(answer="")
_HOW_TO_PASS = "Run a command that matches {pattern}, with no pipe or `;` after it to hide its exit status."
_BREAKS, _BROKE = "This breaks the rule", "The guard broke"
_NOT_PLAIN = re.compile(r"\[.*\]|[*?/\\\s]")
_UNSET: tuple[Any, ...] = (None, "", [], ())
_WRITTEN_BY_GIT = re.compile(
    r'Merge (branch|pull request|remote-tracking|tag|commit|[0-9a-f]{7,})\b|Revert "|(fixup|squash|amend)! '
)


@dataclass(frozen=True)
class Hit:
    """Why a guard fires. A hit with no `path` is about the call as a whole."""

    evidence: str
    path: str | None = None
    line: str | None = None
    broke: bool = False


@dataclass(frozen=True)
class Guard:
    """Give one of the `KINDS`. With `unless`, a matching command may do it; with `action="ask"`, a person decides.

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
    removes: str | None = None
    requires: str | None = None
    before: str | None = None
    changes_with: str | Sequence[str] | None = None
    commit_message: str | None = None
    unless: str | None = None
    action: str = "block"

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) not in _UNSET for kind in KINDS) != 1:
            raise UsageError(f"guard: it needs exactly one of {', '.join(kind for kind in KINDS if kind != 'check')}")
        if bool(self.run) != bool(self.on) or (self.files and self.looks_at not in ("texts", "trail")):
            raise UsageError("guard: `on` goes with `run`, which needs it; `files`, with a kind that reads files")
        if self.before and not self.requires:
            raise UsageError("guard: `before` goes with `requires`")
        if self.action not in ("block", "ask"):
            raise UsageError(f'guard.action: it must be "block" or "ask", not {self.action!r}')
        _setting("message", _text, self.message)
        _setting("on", _text, self.on or "")
        self._value, self._scope, self._before, self._unless  # noqa: B018

    @cached_property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) not in _UNSET)

    @property
    def looks_at(self) -> str:
        return KINDS[self.kind].looks_at

    @property
    def reads_files(self) -> bool:
        return self.looks_at not in ("command", "message")

    @property
    def waits_for_the_stop(self) -> bool:
        return self.looks_at == "trail" and self._before is None

    @property
    def folders(self) -> set[str]:
        """The names in its globs. A dependency or build folder is watched only if it is among them."""
        globs = [glob for given in (self.files, self.protects, self.changes_with) for glob in listed(given)]
        return {part for glob in globs if glob[:1] != "!" for part in glob.split("/")}

    @cached_property
    def _value(self) -> Any:
        return _setting(self.kind, KINDS[self.kind].parse, getattr(self, self.kind))

    @cached_property
    def _scope(self) -> "GitIgnoreSpec | None":
        scope: GitIgnoreSpec | None = self._value if self.looks_at == "paths" else None
        return _setting("files", _globs, self.files) if self.files else scope

    @cached_property
    def _before(self) -> Pattern | None:
        is_the_stop = str(self.before or "stop").lower() == "stop"
        return None if is_the_stop else _setting("before", _pattern, self.before)

    @cached_property
    def _unless(self) -> Pattern | None:
        return None if self.unless in _UNSET else _setting("unless", _pattern, self.unless)

    @property
    def fingerprint(self) -> str:
        """A hash of what the guard tests. Cases store it, so a key that is added must not change the others'."""
        first = ["files", "adds", "command", "protects", "run", "on"]
        others = [name for name in (self.kind, "before", "unless") if name not in first and getattr(self, name)]
        later = [it for name in others for it in (name, getattr(self, name))]
        return short_hash(repr([*(getattr(self, name) for name in first), *later]))

    @cached_property
    def words(self) -> set[str] | None:
        """Before a shell line that writes nothing, it can fire only if that has one of these. None if it always can."""
        if self.check or self.on == "before_tool" or (self.looks_at == "command" and not self.command):
            return None
        pattern = self.command or (self._before and self.before) or (self.commit_message and "commit")
        return words_needed(pattern) if pattern else set()

    def is_about(self, path: str) -> bool:
        return self.reads_files and (self._scope is None or self._scope.match_file(path))

    def covers(self, path: str) -> bool:
        """Whether it must hear of a change to this file."""
        return self.is_about(path) or self.is_companion(path)

    def _covered(self, effect: Effect) -> Files:
        files, globs = Files.of(effect.files), [*listed(self.files), *listed(self.protects)]

        def matching() -> list[FileEffect]:
            # A path must at least hold a glob's longest plain part, and that is far quicker to look for.
            parts = [max(_NOT_PLAIN.split(glob), key=len) for glob in (*(globs or [""]), *listed(self.changes_with))]
            return [it for it in files if self.covers(it.path)] if any(part in files.paths for part in parts) else []

        return files.derived((self.reads_files, tuple(globs), tuple(listed(self.changes_with))), matching)

    def is_companion(self, path: str) -> bool:
        return bool(self.changes_with and self._value.match_file(path))

    def is_met_by(self, commands: Iterable[str]) -> bool:
        """Whether one of these, having passed, is what it requires or what exempts from it."""
        commands = list(commands)
        return any(_runs(pattern, commands) for pattern in (self.requires and self._value, self._unless) if pattern)

    def had_its_chance(self, effect: Effect, trail: Trail | None = None) -> bool:
        """Whether the call, or the stop, was of the kind that could have been this mistake."""
        if self.looks_at == "trail":
            due = _when_due(self, effect, trail or Trail())
            return due is not None and any(map(self.is_about, due.changed))
        if self.looks_at == "message":
            return bool(_messages(effect))
        if self.looks_at == "command":
            return bool(effect.command)
        if self.looks_at == "paths":
            return bool(effect.files or (effect.paths and (effect.edit or effect.result)))
        return any(file.before if self.removes else file.after for file in self._covered(effect))

    def hits(self, effect: Effect, trail: Trail | None = None) -> list[Hit]:
        """Why the guard fires, if it does. One that breaks or runs out of time fires too."""
        try:
            if (self.adds or self.removes) and not self._value.may_be_in(Files.of(effect.files)):
                return []
            covered = replace(effect, files=self._covered(effect))
            return list(KINDS[self.kind].hits(self, self.without_the_exempt(covered), trail or Trail()))
        except TimeoutError:
            problem = f"its pattern took over {SECONDS:g} s. The user must simplify it."
            return [Hit(f"{_BROKE}: {problem}", broke=True)]
        except Exception as error:
            return [Hit(f"{_BROKE} with {type(error).__name__}: {error}. The user must mend it.", broke=True)]

    def without_the_exempt(self, effect: Effect) -> Effect:
        """The effect less the commands that `unless` allows. Their files are all that the rest isn't seen to write."""
        if not (self._unless and effect.command):
            is_a_tools_work = self._unless and effect.tool and not effect.edit and self._unless.is_in([effect.tool])
            return replace(effect, files=[], paths=[]) if is_a_tools_work else effect
        line = steps_of(effect.command)
        # To name a generator is not to run it.
        exempt = [
            it
            for it in line.steps
            if (_runs(self._unless, it.doings) if self.reads_files else self._unless.is_in(it.texts))
        ]
        if not exempt:
            return effect
        rest = line.without(exempt)
        written = names_written(rest)
        files = [file for file in effect.files if PurePath(file.path).name in written]
        return replace(effect, command=rest, messages=()).with_files(files)

    def explain(self, hits: Sequence[Hit]) -> str:
        """What the model is told."""
        evidence = [hit.evidence for hit in hits[:10] if hit.evidence]
        evidence += [_HOW_TO_PASS.format(pattern=self.requires)] if self.requires and not hits[0].broke else []
        evidence += [f"It must match: {self.commit_message}"] if self.commit_message else []
        return "\n".join([f'{_BREAKS} "{self.id}". {self.message}'.strip(), *evidence])

    @classmethod
    def from_table(cls, id: str, table: Any) -> Self:
        """Make a guard from the `[guard]` of a rule's file."""
        if not isinstance(table, dict):
            raise UsageError("guard: it must be a table")
        values = {key.lower(): value for key, value in table.items()}
        if unknown := values.keys() - {"message", *KEYS}:
            known = ", ".join(["message", *KEYS])
            raise UsageError(f"guard.{unknown.pop()}: there is no such setting. The keys here are: {known}.")
        values |= {key: values[key].lower() for key in ("on", "action") if isinstance(values.get(key), str)}
        return cls(id, **values)


KEYS = [field.name for field in fields(Guard) if field.name not in ("id", "message", "check")]


def listed(globs: str | Sequence[str] | None) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs or ())


def hits_told_in(text: str) -> dict[str, list[Hit]]:
    """Read back what `Guard.explain` told a model, by the guard's id. A transcript has only those words."""
    told = re.findall(rf'{_BREAKS} "([^"\n]+)"\..*\n?(.*)', text)
    return {id: [Hit(evidence, broke=evidence.startswith(_BROKE))] for id, evidence in told}


def _setting(name: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return parse(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"guard.{name}: {error}") from None


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it must be text, not {value!r}")
    return value


def _pattern(value: Any) -> Pattern:
    return Pattern(_text(value))


def _globs(value: Any) -> "GitIgnoreSpec":
    return matcher([_text(glob) for glob in value] if isinstance(value, list | tuple) else _text(value))


def _runs(pattern: Pattern, commands: Iterable[str]) -> bool:
    return any((at := pattern.position_in(it)) is not None and is_run_by(it, at) for it in commands)


def _new_lines(guard: Guard, effect: Effect, trail: Trail) -> Iterator[Hit]:
    for path, line in added_lines(effect.files, guard._value.finder(effect)):
        yield Hit(f"{path}: {line.strip()[:300]}", path, line)


def _lost_lines(guard: Guard, effect: Effect, trail: Trail) -> Iterator[Hit]:
    own = Counter(trail.gained)
    for path, line in removed_lines(effect.files, guard._value.finder(effect)):
        own[line.strip()] -= 1
        if own[line.strip()] < 0:
            yield Hit(f"{path} loses: {line.strip()[:300]}", path, line)


def _matching_command(guard: Guard, effect: Effect, trail: Trail) -> list[Hit]:
    bare = unquoted(effect.command)
    if not bare or (guard.words and not any(word in bare for word in guard.words)):
        return []
    find, line = guard._value.finder(effect), steps_of(effect.command)
    if not any(map(find, [*(text for step in line.steps for text in step.texts), line.line])):
        return []
    as_written = (command.plain for command in parse(effect.command).commands)
    return [Hit(next(filter(find, as_written), effect.command)[:300])]


def _changed_files(guard: Guard, effect: Effect, trail: Trail) -> list[Hit]:
    return [Hit(file.path, file.path) for file in effect.files]


def _messages(effect: Effect) -> list[str]:
    messages = effect.messages or (commit_messages(effect.command) if "commit" in effect.command else ())
    return [message.strip() for message in messages if not _WRITTEN_BY_GIT.match(message)]


def _wrong_messages(guard: Guard, effect: Effect, trail: Trail) -> list[Hit]:
    wrong = [message.partition("\n")[0] for message in _messages(effect) if not guard._value.is_in([message])]
    return [Hit(f"The commit's message: {subject[:200]}") for subject in wrong]


def _when_due(guard: Guard, effect: Effect, trail: Trail) -> Trail | None:
    """If the moment has come that the guard waits for, the trail of its files up to then."""
    if guard._before is None:
        return trail.only(guard.covers) if effect.answer is not None else None
    line = steps_of(effect.command) if effect.command else None
    due: Step | None = next((it for it in line.steps if guard._before.is_in(it.texts)), None) if line else None
    if not (line and due):
        return None
    trail, written = trail.only(guard.covers), names_written(line.before(due))
    for file in effect.files:
        if PurePath(file.path).name in written and guard.covers(file.path):
            trail.change(file.path)
    earlier = [it for it in line.steps if it.start in due.needs or (trail.lenient and it.start < due.start)]
    trail.ran(text for step in earlier for text in step.doings)
    return trail


def _not_run(guard: Guard, effect: Effect, trail: Trail) -> list[Hit]:
    due = _when_due(guard, effect, trail)
    if not (due and due.changed) or guard.is_met_by(due.since(due.changed)):
        return []
    latest = max(due.changed, key=due.changed.__getitem__)
    return [Hit(f"No matching command has passed since {latest} changed.")]


def _changed_alone(guard: Guard, effect: Effect, trail: Trail) -> list[Hit]:
    due = _when_due(guard, effect, trail)
    if not (due and due.changed) or any(map(guard.is_companion, due.changed)) or guard.is_met_by(due.passed):
        return []
    return [Hit(f"{some(sorted(due.changed))} changed, and {' or '.join(listed(guard.changes_with))} did not.")]


def _objection(guard: Guard, effect: Effect, trail: Trail) -> list[Hit]:
    verdict = guard._value(effect)
    return [] if verdict in (None, True, "") else [Hit("" if verdict is False else str(verdict))]


@dataclass(frozen=True)
class Kind:
    """A kind of guard. `parse` checks its key's value, or raises `ValueError`; the result is the guard's `_value`.

    `looks_at` is "command" for the shell line, "message" for a commit's, "texts" for the files that match the guard's
    `files`, "paths" for those that match the key's own globs, or "trail" for the order of things.
    """

    looks_at: Literal["command", "message", "texts", "paths", "trail"]
    parse: Callable[[Any], Any]
    hits: Callable[[Guard, Effect, Trail], Iterable[Hit]]


KINDS = {
    "adds": Kind("texts", _pattern, _new_lines),
    "removes": Kind("texts", _pattern, _lost_lines),
    "command": Kind("command", _pattern, _matching_command),
    "protects": Kind("paths", _globs, _changed_files),
    "requires": Kind("trail", _pattern, _not_run),
    "changes_with": Kind("trail", _globs, _changed_alone),
    "commit_message": Kind("message", lambda value: Pattern(_text(value), by_line=False), _wrong_messages),
    "run": Kind("texts", _text, lambda guard, effect, trail: []),  # It runs as a hook, and only that can fire.
    "check": Kind("texts", lambda function: function, _objection),
}


def lines_for(guards: Sequence[Guard], effect: Effect) -> list[FileEffect]:
    """The files whose lines a trail must count for these guards."""
    return [file for file in effect.files if any(guard.removes and guard.covers(file.path) for guard in guards)]


def rule_files(folder: Path, disk: Disk = DISK) -> list[Path]:
    """The rules of the project whose `.sprag` is in this folder."""
    top = child(folder, ".sprag", disk)
    rules = top and child(top, "rules", disk)
    paths = [rules / name for name in disk.names_in(rules)] if rules else []
    return [path for path in paths if path.suffix.lower() == ".toml" and not path.name.startswith(".")]


def guard_in(path: Path) -> Guard | None:
    """Read only the guard of a rule's file, for `sprag hook`, which has no time to validate the rest."""
    tables = [value for key, value in read_document(path).items() if key.lower() == "guard"]
    try:
        return Guard.from_table(path.stem.lower(), tables[0]) if tables else None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
