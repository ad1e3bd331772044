"""Verdicts in `.sprag/verdicts/`, where they can be committed, so that a team pays for each once."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sprag.errors import UsageError
from sprag.project import Project
from sprag.util.git import Repository
from sprag.util.paths import place_for, read_document

_KEYS = ("rule", "model", "verdict", "reason", "time", "setup")


def _path(project: Project, rule: str, model: str) -> Path:
    """Each has a file of its own, so that two people's verdicts never conflict."""
    return place_for(project.base, ".sprag/verdicts") / f"{rule}.{re.sub(r'[^A-Za-z0-9.-]', '_', model)}.json"


def _read(path: Path) -> dict[str, Any]:
    entry = read_document(path)
    if not (isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in _KEYS)):
        raise UsageError(f"{path} is not a verdict. Restore it or delete it.")
    return entry


def store_verdict(project: Project, verdict: dict[str, Any], setup: str) -> None:
    (path := _path(project, verdict["rule"], verdict["model"])).parent.mkdir(exist_ok=True)
    entry = {"version": 1, "time": datetime.now(UTC).isoformat(timespec="seconds"), "setup": setup, **verdict}
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(entry, indent=1) + "\n", encoding="utf-8")


def stored_verdicts(project: Project) -> Iterator[dict[str, Any]]:
    return map(_read, sorted(_path(project, "", "").parent.glob("*.json")))


def committed_verdict(project: Project, rule: str, model: str, setup: str) -> dict[str, Any] | None:
    """The verdict that is in git, if it was reached with this very set-up."""
    path, repository = _path(project, rule, model), Repository.at(project.root)
    if not (path.is_file() and repository.tracks([path])) or repository.ask("status", "--porcelain", "--", str(path)):
        return None
    return entry if (entry := _read(path))["setup"] == setup else None
