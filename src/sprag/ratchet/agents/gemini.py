"""Gemini CLI."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from sprag.ratchet.agents.base import (
    Entry,
    Message,
    Moment,
    OtherAgent,
    Outcome,
    OwnCall,
    Reader,
    Row,
    Source,
    Turn,
    is_below,
    text_in,
)
from sprag.tools.effects import EDIT, SHELL, WRITE

_WRITING = "run_shell_command|write_file|replace"
_TOOLS = {"run_shell_command": SHELL, "write_file": WRITE, "replace": EDIT}
_ARGUMENTS = {
    "file_path": "path",
    "old_string": "old",
    "new_string": "new",
    "allow_multiple": "replace_all",
    "is_background": "background",
}


class Gemini(OtherAgent):
    name, title, protocol = "gemini", "Gemini CLI", "gemini"
    instructions = (("GEMINI.md",),)
    settings = (".gemini/settings.json",)
    events: ClassVar[Mapping[str, tuple[Moment, str]]] = {
        "BeforeTool": ("before", _WRITING),
        "AfterTool": ("after", _WRITING),
        "AfterAgent": ("stop", ""),
    }
    to_accept = "Start Gemini CLI in the project's root, since it reads its settings only there, and trust the folder."

    def calls(self, tool: str, input: Row) -> list[OwnCall]:
        own = {_ARGUMENTS.get(key, key): value for key, value in input.items()}
        if tool == "run_shell_command" and input.get("dir_path"):
            own["command"] = f"cd {shlex.quote(str(input['dir_path']))} && {input.get('command')}"
        return [(_TOOLS[tool], own) if tool in _TOOLS else (tool, input)]

    def exit_code(self, event: Row) -> int | None:
        response = event.get("tool_response")
        if not isinstance(response, dict):
            return None
        return _status_in(text_in(response.get("llmContent"))) or int(bool(response.get("error")))

    def transcripts(self, roots: Sequence[Path]) -> Iterator[Path]:
        home = Path(os.environ.get("GEMINI_CLI_HOME") or "~").expanduser() / ".gemini"
        for path in sorted(home.glob("tmp/*/chats/session-*.jsonl")):
            if is_below(_folder_of(path) or None, roots):
                yield path

    def wrote(self, row: Row) -> bool:
        return "projectHash" in row or row.get("type") == "gemini"

    def reader(self, path: Path | None) -> Reader:
        return _Reader(self, _folder_of(path) if path else "").read


def _folder_of(transcript: Path) -> str:
    with suppress(OSError):
        return os.fsdecode((transcript.parent.parent / ".project_root").read_bytes()).strip()
    return ""


def _status_in(output: str) -> int:
    """A command's exit status, which is given only if it failed."""
    if re.search(r"(?m)^(Signal: (?!\(none|0)|Command (was|moved to)|Error: (?!\(none))", output[:300] + output[-200:]):
        return 1
    return int(found[-1]) if (found := re.findall(r"(?m)^Exit Code: (\d+)$", output[-200:])) else 0


class _Reader:
    """A message's row is written again as it grows. What was rewound has still happened, so it stays."""

    def __init__(self, agent: Gemini, folder: str) -> None:
        self.agent, self.folder, self.session = agent, folder, ""
        self.seen: set[tuple[str, str]] = set()

    def is_new(self, kind: str, id: str) -> bool:
        was_seen = (kind, id) in self.seen
        self.seen.add((kind, id))
        return not was_seen

    def read(self, row: Row) -> Iterator[Entry]:
        self.session = self.session or str(row.get("sessionId", ""))
        id, text = str(row.get("id")), text_in(row.get("content")).strip()
        source = Source(self.session, id, str(row.get("timestamp", "")), self.folder)
        if row.get("type") == "user" and text and self.is_new("text", id):
            yield Message(source, text, "harness" if text.startswith("<session_context>") else "user")
        elif row.get("type") == "info" and text.startswith("Request cancelled") and self.is_new("text", id):
            yield Message(source, text, "interrupt")
        elif row.get("type") == "gemini":
            ended = [it for it in row.get("toolCalls", []) if it.get("status") in ("success", "error", "cancelled")]
            ended = [it for it in ended if self.is_new("call", f"{id} {it['id']}")]
            calls = {str(it["id"]): self.agent.calls(it["name"], dict(it.get("args") or {})) for it in ended}
            tokens = row.get("tokens") or {}
            usage = (int(tokens.get("input", 0)), int(tokens.get("output", 0)), int(tokens.get("cached", 0)), 0)
            text = text if text and self.is_new("text", id) else ""
            yield Turn(source, id, str(row.get("model", "unknown")), text, calls, usage)
            yield from (_outcome(source, call) for call in ended)


def _outcome(source: Source, call: Row) -> Outcome:
    responses = [part.get("functionResponse", {}).get("response", {}) for part in call.get("result") or []]
    text = "\n".join(str(it.get("output") or it.get("error") or "") for it in responses)
    exit_code = _status_in(text) if call["name"] == "run_shell_command" and call["status"] == "success" else None
    shown = call.get("resultDisplay")
    original = shown.get("originalContent") if isinstance(shown, dict) else None
    is_error = call["status"] != "success" or bool(exit_code)
    return Outcome(source, str(call["id"]), text, is_error, exit_code, call["status"] == "cancelled", "", original)


AGENT = Gemini()
