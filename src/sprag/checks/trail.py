"""What a run has done so far, for the guards that are about order: which files changed, and which commands passed."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from sprag.core.effects import Effect, FileEffect
from sprag.shell.files import written_files
from sprag.shell.steps import steps_of
from sprag.util.text import short_hash

_MOST_COMMANDS = 500


@dataclass
class Trail:
    """`changed` and `passed` give the tick of the latest time. A file that is as it was at first hasn't changed.

    If `lenient`, a command has passed unless it is known to have failed. An audit gives that benefit of the doubt.
    """

    lenient: bool = False
    tick: int = 0
    changed: dict[str, int] = field(default_factory=dict)
    passed: dict[str, int] = field(default_factory=dict)
    at_first: dict[str, str] = field(default_factory=dict)
    # For each line, how many more there are than at first. Only `removes` needs it, to know the run's own lines.
    gained: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_changed(cls, paths: Iterable[str]) -> "Trail":
        """These files have changed, and nothing else has happened."""
        return cls(changed=dict.fromkeys(paths, 1))

    def note(self, effect: Effect, exit_code: int | None, *, exact: bool = True) -> None:
        """Add a call that has run. Its files' texts are whole if `exact`; otherwise they may be fragments."""
        for file in effect.files:
            if exact:
                self.change(file.path, state_of(file.before), state_of(file.after))
            else:
                self.change(file.path)
        self.ran(passed_in(effect, exit_code, lenient=self.lenient))

    def change(self, path: str, before: str = "", after: str = "?") -> None:
        self.tick += 1
        self.changed[path] = self.tick
        if self.at_first.setdefault(path, before) == after:
            del self.changed[path]

    def count_lines(self, files: Iterable[FileEffect]) -> None:
        for file in files:
            difference = Counter(map(str.strip, (file.after or "").splitlines()))
            difference.subtract(map(str.strip, (file.before or "").splitlines()))
            for line, count in difference.items():
                if total := self.gained.pop(line, 0) + count:
                    self.gained[line] = total

    def ran(self, commands: Iterable[str]) -> None:
        self.tick += 1
        for command in commands:
            self.passed.pop(command, None)
            self.passed[command] = self.tick
        while len(self.passed) > _MOST_COMMANDS:
            del self.passed[next(iter(self.passed))]

    def since(self, paths: Iterable[str]) -> list[str]:
        """The commands that have passed since any of these files last changed."""
        last = max((self.changed[path] for path in paths), default=0)
        return [command for command, tick in self.passed.items() if tick > last]

    def only(self, is_wanted: Callable[[str], bool]) -> "Trail":
        """A copy with only those files."""
        changed = {path: tick for path, tick in self.changed.items() if is_wanted(path)}
        return Trail(self.lenient, self.tick, changed, dict(self.passed))


def state_of(text: str | None) -> str:
    return short_hash(repr(text))


def passed_in(effect: Effect, exit_code: int | None, *, lenient: bool = False) -> list[str]:
    """The commands of a call that succeeded, less those after which the same line changes a file."""
    if not effect.command:
        return []
    line, names = steps_of(effect.command), {PurePath(file.path).name for file in effect.files}
    steps = [step for step in line.steps if step.doings]
    if lenient:
        has_failed = bool(exit_code) and [it.decides for it in steps if it.commands[0].program != "cd"] == [True]
        return [] if has_failed else [text for step in steps for text in step.doings]
    return [
        text
        for step in steps
        if exit_code == 0 and step.decides and not (names and names & names_written(line.after(step)))
        for text in step.doings
    ]


def names_written(line: str) -> set[str]:
    return {PurePath(path).name for path, _, _ in written_files(line)}
