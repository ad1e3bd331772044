"""The building code: a folder of Markdown or text, cut into sections and searched with SQLite FTS5."""

import re
import sqlite3
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sprag import UsageError

_NUMBER = r"[A-Z]{0,3}-?\d(?:[\w.-]*\w)?"
_SIGN = r"(?:section|sec\.|§+)[^\S\n]*"
# Without a #, a heading must follow a blank line, where it can't be the end of a wrapped sentence.
_HEADING = re.compile(
    rf"^(?:#+[ \t*]*(?:{_SIGN})?|(?:\A|(?<=\n\n))\**(?:{_SIGN}|(?=\d+(?:\.\d+[A-Z]?){{2,}}\.?[^\S\n]+(?-i:[A-Z]))))"
    rf"(?P<number>{_NUMBER})(?P<title>.*)$"
    r"|^(?:#+[ \t]*|\A|(?<=\n\n))\**(?:division|volume|book|schedule|appendix|annex)[^\S\n]+"
    r"(?P<division>[A-Z]|\d+|[IVX]+)\b[^.\n]*$",
    re.IGNORECASE | re.MULTILINE,
)
_TITLE_OF_A_LAW = re.compile(r"\b\d+\s+(C\.?F\.?R|U\.?S\.?C)\b\.?", re.IGNORECASE)


@dataclass(frozen=True)
class Section:
    """`id` is its number. Where several sections have that, the `division` or file comes first, as in B/2.1."""

    id: str
    title: str
    text: str
    division: str = ""


def _sections(path: Path) -> Iterator[Section]:
    """A file with no numbered heading is one section, named as the file is."""
    try:
        text = re.sub(r"(?m)^[^\S\n]+$", "", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    headings, division = list(_HEADING.finditer(text)), path.stem
    for heading, end in zip(headings, [*(it.start() for it in headings[1:]), None], strict=False):
        body = text[heading.end() : end].strip()
        division = heading["division"] or division
        if heading["number"]:
            yield Section(
                heading["number"].upper(), heading["title"].strip(".:-#* \t\u2003\xa0"), body, division.upper()
            )
        elif body:
            yield Section(heading[0].strip("# ").upper(), "", body, path.stem.upper())
    if not headings and text.strip():
        yield Section(
            path.stem.upper(), text.strip().splitlines()[0].strip("# "), text.strip(), path.parent.name.upper()
        )


def _told_apart(same: list[Section]) -> list[Section]:
    """Sections that share a number. One with no text is a line in a table of contents."""
    sections = list(dict.fromkeys(section for section in same if section.text)) or same[:1]
    if len(sections) == 1:
        return sections
    seen, named = Counter[str](), []
    for section in sections:
        seen[section.division] += 1
        suffix = f"#{seen[section.division]}" if seen[section.division] > 1 else ""
        named.append(replace(section, id=f"{section.division}/{section.id}{suffix}"))
    return named


class Library:
    """It is rebuilt at each start, so it always matches the folder."""

    def __init__(self, folder: Path) -> None:
        found = defaultdict(list)
        for path in sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".md", ".txt")):
            for section in _sections(path):
                found[section.id].append(section)
        self._by_number = {number: _told_apart(same) for number, same in found.items()}
        self._by_id = {section.id: section for same in self._by_number.values() for section in same}
        if not self._by_id:
            raise UsageError(f"{folder} holds no .md or .txt sections.")
        self._lock, self._db = threading.Lock(), sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("CREATE VIRTUAL TABLE sections USING fts5(id, title, text, tokenize = porter)")
        rows = [(section.id, section.title, section.text) for section in self._by_id.values()]
        self._db.executemany("INSERT INTO sections VALUES (?, ?, ?)", rows)

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, citation: str) -> Section | None:
        """The section, if the citation means exactly one."""
        found = self.cited(citation)
        return found[0] if len(found) == 1 else None

    def cited(self, citation: str) -> list[Section]:
        """The sections that may be meant by 77.12, § 77.12(b), 9 CFR 77.12 or Division B, 2.1."""
        citation = citation.strip().upper()
        if citation in self._by_id:
            return [self._by_id[citation]]
        numbers = re.findall(rf"\b{_NUMBER}", re.sub(r"\(\w{1,4}\)", "", _TITLE_OF_A_LAW.sub("", citation)))
        same = self._by_number.get(max(numbers, key=lambda number: number.count("."), default=""), [])
        named = [section for section in same if section.division in re.findall(r"[\w-]+", citation)]
        return named or same

    def search(self, query: str) -> list[tuple[str, str, str]]:
        """Each word is quoted, so nothing in a query acts as FTS syntax."""
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:30]) or '""'
        sql = "SELECT id, title, snippet(sections, 2, '', '', '…', 30) FROM sections(?) ORDER BY rank LIMIT 5"
        with self._lock:
            return self._db.execute(sql, [words]).fetchall()
