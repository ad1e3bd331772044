"""Stores for the events of runs."""

from sprag.journal.sqlite import SqliteJournal

__all__ = ["SqliteJournal"]
