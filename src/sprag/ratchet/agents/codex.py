"""Codex."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote

from sprag.ratchet.agents.base import (
    Ending,
    Entry,
    Feedback,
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
    rows,
    text_in,
)
from sprag.tools.effects import EDIT, SHELL, WRITE
from sprag.util.paths import codex_folder, read_document

_WRITING = "Bash|apply_patch"
_SCRIPT_FAILED = r"Script failed\n.*\nScript error:\n"
_BLOCKED = rf"(?s)(?:{_SCRIPT_FAILED})?([\w ]+ blocked by PreToolUse hook: .*)"
_RECENT_BYTES = 4_000_000


class Codex(OtherAgent):
    name, title, protocol = "codex", "Codex", "openai"
    instructions = (("AGENTS.override.md",), ("AGENTS.md",))
    settings = (".codex/hooks.json",)
    events: ClassVar[Mapping[str, tuple[Moment, str]]] = {
        "PreToolUse": ("before", _WRITING),
        "PostToolUse": ("after", _WRITING),
        "Stop": ("stop", ""),
    }
    to_accept = (
        "In Codex, trust the project, then accept the hooks under /hooks. Until you do, it skips them in silence. "
        "Commit hooks.json and the skill."
    )

    def calls(self, tool: str, input: Row) -> list[OwnCall]:
        if tool != "apply_patch":
            return [(SHELL if tool == "Bash" else tool, input)]
        parts = re.split(r"(?m)^\*\*\* (Add|Update|Delete) File: (.*)\n?", str(input.get("command")))
        return [_changed(*parts[index : index + 3]) for index in range(1, len(parts), 3)]

    def exit_code(self, event: Row) -> int | None:
        """Its events have none, but by then the transcript does."""
        with suppress(OSError, KeyError, TypeError, ValueError), open(event["transcript_path"], "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _RECENT_BYTES))
            for line in reversed(file.readlines()):
                if b"CommandExecution" in line and event["tool_use_id"].encode() in line:
                    return int(json.loads(line)["payload"]["item"]["exit_code"])
        return None

    def transcripts(self, roots: Sequence[Path]) -> Iterator[Path]:
        home = codex_folder()
        for path in sorted(it for name in ("sessions", "archived_sessions") for it in (home / name).rglob("*.jsonl")):
            opening = next(rows(path), {}).get("payload")
            if isinstance(opening, dict) and is_below(opening.get("cwd"), roots):
                yield path

    def wrote(self, row: Row) -> bool:
        return row.get("type") in ("session_meta", "event_msg")

    def reader(self, path: Path | None) -> Reader:
        return _Reader().read

    def trial_command(self, model: str, steps: int | None, dollars: float) -> list[str]:
        confined = {"network_access": "false", "writable_roots": "[]", "exclude_slash_tmp": "true"}
        settings = [f"sandbox_workspace_write.{key}={value}" for key, value in confined.items()]
        settings += [
            'approval_policy="never"',
            'web_search="disabled"',
            "features.hooks=false",
            "features.plugins=false",
        ]
        settings += ["features.apps=false", *(f"mcp_servers.{name}.enabled=false" for name in _mcp_servers())]
        return [
            *("codex", "exec", "--json", "--ephemeral", "--skip-git-repo-check", "--ignore-rules"),
            *("--sandbox", "workspace-write", *(word for setting in settings for word in ("-c", setting))),
            *(("--model", model) if model else ()),
            "-",
        ]

    def ending(self, row: Row) -> Ending | None:
        if row.get("type") == "turn.failed":
            return Ending(False, str(row.get("error")))
        return Ending(True) if row.get("type") == "turn.completed" else None


def _mcp_servers() -> list[str]:
    path = codex_folder() / "config.toml"
    return list(read_document(path).get("mcp_servers", {})) if path.is_file() else []


def _changed(verb: str, path: str, hunks: str) -> OwnCall:
    lines = [line for line in hunks.splitlines() if not line.startswith(("@@", "*** ", "\\ "))]
    old, new = ("".join(f"{line[1:]}\n" for line in lines if line[:1] != other) for other in "+-")
    if verb.lower() == "update" or old:
        return EDIT, {"path": path.strip(), "old": old, "new": new}
    return WRITE, {"path": path.strip(), "content": new}


def _line_of(command: Any) -> str:
    """A command as the model wrote it, without the shell that Codex put around it."""
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    if len(words) == 3 and re.fullmatch(r"-l?c", words[1]):
        return words[2]
    return command if isinstance(command, str) else shlex.join(words)


class _Reader:
    def __init__(self) -> None:
        self.session = self.folder = ""
        self.model = "unknown"
        self.is_in_a_turn = False
        self.number = 0
        self.latest_call: OwnCall = ("exec", {})
        self.latest_item = ""

    def read(self, row: Row) -> Iterator[Entry]:
        self.number += 1
        payload = row if row.get("type") == "item.completed" else row.get("payload", {})
        if row.get("type") in ("session_meta", "turn_context"):
            self.session = self.session or str(payload.get("id", ""))
            self.folder, self.model = str(payload.get("cwd", self.folder)), str(payload.get("model", self.model))
        source = Source(self.session, str(self.number), str(row.get("timestamp", "")), self.folder)
        if payload.get("type") in ("task_started", "task_complete", "turn_aborted"):
            self.is_in_a_turn = False
        if payload.get("type") == "turn_aborted":
            yield Message(source, "[The user interrupted.]", "interrupt")
        elif payload.get("type") in ("item_completed", "item.completed"):
            yield from self._item(source, payload["item"])
        elif payload.get("type") in ("custom_tool_call", "function_call"):
            self.latest_call = (str(payload["name"]), {"input": payload.get("input") or payload.get("arguments")})
        elif payload.get("type") in ("custom_tool_call_output", "function_call_output"):
            yield from self._from_a_hook(source, text_in(payload.get("output")))

    def _from_a_hook(self, source: Source, output: str) -> Iterator[Entry]:
        """A hook's words end the script that made the call. A call that was blocked leaves no item besides."""
        if refusal := re.match(_BLOCKED, output):
            self.is_in_a_turn, id = True, f"call-{self.number}"
            yield Turn(source, id, self.model, calls={id: [self.latest_call]})
            yield Outcome(source, id, refusal[1], is_error=True)
        elif failure := re.match(rf"(?s){_SCRIPT_FAILED}(.*)", output):
            yield Feedback(source, self.latest_item, failure[1])

    def _item(self, source: Source, item: Row) -> Iterator[Entry]:
        kind, id = str(item["type"]).replace("_", "").lower(), f"call-{self.number}"
        status, calls = item.get("status"), list[OwnCall]()
        if kind == "usermessage":
            yield Message(source, text_in(item["content"]), "queued" if self.is_in_a_turn else "user")
        elif kind == "hookprompt":
            yield Message(source, text_in(item["fragments"]), "harness")
        elif kind == "agentmessage" and item.get("phase") != "commentary":
            yield Turn(source, id, self.model, text_in(item.get("content") or item.get("text")))
        elif kind == "commandexecution":
            source = source._replace(folder=unquote(str(item.get("cwd", self.folder)).removeprefix("file://")))
            calls = [(SHELL, {"command": _line_of(item["command"])})]
        elif kind == "filechange" and isinstance(item["changes"], dict):
            calls = [_changed(it["type"], path, _as_hunks(it)) for path, it in item["changes"].items()]
        elif kind == "filechange":
            calls = [(EDIT, {"path": change["path"], "old": "", "new": ""}) for change in item["changes"]]
        if calls:
            self.is_in_a_turn, self.latest_item = True, id
            yield Turn(source, id, self.model, calls={id: calls})
            text, code = str(item.get("aggregated_output") or item.get("stdout") or ""), item.get("exit_code")
            is_error = bool(code) or status in ("failed", "declined")
            yield Outcome(source, id, text, is_error, code if isinstance(code, int) else None, status == "declined")


def _as_hunks(change: Row) -> str:
    sign = "+" if change["type"] == "add" else "-"
    return str(
        change.get("unified_diff") or "".join(f"{sign}{line}\n" for line in change.get("content", "").splitlines())
    )


AGENT = Codex()
