"""The short way through `sprag hook`, for a shell call that no guard can object to. It imports next to nothing.

It judges nothing. The full hook leaves a pass, which says what words could matter and how things stood. If a command
has none of the words and nothing has changed, the full hook would do what it did then.
"""

import json
import os
import re
import time
import zlib
from contextlib import suppress

from sprag.shell.words import unquoted

Event = dict[str, object]
_SHELL_CALLS = (("PreToolUse", "Bash"), ("BeforeTool", "run_shell_command"))
_WRITES_NOTHING = r"\d?>&\d|\d?> ?/dev/null\b"


def call_name(event: Event) -> str:
    """What a call's record is kept under, from the event before it until the one after."""
    key = str(event.get("tool_use_id") or json.dumps(event.get("tool_input"), sort_keys=True)).encode(errors="replace")
    return f"call-{zlib.crc32(key):x}-{zlib.adler32(key):x}"


def _place(event: Event) -> tuple[str, str]:
    """The path of the pass for a session and folder, and the key that it must hold."""
    key = ascii([event.get("session_id"), event.get("cwd") or os.getcwd(), os.environ.get("CLAUDE_PROJECT_DIR")])
    usual = os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "sprag")
    top = os.path.expanduser(os.environ.get("SPRAG_HOME") or usual)
    # There are few enough names that old passes never pile up.
    return os.path.join(top, "passes", f"{zlib.crc32(key.encode()) % 1024}"), key


def stamp(path: str) -> list[int]:
    with suppress(OSError):
        found = os.stat(path)
        return [found.st_ino, found.st_size, found.st_ctime_ns]
    return []


def leave_pass(event: Event, contents: dict[str, object]) -> None:
    """`contents` has `words` and `stamps`; and if calls are followed, `git`, its `listing`, `folder` and `start`."""
    path, key = _place(event)
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(f"{path}.{os.getpid()}", "w") as file:
        json.dump({"key": key, **contents}, file)
    os.replace(file.name, path)


def is_passed(payload: bytes) -> bool:
    """Whether the call may go ahead with no more ado. Any doubt is a no."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        event = json.loads(payload)
        path, key = _place(event)
        if (event["hook_event_name"], event["tool_name"]) not in _SHELL_CALLS or "dir_path" in event["tool_input"]:
            return False
        with open(path, "rb") as file:
            left = json.load(file)
        line = unquoted(re.sub(_WRITES_NOTHING, " ", event["tool_input"]["command"]))
        if left["key"] != key or re.search(left["words"], line):
            return False
        if any(stamp(name) != was for name, was in left["stamps"].items()):
            return False
        if "git" in left:
            if _output_of(left["git"]) != os.fsencode(left["listing"]):
                return False
            with open(os.path.join(left["folder"], call_name(event)), "w") as record:
                json.dump(left["start"] | {"time": int(time.time())}, record)
        return True
    return False


def _output_of(command: list[str]) -> bytes:
    reading, writing = os.pipe()
    process = os.posix_spawn(
        command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, writing, it) for it in (1, 2)]
    )
    os.close(writing)
    with open(reading, "rb") as pipe:
        output = pipe.read()
    os.waitpid(process, 0)
    return output
