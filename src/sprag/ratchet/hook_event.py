"""Another agent's hook event: whose it is, what its call sets out to do, and which rules are in force there."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sprag.checks.foresight import foreseen, reader
from sprag.checks.guard import rule_files
from sprag.core.effects import Effect, FileEffect
from sprag.ratchet import agents
from sprag.shell.line import parse
from sprag.tools.effects import effect_of
from sprag.util.paths import project_root


class AgentEvent:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields, name = fields, fields.get("hook_event_name", "PreToolUse")
        is_codex = "turn_id" in fields or fields.get("tool_name") == "apply_patch"
        is_gemini = str(name).startswith(("Before", "After"))
        self.agent = agents.named("gemini" if is_gemini else "codex" if is_codex else "claude-code")
        self.moment = self.agent.events.get(name, (None, ""))[0]
        folder = Path(fields.get("cwd") or ".")
        self.folder = (folder if folder.is_dir() else Path()).resolve()

    @cached_property
    def _effects(self) -> list[Effect]:
        calls = self.agent.calls(str(self.fields.get("tool_name", "")), dict(self.fields.get("tool_input") or {}))
        return [effect_of(name, input) for name, input in calls]

    def names(self, file: str) -> bool:
        return any(file in (effect.edit.path if effect.edit else effect.command) for effect in self._effects)

    @property
    def is_before_an_edit(self) -> bool:
        return self.moment == "before" and any(effect.edit for effect in self._effects)

    @cached_property
    def base(self) -> Path | None:
        """The nearest folder with rules. A call may be at work in a worktree, a nested repository, or elsewhere."""
        projects = [Path(it).resolve() for it in [os.environ.get("CLAUDE_PROJECT_DIR")] if it]
        return _with_rules([self._destination, self.folder, *projects])

    @property
    def is_at_home(self) -> bool:
        """Whether its rules are those of the agent's own folder."""
        return self.base == _with_rules([self.folder])

    @property
    def _destination(self) -> Path:
        """The folder that the call writes in or moves to, or else the nearest above it that exists."""
        first = next(iter(self._effects), Effect())
        commands = parse(first.command).commands if "cd " in first.command else ()
        moves = [command.words[-1] for command in commands if command.program == "cd"]
        path = self.folder.joinpath(*([os.path.dirname(first.edit.path)] if first.edit else moves))
        return next(filter(os.path.isdir, (path, *path.parents))).resolve()

    def foreseen_effect(self) -> Effect:
        """With paths from the base. One call may be several edits, and is judged as a whole."""
        read, files = reader(self.folder) if self.moment == "before" else None, list[FileEffect]()
        for effect in self._effects:
            exact = foreseen(effect, self.folder, read)
            # Other agents match text more loosely, so an edit that wouldn't apply here may still apply there.
            files += exact.files if exact.files or not effect.edit else foreseen(effect, self.folder).files
        files = [replace(file, path=os.path.relpath(self.folder / file.path, self.base)) for file in files]
        files = [file for file in files if not file.path.startswith("../")]
        return next(iter(self._effects), Effect()).with_files(files)


def _with_rules(starts: Sequence[Path]) -> Path | None:
    for start in starts:
        top = start
        for folder in (start, *start.parents):
            is_shared = folder != start and folder.stat().st_mode & 0o002
            if not is_shared and rule_files(folder) and folder.is_relative_to(project_root(top)):
                return folder
            top = folder.parent if (folder / ".git").exists() else top
    return None
