"""Remembering which of a project's unsafe settings the user has accepted."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sprag.util.paths import private_folder, state_folder
from sprag.util.text import short_hash


def _record(folder: Path) -> Path:
    return state_folder() / "trust" / short_hash(folder)


def _digest(unsafe: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(unsafe, sort_keys=True, default=str).encode()).hexdigest()


def is_trusted(folder: Path, unsafe: Mapping[str, Any]) -> bool:
    return not unsafe or (_record(folder).is_file() and _record(folder).read_text() == _digest(unsafe))


def grant(folder: Path, unsafe: Mapping[str, Any]) -> None:
    private_folder(_record(folder).parent)
    _record(folder).write_text(_digest(unsafe))
