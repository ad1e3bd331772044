"""Stores for the events of runs: SQLite by default, or PostgreSQL for more than one machine."""

import os
from pathlib import Path

from sprag.errors import UsageError
from sprag.journal.sql import SqlJournal
from sprag.journal.sqlite import SqliteJournal

__all__ = ["SqlJournal", "SqliteJournal", "open_journal"]


def open_journal(where: str | Path | None = None) -> SqlJournal:
    """A `postgresql://` URL or the path of a SQLite file. By default `SPRAG_JOURNAL`, else the file in `SPRAG_HOME`."""
    where = str(where or os.environ.get("SPRAG_JOURNAL", ""))
    if "://" not in where:
        return SqliteJournal(where or None)
    if not where.startswith(("postgresql://", "postgres://")):
        raise UsageError(f"A journal is a file or a postgresql:// URL, not {where.partition('://')[0]}://.")
    try:
        from sprag.journal.postgres import PostgresJournal
    except ImportError:
        raise UsageError("A PostgreSQL journal needs Sprag's `cluster` extra, which is not installed.") from None
    return PostgresJournal(where)
