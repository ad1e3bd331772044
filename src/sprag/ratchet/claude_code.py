"""`sprag hook`: the project's guards, as a hook of Claude Code's. It runs before every call, so it imports little."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sprag.checks.claude.names import from_claude
from sprag.checks.foresight import foreseen, reader, rebased
from sprag.checks.guard import Guard, Hit, guard_in, rule_files
from sprag.core.effects import Effect
from sprag.errors import UsageError
from sprag.ratchet.records import remember
from sprag.tools.effects import effect_of
from sprag.util.paths import child, from_root, project_root, read_document

COMMAND = "sprag hook"
_WRITING = "Write|Edit|MultiEdit|NotebookEdit"
_REGISTERED = {"PreToolUse": f"Bash|{_WRITING}", "PostToolUse": f"Bash|{_WRITING}", "Stop": None}
_POINTS = {"PreToolUse": ["before_tool"], "PostToolUse": ["after_tool", "after_edit"], "Stop": ["before_stop"]}


def refusals(payload: bytes) -> list[str]:
    """What to tell Claude Code's model. Nothing means that the call may go ahead."""
    try:
        event = json.loads(payload)
        name, folder = event.get("hook_event_name", "PreToolUse"), Path(event.get("cwd") or ".")
        tool, input = str(event.get("tool_name", "")), dict(event.get("tool_input") or {})
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"The input is not a hook event of Claude Code's: {error}") from None
    folder = (folder if folder.is_dir() else Path()).resolve()
    root = project_root(folder)
    base = next((above for above in reversed(from_root(root, folder)) if child(above, ".sprag")), root)
    guards = list(filter(None, map(guard_in, rule_files(base))))
    if not guards:
        return []
    said = []
    for effect in _effects(tool, input, folder, base, before=name == "PreToolUse"):
        for guard in guards:
            if guard.run:
                hits = _run(guard, effect, folder, base) if guard.on in _POINTS.get(name, ()) else []
            else:
                hits = guard.hits(effect) if name == "PreToolUse" else []
            if hits:
                remember(root, "firings", {"rule": guard.id})
                said.append(guard.explain(hits))
    return said


def _effects(tool: str, input: dict[str, Any], folder: Path, base: Path, *, before: bool) -> Iterator[Effect]:
    if tool == "MultiEdit":
        for edit in input.get("edits", []):
            yield from _effects("Edit", {**edit, "file_path": input.get("file_path")}, folder, base, before=False)
    elif tool == "NotebookEdit":
        written = {"file_path": input.get("notebook_path"), "content": input.get("new_source", "")}
        yield from _effects("Write", written, folder, base, before=False)
    else:
        name, own = from_claude(tool, input)
        effect = foreseen(effect_of(name, own), folder, reader(folder) if before else None)
        # Claude Code matches text more loosely, so an edit that wouldn't apply here may still apply there.
        yield rebased(effect if effect.files else foreseen(effect, folder), os.path.relpath(folder, base))


def _run(guard: Guard, effect: Effect, folder: Path, base: Path) -> list[Hit]:
    from sprag.project import Project
    from sprag.project.offline_hooks import run_guard

    return run_guard(Project(project_root(folder), base), guard, effect, base)


def register(root: Path) -> str:
    """Add the hook to `.claude/settings.json`, in the file's own layout, leaving the other settings as they are."""
    folder = child(root, ".claude") or root / ".claude"
    path = child(folder, "settings.json") or folder / "settings.json"
    if not path.resolve().is_relative_to(root):
        raise UsageError(f"{path} is a link that leads out of the project, so Sprag won't write to it.")
    before = path.read_bytes() if path.exists() else b""
    settings = read_document(path) if before else {}
    try:
        hooks = settings.setdefault("hooks", {})
        missing = [event for event in _REGISTERED if COMMAND not in json.dumps(hooks.get(event))]
        for event in missing:
            matcher = {"matcher": _REGISTERED[event]} if _REGISTERED[event] else {}
            hooks.setdefault(event, []).append({**matcher, "hooks": [{"type": "command", "command": COMMAND}]})
    except AttributeError:
        raise UsageError(f"{path}: `hooks` must map each event to a list. The file was not changed.") from None
    if not missing:
        return f"Kept {path}, which has `{COMMAND}` already."
    indent = re.search(rb'^([ \t]+)"', before, re.MULTILINE)
    text = json.dumps(settings, indent=indent[1].decode() if indent else 2, ensure_ascii=False) + "\n"
    folder.mkdir(exist_ok=True)
    encoding = "utf-8-sig" if before.startswith(b"\xef\xbb\xbf") else "utf-8"
    path.write_bytes(text.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode(encoding, "backslashreplace"))
    return f"Added `{COMMAND}` to {path}."
