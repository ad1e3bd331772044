"""A rule's regular expressions, and the matching lines that a change adds or removes."""

import math
import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count, islice
from typing import Any

import regex

from sprag.core.effects import Effect, FileEffect

SECONDS = 2.0
Finder = Callable[[str], list[str]]
_LONGEST_PATTERN = 2000
_MOST_REPEATS = 100_000
_REST_OF_NAME = re.compile(r"[\w.]*")
_WORD = re.compile(r"\w+")
_COMMENT = re.compile(r"\s*(#(?![a-z!\[])|//|/\*|\* |-- |<!--)")
_LONGEST_STATEMENT = 60
_REMARK = re.compile(r"""(?<=\S)\s+(#|//) [^"'\n]*$""")
_OPENS_A_BLOCK = re.compile(r"(\)|=>|\w)\s*\{\s*$")
_LAYOUT = re.compile(r"""[\s(),;'"\\]+""")


class Files(list[FileEffect]):
    """The files of one effect. What one guard has worked out about them, the next needn't."""

    def __init__(self, files: Iterable[FileEffect]) -> None:
        super().__init__(files)
        self._derived: dict[Hashable, Files] = {}

    @classmethod
    def of(cls, files: Sequence[FileEffect]) -> "Files":
        return files if isinstance(files, Files) else cls(files)

    def derived(self, key: Hashable, make: Callable[[], Iterable[FileEffect]]) -> "Files":
        if key not in self._derived:
            self._derived[key] = Files(make())
        return self._derived[key]

    @cached_property
    def size(self) -> int:
        return sum(len(file.after or "") + len(file.before or "") for file in self)

    @cached_property
    def paths(self) -> str:
        return "\n".join(file.path for file in self)

    @cached_property
    def words(self) -> str:
        """Each word of the texts once, in lower case."""
        texts = (text for file in self for text in (file.before, file.after) if text)
        return " ".join({word for text in texts for word in text.split()}).casefold()

    @cached_property
    def lost_and_gained(self) -> tuple[list[tuple[str, str]], dict[str, list[tuple[int, str]]]]:
        """Each line that is gone, after its path. For each new line, its places in the order of all, with its paths."""
        lost, gained, places = [], defaultdict(list), count()
        for file in self:
            before, after = (file.before or "").splitlines(), (file.after or "").splitlines()
            lost += [(file.path, line) for line in only_in(before, after)]
            for line in only_in(after, before):
                gained[line].append((next(places), file.path))
        return lost, gained


class Pattern:
    """A regular expression from a rule, which can't hang the run."""

    def __init__(self, text: str, *, by_line: bool = True) -> None:
        # Compiling unrolls counted repeats, and no timeout covers that.
        repeats = math.prod(max(1, int(times)) for times in re.findall(r"(?<!\\)\{\s*(\d+)", text[:_LONGEST_PATTERN]))
        if len(text) > _LONGEST_PATTERN or repeats > _MOST_REPEATS:
            raise ValueError("the regular expression is too large")
        try:
            self._compiled = regex.compile(text, regex.MULTILINE if by_line else 0)
        except (regex.error, ValueError, KeyError, RecursionError) as error:
            raise ValueError(f"{text!r} is not a regular expression: {error}") from None
        if by_line and self._compiled.search("") and self._compiled.search("\0"):
            raise ValueError(f"{text!r} matches everything")

    def finder(self, effect: Effect) -> Finder:
        """A function that lists the matches in a text, each with the name that it is part of. It can time out."""
        # A second more for each megabyte, so that a large honest change can't run the guard out of time.
        deadline = time.monotonic() + SECONDS + Files.of(effect.files).size / 1_000_000

        def find(text: str) -> list[str]:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            matches = self._compiled.finditer(text, timeout=left)
            return [found[0] + _REST_OF_NAME.findall(text, found.end(), found.end() + 100)[0] for found in matches]

        return find

    @cached_property
    def _words(self) -> set[str] | None:
        return words_needed(self._compiled.pattern)

    def may_be_in(self, files: Files) -> bool:
        return self._words is None or any(word in files.words for word in self._words)

    def position_in(self, text: str) -> int | None:
        found = self._compiled.search(text, timeout=SECONDS)
        return found.end() - len(found[0].lstrip()) if found else None

    def is_in(self, texts: Iterable[str]) -> bool:
        return any(map(self.finder(Effect()), texts))


def added_lines(files: Sequence[FileEffect], find: Finder) -> Iterator[tuple[str, str]]:
    """Each new line with a match, and its file. An old one that was moved, reformatted or edited isn't new."""
    removed, gained = Files.of(files).lost_and_gained
    matching = sorted((place, path, line) for line in filter(find, gained) for place, path in gained[line])
    if not (added := [(path, line) for _, path, line in matching]):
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
    from difflib import SequenceMatcher

    for candidate in islice(old, 50):
        likeness = SequenceMatcher(None, candidate[0].strip()[:500], line.strip()[:500], autojunk=False).ratio()
        if len(matches) <= len(candidate[1]) and likeness >= (0.5 if set(matches) <= set(candidate[1]) else 0.85):
            old.remove(candidate)
            return True
    return False


def removed_lines(files: Sequence[FileEffect], find: Finder) -> Iterator[tuple[str, str]]:
    """Each old line with a match that is gone, and its file. One that was moved or only laid out anew isn't gone."""
    kept = Counter(statement for file in files for _, statement in _statements(file.after, find))
    old = [(file, *found) for file in files for found in _statements(file.before, find)]
    # Of two that are alike, the one that is gone is the one whose own file lacks it now.
    for file, line, statement in sorted(old, key=lambda it: it[1] not in (it[0].after or "")):
        kept[statement] -= 1
        if kept[statement] < 0:
            yield file.path, line


def _statements(text: str | None, find: Finder) -> Iterator[tuple[str, str]]:
    """Each matching line, and the statement that it begins, without layout or remarks. A block is no part of it."""
    lines = (text or "").splitlines()
    for index in (index for index, line in enumerate(lines) if find(line)):
        statement, depth = "", 0
        for line in lines[index : index + _LONGEST_STATEMENT]:
            code = line if find(line) and not find(_REMARK.sub("", line)) else _REMARK.sub("", line)
            statement += _LAYOUT.sub("", code)
            depth += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
            if depth <= 0 or _OPENS_A_BLOCK.search(code):
                break
        yield lines[index], statement if depth <= 0 or _OPENS_A_BLOCK.search(code) else _LAYOUT.sub("", lines[index])


def only_in(lines: Sequence[str], others: Sequence[str]) -> list[str]:
    unmatched, found = Counter(others), []
    for line in lines:
        unmatched[line] -= 1
        if unmatched[line] < 0:
            found.append(line)
    return found


def words_needed(pattern: str) -> set[str] | None:
    """Words in lower case, of which any match must hold one. None if there is no telling."""
    from re import _parser  # type: ignore[attr-defined]

    def needed(parts: Any) -> set[str] | None:
        options, word = list[set[str] | None](), ""
        for kind, value in parts:
            is_a_letter = kind is _parser.LITERAL and chr(value).isascii() and chr(value).isalnum()
            word = word + chr(value).lower() if is_a_letter else ""
            if word:
                options.append({word})
            elif kind is _parser.SUBPATTERN:
                options.append(needed(value[-1]))
            elif kind is _parser.BRANCH and all(choices := list(map(needed, value[1]))):
                options.append({word for choice in choices for word in choice or ()})
        return max(filter(None, options), key=lambda words: min(map(len, words)), default=None)

    # `re` would read these otherwise than `regex` does.
    if re.search(r"\{\D|\[:|\(\?[A-Za-z]*V", pattern):
        return None
    try:
        return needed(_parser.parse(pattern))
    except (re.error, RecursionError):
        return None
