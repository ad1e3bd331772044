"""What the ratchet remembers about a project outside it: verdicts, evaluations, trials and Claude Code's firings."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sprag.util.paths import private_folder, state_folder
from sprag.util.text import short_hash

if TYPE_CHECKING:
    from sprag.journal import SqliteJournal


def trial_journal() -> "SqliteJournal":
    """The journal of trials. It keeps them out of `last`, backtests and the counts of firings."""
    from sprag.journal import SqliteJournal

    return SqliteJournal(state_folder() / "trials.db")


def _path(project: Path, kind: str) -> Path:
    return state_folder() / "ratchet" / short_hash(project) / f"{kind}.jsonl"


def remember(project: Path, kind: str, entry: dict[str, Any]) -> None:
    private_folder(_path(project, kind).parent)
    with _path(project, kind).open("a", encoding="utf-8") as file:
        # The newline comes first, so that a line torn by a crash can't spoil the next.
        file.write("\n" + json.dumps({"version": 1, "time": datetime.now(UTC).isoformat(), **entry}))


def recall(project: Path, kind: str) -> Iterator[dict[str, Any]]:
    """The entries of one kind, oldest first."""
    with suppress(FileNotFoundError), _path(project, kind).open(encoding="utf-8") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            yield entry
