"""Claude Code's names for Sprag's tools and their arguments, in both directions."""

import os
from pathlib import Path
from typing import Any

_TOOLS = {
    "run_bash": ("Bash", {"background": "run_in_background", "outside": "dangerouslyDisableSandbox"}),
    "read_file": ("Read", {"path": "file_path"}),
    "write_file": ("Write", {"path": "file_path"}),
    "edit_file": ("Edit", {"path": "file_path", "old": "old_string", "new": "new_string"}),
    "delegate": ("Agent", {"task": "prompt", "agent": "subagent_type"}),
}
_OWN_NAMES = {theirs: ours for ours, (theirs, _) in _TOOLS.items()} | {"Task": "delegate"}
_ONLY_THEIRS = ("description", "model")


def to_claude(name: str, input: dict[str, Any], root: Path | None) -> tuple[str, dict[str, Any]]:
    """A call in Claude Code's terms, where paths are absolute and timeouts are in milliseconds."""
    if name not in _TOOLS:
        return name, input
    theirs, renamed = _TOOLS[name]
    converted = {renamed.get(key, key): value for key, value in input.items()}
    if root and isinstance(path := converted.get("file_path"), str) and "\0" not in path:
        converted["file_path"] = os.path.realpath(root / os.path.expanduser(path))
    if isinstance(converted.get("timeout"), int | float):
        converted["timeout"] = round(converted["timeout"] * 1000)
    return theirs, converted


def from_claude(name: str, input: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if name not in _OWN_NAMES:
        return name, input
    ours = _OWN_NAMES[name]
    renamed = {theirs: key for key, theirs in _TOOLS[ours][1].items()}
    converted = {renamed.get(key, key): value for key, value in input.items() if key not in _ONLY_THEIRS}
    if ours == "delegate":
        converted.pop("run_in_background", None)
    if isinstance(converted.get("timeout"), int | float):
        converted["timeout"] /= 1000
    return ours, converted
