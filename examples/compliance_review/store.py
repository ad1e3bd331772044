"""The application's own tables. A review is one of Sprag's runs, and has that run's id."""

import json
import sqlite3
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .report import Picture, Report

# Each brings the tables from one version to the next.
_MIGRATIONS = [
    """CREATE TABLE reports (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL, text TEXT NOT NULL, warning TEXT NOT NULL, review TEXT
    );
    CREATE TABLE parts_read (review TEXT NOT NULL, part INTEGER NOT NULL, PRIMARY KEY (review, part));
    CREATE TABLE risk_findings (
        id INTEGER PRIMARY KEY, report INTEGER NOT NULL REFERENCES reports, review TEXT NOT NULL,
        severity TEXT NOT NULL, quotation TEXT NOT NULL, section TEXT NOT NULL, recommendation TEXT NOT NULL,
        starts INTEGER NOT NULL, ends INTEGER NOT NULL
    );""",
    """CREATE TABLE reviews (id TEXT PRIMARY KEY, report INTEGER NOT NULL, gaps TEXT NOT NULL DEFAULT '');
    INSERT INTO reviews (id, report) SELECT review, report FROM risk_findings
        WHERE review NOT IN (SELECT review FROM reports WHERE review IS NOT NULL) GROUP BY review ORDER BY min(id);
    INSERT INTO reviews (id, report) SELECT review, id FROM reports WHERE review IS NOT NULL;
    CREATE TABLE pictures_seen (review TEXT NOT NULL, picture INTEGER NOT NULL, PRIMARY KEY (review, picture));
    ALTER TABLE reports DROP COLUMN review;
    ALTER TABLE reports ADD COLUMN added TEXT;
    ALTER TABLE reports ADD COLUMN pages TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE reports ADD COLUMN pictures TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE reports ADD COLUMN file BLOB;
    ALTER TABLE risk_findings ADD COLUMN picture INTEGER;
    UPDATE reports SET warning = 'Its pictures, equations and superscripts were not kept. Upload it again.'
        WHERE name LIKE '%.pdf' OR name LIKE '%.docx';""",
]
Row = dict[str, Any]


class Store:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        for version in range(self._db.execute("PRAGMA user_version").fetchone()[0], len(_MIGRATIONS)):
            self._db.executescript(f"BEGIN; {_MIGRATIONS[version]} PRAGMA user_version = {version + 1}; COMMIT;")

    def _rows(self, sql: str, *values: object) -> list[Row]:
        with self._lock:
            return [dict(row) for row in self._db.execute(sql, values)]

    def add_report(self, name: str, report: Report, file: bytes) -> int:
        sql = """INSERT INTO reports (name, text, warning, pages, pictures, file, added)
                 VALUES (?, ?, ?, ?, ?, ?, strftime('%Y-%m-%dT%H:%M:%SZ')) RETURNING id"""
        layout = json.dumps(report.pages), json.dumps([asdict(picture) for picture in report.pictures])
        return int(self._rows(sql, name, report.text, report.warning, *layout, file)[0]["id"])

    def reports(self) -> list[Row]:
        return self._rows("SELECT id, name, added, warning FROM reports ORDER BY id DESC")

    def report(self, id: int) -> Report | None:
        for row in self._rows("SELECT text, warning, pages, pictures FROM reports WHERE id = ?", id):
            pictures = [Picture(**fields) for fields in json.loads(row["pictures"])]
            return Report(row["text"], json.loads(row["pages"]), pictures, row["warning"])
        return None

    def file(self, id: int) -> bytes:
        return bytes(self._rows("SELECT file FROM reports WHERE id = ?", id)[0]["file"])

    def remove_report(self, id: int) -> None:
        for table in ("parts_read", "pictures_seen", "risk_findings"):
            self._rows(f"DELETE FROM {table} WHERE review IN (SELECT id FROM reviews WHERE report = ?)", id)
        self._rows("DELETE FROM reviews WHERE report = ?", id)
        self._rows("DELETE FROM reports WHERE id = ?", id)

    def add_review(self, report: int, review: str) -> None:
        self._rows("INSERT OR IGNORE INTO reviews (id, report) VALUES (?, ?)", review, report)

    def reviews(self, report: int) -> list[Row]:
        """The latest first."""
        return self._rows("SELECT id, gaps FROM reviews WHERE report = ? ORDER BY rowid DESC", report)

    def set_gaps(self, report: int, review: str, gaps: str) -> None:
        self._rows("INSERT INTO reviews VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET gaps = ?3", review, report, gaps)

    def mark_read(self, review: str, part: int) -> None:
        self._rows("INSERT OR IGNORE INTO parts_read VALUES (?, ?)", review, part)

    def parts_read(self, review: str) -> set[int]:
        return {row["part"] for row in self._rows("SELECT part FROM parts_read WHERE review = ?", review)}

    def mark_seen(self, review: str, picture: int) -> None:
        self._rows("INSERT OR IGNORE INTO pictures_seen VALUES (?, ?)", review, picture)

    def pictures_seen(self, review: str) -> set[int]:
        return {row["picture"] for row in self._rows("SELECT picture FROM pictures_seen WHERE review = ?", review)}

    def add_finding(self, report: int, review: str, **finding: object) -> bool:
        """Whether it is new. One against the same section is not, if its words overlap or are the same in a picture."""
        sql = """INSERT INTO risk_findings
                 SELECT NULL, :report, :review, :severity, :quotation, :section, :recommendation,
                     :starts, :ends, :picture
                 WHERE NOT EXISTS (SELECT 1 FROM risk_findings WHERE review = :review AND section = :section AND (
                     starts < :ends AND ends > :starts OR picture = :picture AND quotation = :quotation))"""
        with self._lock:
            return bool(self._db.execute(sql, {"report": report, "review": review, **finding}).rowcount)

    def findings(self, review: str) -> list[Row]:
        return self._rows("SELECT * FROM risk_findings WHERE review = ? ORDER BY id", review)
