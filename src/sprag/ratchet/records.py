"""What the ratchet remembers about a project outside it: verdicts, evaluations, trials and other agents' firings."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from sprag.util.paths import private_folder, state_folder
from sprag.util.text import short_hash

if TYPE_CHECKING:
    from pydantic import TypeAdapter

    from sprag.journal import SqliteJournal

T = TypeVar("T")
# How the ids in the journal of trials begin.
TRIAL_IDS = ("trial-", "draft-")
# How an audit begins the ids of other agents' sessions.
SESSION_IDS = ("claude-", "codex-", "gemini-")


def trial_journal() -> "SqliteJournal":
    """The journal of trials. It keeps them out of `last`, backtests and the counts of firings."""
    from sprag.journal import SqliteJournal

    return SqliteJournal(state_folder() / "trials.db")


def ratchet_folder(project: Path) -> Path:
    return state_folder() / "ratchet" / short_hash(project)


def _path(project: Path, kind: str) -> Path:
    return ratchet_folder(project) / f"{kind}.jsonl"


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


def cached(project: Path, name: str, state: object, kind: type[T], compute: Callable[[], T]) -> T:
    """A result that is worked out again only when `state` or Sprag itself changes. The latest few are kept."""
    folder, adapter = private_folder(ratchet_folder(project) / "cache" / short_hash(name)), _adapter(cast(Any, kind))
    path = folder / short_hash(repr([state, _build()]))
    with suppress(FileNotFoundError, ValueError):
        return cast(T, adapter.validate_json(path.read_bytes()))
    found = compute()
    with suppress(FileNotFoundError):
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-2]:
            old.unlink()
    path.write_bytes(adapter.dump_json(found))
    return found


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


@cache
def _build() -> float:
    return max(map(os.path.getmtime, Path(__file__).parent.parent.rglob("*.py")))
