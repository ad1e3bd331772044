"""A crash at each of a run's events in turn."""

import itertools

from sprag.journal import SqliteJournal


class Crash(BaseException):
    pass


class CrashingJournal(SqliteJournal):
    """Dies at its nth append, just before or just after the write, and stays dead."""

    def __init__(self, path, appends, after):
        super().__init__(path)
        self.left, self.after = appends, after

    def append(self, *args, **options):
        self.left -= 1
        if self.left > 0 or (self.left == 0 and self.after):
            super().append(*args, **options)
        if self.left <= 0:
            raise Crash


def crashes(tmp_path, attempt):
    """Call `attempt(journal, reopened)` with a crash at each event in turn, until a run gets through."""
    for point in itertools.count():
        path = tmp_path / f"{point}.db"
        if not attempt(CrashingJournal(path, point // 2 + 1, after=point % 2), SqliteJournal(path)):
            break
    return point // 2
