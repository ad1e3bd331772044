"""The application's own tables. A review is one of Sprag's runs, and has that run's id."""

import sqlite3
import threading
from pathlib import Path
from typing import Any

_SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, text TEXT NOT NULL, warning TEXT NOT NULL, review TEXT
);
CREATE TABLE IF NOT EXISTS parts_read (review TEXT NOT NULL, part INTEGER NOT NULL, PRIMARY KEY (review, part));
CREATE TABLE IF NOT EXISTS risk_findings (
    id INTEGER PRIMARY KEY, report INTEGER NOT NULL REFERENCES reports, review TEXT NOT NULL,
    severity TEXT NOT NULL, quotation TEXT NOT NULL, section TEXT NOT NULL, recommendation TEXT NOT NULL,
    starts INTEGER NOT NULL, ends INTEGER NOT NULL
);
PRAGMA user_version = 1;
"""


class Store:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        self._db.executescript(_SCHEMA)

    def _rows(self, sql: str, *values: object) -> list[dict[str, Any]]:
        with self._lock:
            return [dict(row) for row in self._db.execute(sql, values)]

    def add_report(self, name: str, text: str, warning: str) -> int:
        return int(
            self._rows("INSERT INTO reports VALUES (NULL, ?, ?, ?, NULL) RETURNING id", name, text, warning)[0]["id"]
        )

    def reports(self) -> list[dict[str, Any]]:
        return self._rows("SELECT id, name, warning, review FROM reports ORDER BY id DESC")

    def report(self, id: int) -> dict[str, Any] | None:
        return next(iter(self._rows("SELECT * FROM reports WHERE id = ?", id)), None)

    def set_review(self, report: int, review: str) -> None:
        self._rows("UPDATE reports SET review = ? WHERE id = ?", review, report)

    def mark_read(self, review: str, part: int) -> None:
        self._rows("INSERT OR IGNORE INTO parts_read VALUES (?, ?)", review, part)

    def parts_read(self, review: str) -> set[int]:
        return {row["part"] for row in self._rows("SELECT part FROM parts_read WHERE review = ?", review)}

    def add_finding(
        self, report: int, review: str, severity: str, quotation: str, section: str, advice: str, span: tuple[int, int]
    ) -> bool:
        """Whether it is new. The same section against overlapping words is the same finding, however it is phrased."""
        sql = """INSERT INTO risk_findings SELECT NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8 WHERE NOT EXISTS (
                 SELECT 1 FROM risk_findings WHERE review = ?2 AND section = ?5 AND starts < ?8 AND ends > ?7)
                 RETURNING id"""
        return bool(self._rows(sql, report, review, severity, quotation, section, advice, *span))

    def findings(self, review: str | None) -> list[dict[str, Any]]:
        return self._rows(
            "SELECT severity, quotation, section, recommendation FROM risk_findings WHERE review = ? ORDER BY id",
            review,
        )
