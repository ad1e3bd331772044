"""Obeying `permissions.deny` and `permissions.ask` of Claude Code's settings, in the file tools and the shell alike."""

import asyncio
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sprag.checks.check import Ask, Check, Fail, Point, Verdict
from sprag.checks.claude.names import to_claude
from sprag.checks.claude.settings import Permission, matches_command
from sprag.core.effects import Effect
from sprag.core.run import Run
from sprag.shell.files import written_files
from sprag.shell.line import parse
from sprag.util.paths import with_each_choice
from sprag.workspace.boundary import ASKED_PATHS, PathRule
from sprag.workspace.commands import shell_of
from sprag.workspace.hosts import split_host

_WRITING = ("Edit", "Write", "MultiEdit", "NotebookEdit")


@dataclass(frozen=True)
class ClaudePermissions(Check):
    """The sandbox enforces the rules on paths. They are also tested here, so that the model is told why."""

    kind = "claude_permissions"
    rules: Sequence[Permission]

    @property
    def points(self) -> Collection[Point]:
        return ["before_tool"]

    async def prepare(self, run: Run) -> None:
        for rule in self.rules:
            if run.workspace and rule.tool == "WebFetch" and rule.pattern.startswith("domain:") and not rule.asks:
                with suppress(ValueError):
                    host = split_host(rule.pattern.removeprefix("domain:").lstrip("*."))[0]
                    shell_of(run).barred_hosts.update([host, f"*.{host}"])
            for path_rule in _path_rules(run, rule):
                await asyncio.to_thread(run.files.restrict, path_rule)

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        return [
            Ask(_reason(rule), (ASKED_PATHS,)) if rule.asks else Fail(f"It is refused, because {_reason(rule)}.")
            for rule in self.rules
            if _applies(run, rule, effect)
        ]


def _reason(rule: Permission) -> str:
    return f"the user's settings have {rule.text} under permissions.{'ask' if rule.asks else 'deny'}"


def _is_on_paths(rule: Permission) -> bool:
    return rule.tool in ("Read", *_WRITING) and bool(rule.pattern or (rule.tool == "Edit" and not rule.asks))


def _applies(run: Run, rule: Permission, effect: Effect) -> bool:
    if _is_on_paths(rule):
        return any(it.matches(path) for it in _path_rules(run, rule) for path in _paths(run, effect, it))
    tool, _ = to_claude(effect.tool, effect.input, None)
    if rule.tool == "Bash" and rule.pattern:
        return matches_command(rule.pattern, effect.command)
    if rule.tool == "WebFetch":
        host = rule.pattern.removeprefix("domain:").lstrip("*.").lower()
        is_open = effect.network or effect.outside or bool(effect.command and shell_of(run).sandbox.network)
        return effect.network if not host else host in effect.command.lower() and is_open
    if rule.pattern:
        return False
    names = [tool, "Task"] if tool == "Agent" else _WRITING if (tool, rule.tool) == ("Write", "Edit") else [tool]
    glob = re.escape(rule.tool).replace(r"\*", ".*") + ("(__.*)?" if rule.tool.startswith("mcp__") else "")
    return any(re.fullmatch(glob, name) for name in names)


def _paths(run: Run, effect: Effect, rule: PathRule) -> Iterator[str]:
    """The paths that a call writes, and if the rule hides, those that it names, each as written and as it resolves."""
    # A command may name a folder just to stay out of it. If it does go in, the sandbox stops it.
    reads, counts = rule.hides, os.path.lexists if rule.asks else os.path.isfile
    names = [name for name, _, _ in written_files(effect.command)]
    if isinstance(path := effect.input.get("path"), str) and (reads or effect.edit):
        names.append(path)
    reading = [command for command in parse(effect.command).commands if reads and command.program != "echo"]
    for command in reading:
        # Git names a file in a commit as COMMIT:PATH.
        words = [word.rpartition(":")[2] if command.program == "git" else word for word in command.operands]
        named = [os.path.join(folder, word) for word in words if word for folder in command.folders]
        names += [name for name in named if counts(run.files.root / name)]
    for name in (os.path.expanduser(name) for name in names if "\0" not in name):
        yield from (os.path.normpath(run.files.root / name), os.path.realpath(run.files.root / name))


def _path_rules(run: Run, rule: Permission) -> list[PathRule]:
    if not (run.workspace and _is_on_paths(rule)):
        return []
    glob, project = rule.pattern or "/**", run.workspace.project
    if glob.startswith(("//", "~/")):
        bases, glob = [Path.home().resolve() if glob[0] == "~" else Path("/")], glob[1:]
        # In a copy of the project, a path into the original means the same file.
        original = Path(run.top.summary.project or project)
        if (whole := Path(f"{bases[0]}{glob}")).is_relative_to(original) and whole != original:
            bases, glob = list(dict.fromkeys([project, original])), f"/{whole.relative_to(original)}"
    elif glob.startswith("/"):
        bases = [project, *([project / rule.folder] if rule.folder else [])]
    else:
        bases = list(dict.fromkeys([project, run.workspace.root]))
        glob = glob[1:] if glob.startswith("./") else glob if glob.startswith("**/") else f"**/{glob}"
    return [
        PathRule(base, it, rule.tool == "Read", rule.asks, _reason(rule))
        for base in bases
        for it in with_each_choice(glob)
    ]
