"""The building code: a folder of Markdown or text, cut into sections and searched with SQLite FTS5."""

import re
import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sprag import UsageError

# "## 4.2 Title"; or "Section 4.2 Title" after a blank line, where it can't be the end of a wrapped sentence.
_HEADING = re.compile(
    r"^(?:#+[ \t]*(?:section[ \t]+|§[ \t]*)?|(?:\A|(?<=\n\n))(?:section[ \t]+|§[ \t]*))([A-Z]*-?\d[\w.-]*)(.*)$",
    re.I | re.M,
)


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    text: str


def plain_id(name: str) -> str:
    return re.sub(r"^(section|§)\s*", "", name.strip(), flags=re.IGNORECASE).rstrip(".").upper()


def _sections(path: Path) -> Iterator[Section]:
    """A file with no numbered heading is one section, named as the file is."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    _, *parts = _HEADING.split(text)
    for id, title, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        yield Section(plain_id(id), title.strip(" \t:-#"), body.strip())
    if not parts and text.strip():
        yield Section(plain_id(path.stem), text.strip().splitlines()[0].strip("# "), text.strip())


class Library:
    """It is rebuilt at each start, so it always matches the folder."""

    def __init__(self, folder: Path) -> None:
        self._sections: dict[str, Section] = {}
        for path in sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".md", ".txt")):
            for section in _sections(path):
                if self._sections.setdefault(section.id, section) is not section:
                    raise UsageError(
                        f"{path}: there is already a section {section.id}. Each needs a number of its own."
                    )
        if not self._sections:
            raise UsageError(f"{folder} holds no .md or .txt sections.")
        self._lock, self._db = threading.Lock(), sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("CREATE VIRTUAL TABLE sections USING fts5(id, title, text, tokenize = porter)")
        self._db.executemany(
            "INSERT INTO sections VALUES (?, ?, ?)", [(s.id, s.title, s.text) for s in self._sections.values()]
        )

    def __len__(self) -> int:
        return len(self._sections)

    def get(self, id: str) -> Section | None:
        return self._sections.get(plain_id(id))

    def search(self, query: str) -> list[tuple[str, str, str]]:
        """Each word is quoted, so nothing in a query acts as FTS syntax."""
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:30]) or '""'
        sql = "SELECT id, title, snippet(sections, 2, '', '', '…', 30) FROM sections(?) ORDER BY rank LIMIT 5"
        with self._lock:
            return self._db.execute(sql, [words]).fetchall()
