"""Finding and reading a project's settings."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sprag.checks.claude.settings import ClaudeSettings
from sprag.checks.guard import rule_files
from sprag.errors import UsageError
from sprag.project.mcp_servers import McpFile
from sprag.project.settings import Rule, Settings
from sprag.util.paths import DISK, Disk, child, from_root, private_folder, project_root, state_folder
from sprag.util.text import short_hash


@dataclass(frozen=True)
class Project:
    """A project's settings. With a `checkout`, the agent works in that copy, but settings still come from `root`."""

    root: Path
    workspace: Path
    checkout: Path | None = None
    # For showing the rules, and never for enforcing them.
    skips_broken_rules: bool = False
    disk: Disk = DISK

    @classmethod
    def find(cls, workspace: str | Path | None = None) -> Self:
        """The project around the workspace; if that has no settings, the one around the current folder."""
        folder = Path(workspace or ".").expanduser().resolve()
        if not folder.is_dir():
            raise UsageError(f"The workspace {folder} is not a folder.")
        own, here = cls(project_root(folder), folder), cls(project_root(Path.cwd()), folder)
        return here if here.file("sprag.toml") and not own.file("sprag.toml") else own

    def moved(self, path: Path) -> Path:
        """Where the agent finds this path."""
        return self.checkout / path.relative_to(self.root) if self.checkout and path.is_relative_to(self.root) else path

    def file(self, name: str) -> Path | None:
        """The nearest file of this name, from the workspace up to the root. A new one doesn't hide an older one."""
        found = (child(folder, name, self.disk) for folder in reversed(from_root(self.root, self.workspace)))
        return min(filter(None, found), key=self.disk.is_new, default=None)

    @property
    def hook_folder(self) -> Path:
        """The folder of `sprag.toml`. Hooks run there, so that they mean the same from any subfolder."""
        path = self.file("sprag.toml")
        return self.moved(path.parent if path and self.workspace.is_relative_to(path.parent) else self.workspace)

    @cached_property
    def written(self) -> Settings:
        path = self.file("sprag.toml")
        return Settings.load(self.disk.to_read(path)) if path else Settings()

    @property
    def base(self) -> Path:
        """The folder that holds `.sprag`, or will. Rules' paths are relative to it."""
        return found.parent if (found := self.file(".sprag")) else self.root

    @cached_property
    def rules(self) -> list[Rule]:
        rules, problems = self.rules_and_problems
        if problems and not self.skips_broken_rules:
            raise UsageError(problems[0])
        return rules

    @cached_property
    def rules_and_problems(self) -> tuple[list[Rule], list[str]]:
        rules, problems = [], []
        for path in rule_files(self.base, self.disk):
            try:
                rules.append(Rule.load(self.disk.to_read(path)))
            except UsageError as error:
                problems.append(str(error))
        return rules, problems

    @cached_property
    def mcp(self) -> McpFile:
        path = replace(self, disk=DISK).file(".mcp.json")
        return McpFile.load(path, self.root) if path else McpFile()

    @cached_property
    def claude(self) -> ClaudeSettings:
        return ClaudeSettings.load(self.moved(self.root), from_root(self.root, self.workspace), self.disk)

    @cached_property
    def unsafe(self) -> dict[str, Any]:
        return self.written.unsafe() | self.mcp.for_trust

    @property
    def warnings(self) -> list[str]:
        if self.trusted:
            return self.mcp.warnings
        return [f"These are ignored until you accept them with `sprag trust`: {', '.join(self.unsafe)}."]

    @property
    def trusted(self) -> bool:
        """Whether the user has accepted the unsafe settings as they are now."""
        record = state_folder() / "trust" / short_hash(self.root)
        return not self.unsafe or (record.is_file() and record.read_text() == self._unsafe_hash)

    def trust(self) -> None:
        (private_folder(state_folder() / "trust") / short_hash(self.root)).write_text(self._unsafe_hash)

    @property
    def _unsafe_hash(self) -> str:
        return hashlib.sha256(json.dumps(self.unsafe, sort_keys=True, default=str).encode()).hexdigest()

    @property
    def settings(self) -> Settings:
        """The settings in force: unsafe ones wait until the user has trusted them."""
        return self.written if self.trusted else self.written.made_safe()
