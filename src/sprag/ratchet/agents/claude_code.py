"""Claude Code."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import ClassVar

from sprag.checks.claude.names import from_claude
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
from sprag.tools.effects import SHELL
from sprag.util.paths import claude_folder, read_document

_WRITING = "Bash|Write|Edit|MultiEdit|NotebookEdit"
_LONGEST_NAME = 200
_NOT_TYPED = r"\s*<(command-|local-command-|system-reminder|bash-|task-notification)"
_FROM_THE_EDITOR = r"(?s)<(ide_\w+)>.*?</\1>"
_REFUSED = r"(?s)The user doesn't want to (?:proceed with|take) this (?:.*?(?:user said|the rejection):(.*)|)"
# What says how to reach the model. The rest of the user's settings could loosen a trial's permissions.
_ACCESS = ("model", "apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "forceLoginMethod")


class ClaudeCode(OtherAgent):
    name, title, protocol = "claude-code", "Claude Code", "anthropic"
    instructions = (("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md"), ("AGENTS.md",))
    skills = ".claude/skills"
    # Started in a subfolder, it reads only the second.
    settings = (".claude/settings.json", ".claude/settings.local.json")
    events: ClassVar[Mapping[str, tuple[Moment, str]]] = {
        "PreToolUse": ("before", _WRITING),
        "PostToolUse": ("after", _WRITING),
        "PostToolUseFailure": ("after", _WRITING),
        "Stop": ("stop", ""),
    }
    to_accept = (
        "Restart Claude Code, and trust the folder if it asks. Commit settings.json. "
        "A teammate who starts Claude Code in a subfolder must run `sprag init --claude-code` once too."
    )
    can_ask = True
    quotes_hooks = True

    def calls(self, tool: str, input: Row) -> list[OwnCall]:
        if tool == "MultiEdit":
            return [
                from_claude("Edit", {**edit, "file_path": input.get("file_path")}) for edit in input.get("edits", [])
            ]
        if tool == "NotebookEdit":
            cell = {
                "file_path": input.get("notebook_path"),
                "old_string": "",
                "new_string": input.get("new_source", ""),
            }
            return [from_claude("Edit", cell)]
        return [from_claude(tool, input)]

    def exit_code(self, event: Row) -> int | None:
        response = event.get("tool_response")
        is_unfinished = isinstance(response, dict) and (response.get("interrupted") or response.get("backgroundTaskId"))
        return 1 if event.get("hook_event_name") == "PostToolUseFailure" or is_unfinished else 0

    def transcripts(self, roots: Sequence[Path]) -> Iterator[Path]:
        # A folder is named after where its sessions began, in a way that a sibling of the project can share.
        names = {re.sub(r"[^A-Za-z0-9]", "-", str(root)) for root in roots}
        folders = {it for name in names for it in (claude_folder() / "projects").glob(f"{name[:_LONGEST_NAME]}*/")}
        for folder in sorted(folders):
            for path in sorted(it for it in folder.iterdir() if it.suffix.lower() == ".jsonl" and it.is_file()):
                began = next((row["cwd"] for row in islice(rows(path), 200) if "cwd" in row), None)
                if folder.name in names or is_below(began, roots):
                    yield path

    def wrote(self, row: Row) -> bool:
        return row.get("type") in ("user", "assistant") and isinstance(row.get("message"), dict)

    def reader(self, path: Path | None) -> Reader:
        return _Reader(self).read

    def asides(self, path: Path) -> list[Path]:
        return sorted(path.with_suffix("").glob("subagents/*.jsonl"))

    def trial_command(self, model: str, steps: int | None, dollars: float) -> list[str]:
        own = _users_settings()
        sandbox = {"enabled": True, "failIfUnavailable": True, "allowUnsandboxedCommands": False}
        settings = {key: own[key] for key in _ACCESS if key in own} | {"disableAllHooks": True, "sandbox": sandbox}
        return [
            *("claude", "--print", "--output-format", "stream-json", "--verbose", "--no-session-persistence"),
            *("--permission-mode", "acceptEdits"),
            *("--tools", "Bash,Read,Write,Edit,Glob,Grep", "--allowedTools", "Bash"),
            *("--strict-mcp-config", "--setting-sources", "project", "--settings", json.dumps(settings)),
            *("--max-budget-usd", f"{dollars:.4f}"),
            *(("--max-turns", str(steps)) if steps else ()),
            *(("--model", model) if model else ()),
        ]

    def trial_environment(self) -> dict[str, str]:
        return {name: str(value) for name, value in _users_settings().get("env", {}).items()}

    def ending(self, row: Row) -> Ending | None:
        if row.get("type") != "result":
            return None
        ran_out = row.get("subtype") == "error_max_turns"
        trouble = str(row.get("result") or row.get("errors") or row.get("subtype")) if row.get("is_error") else ""
        return Ending(not (ran_out or trouble), "" if ran_out else trouble, row.get("total_cost_usd"))


def _users_settings() -> Row:
    return dict(read_document(path)) if (path := claude_folder() / "settings.json").is_file() else {}


class _Reader:
    def __init__(self, agent: ClaudeCode) -> None:
        self.agent = agent
        self.seen: set[int] = set()
        self.commands: set[str] = set()
        self.queued: list[str] = []
        self.delivered: set[str] = set()

    def read(self, row: Row) -> Iterator[Entry]:
        kind, data = row.get("type"), row.get("data")
        is_aside = kind == "progress" and isinstance(data, dict) and data.get("type") == "agent_progress"
        if is_aside and isinstance(data, dict):
            row = {"cwd": row.get("cwd"), **data["message"]}
        fields = (str(row.get(key) or "") for key in ("sessionId", "uuid", "timestamp", "cwd"))
        source = Source(next(fields), next(fields), next(fields), next(fields), is_aside)
        if kind == "queue-operation":
            yield from self._queue(source, row)
        elif kind == "attachment" and row["attachment"].get("type") == "queued_command":
            yield from self._delivered(source, text_in(row["attachment"].get("prompt")))
        elif kind == "attachment" and (said := row["attachment"].get("blockingError")):
            yield Feedback(source, str(row["attachment"].get("toolUseID")), str(said["blockingError"]))
        elif self.agent.wrote(row) and (id := hash(source.key or repr(row))) not in self.seen:
            self.seen.add(id)
            content = row["message"]["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else list(map(dict, content))
            yield from (self._assistant if row["type"] == "assistant" else self._user)(source, row, blocks)

    def _queue(self, source: Source, row: Row) -> Iterator[Entry]:
        """A message that is removed from the queue reached the model in mid-turn. One that is dequeued gets a row."""
        if row.get("operation") == "enqueue":
            self.queued.append(text := text_in(row.get("content")))
            self.delivered.discard(text)
        elif row.get("operation") == "popAll":
            self.queued.clear()
        elif self.queued and (text := self.queued.pop(0)) and row.get("operation") == "remove":
            yield from self._delivered(source, text)

    def _delivered(self, source: Source, text: str) -> Iterator[Entry]:
        if text not in self.delivered and text.strip():
            self.delivered.add(text)
            yield Message(source, text, "harness" if re.match(_NOT_TYPED, text) else "queued")

    def _assistant(self, source: Source, row: Row, blocks: list[Row]) -> Iterator[Entry]:
        message = row["message"]
        uses = [block for block in blocks if block.get("type") == "tool_use"]
        calls = {str(use["id"]): self.agent.calls(str(use["name"]), dict(use.get("input") or {})) for use in uses}
        self.commands |= {
            id for id, own in calls.items() if own and own[0][0] == SHELL and not own[0][1].get("background")
        }
        used = {key: count for key, count in (message.get("usage") or {}).items() if isinstance(count, int)}
        read, written = used.get("cache_read_input_tokens", 0), used.get("cache_creation_input_tokens", 0)
        usage = (used.get("input_tokens", 0) + read + written, used.get("output_tokens", 0), read, written)
        id, model = str(message.get("id") or source.key), str(message.get("model") or "unknown")
        yield Turn(source, id, model, text_in(blocks), calls, usage)

    def _user(self, source: Source, row: Row, blocks: list[Row]) -> Iterator[Entry]:
        for block in (block for block in blocks if block.get("type") == "tool_result"):
            yield self._outcome(source, block, row.get("toolUseResult"))
        text = re.sub(_FROM_THE_EDITOR, "", text_in(blocks)).strip()
        if text.startswith("<command-message>"):
            yield Message(source, " ".join(re.findall(r"(?s)<command-(?:name|args)>(.*?)</", text)).strip(), "user")
        elif text.startswith("[Request interrupted"):
            marker, _, words = text.partition("]")
            yield Message(source, f"{marker}]", "interrupt")
            yield from [Message(source, words.strip(), "user")] if words.strip() else []
        elif text:
            is_typed = not (row.get("isMeta") or row.get("isCompactSummary") or re.match(_NOT_TYPED, text))
            yield Message(source, text, "user" if is_typed else "harness")

    def _outcome(self, source: Source, block: Row, details: object) -> Outcome:
        id, text, is_error = str(block["tool_use_id"]), text_in(block.get("content")), bool(block.get("is_error"))
        refused = re.match(_REFUSED, text) if is_error else None
        status = re.match(r"Exit code (\d+)", text) if is_error else None
        exit_code = int(status[1]) if status else 0 if id in self.commands and not is_error else None
        self.commands.discard(id)
        original = details.get("originalFile") if isinstance(details, dict) else None
        said = (refused[1] or "").strip() if refused else ""
        return Outcome(
            source, id, text, is_error, exit_code, bool(refused), said, original if isinstance(original, str) else None
        )


AGENT = ClaudeCode()
