"""Approvals: asking a person before listed commands and tools, the network, and changes to protected files."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from sprag.checks.check import Ask, Check, Point, Verdict
from sprag.core.effects import Effect
from sprag.core.run import Run
from sprag.errors import ToolError
from sprag.shell.line import Command, parse
from sprag.util.paths import NOT_SOURCE
from sprag.workspace.tree import LARGEST_COPY

# Undo restores files. It can't restore git's history, or anything that has left the machine.
IRREVERSIBLE = re.compile(
    r"git (push|rebase|prune|filter-branch|filter-repo|stash (drop|clear)|reflog (expire|delete)|worktree remove)( |$)"
    r"|git reset( .*)? --hard|git gc .*--prune|git (branch|tag|update-ref)( .*)? (-\w*[dDfM]\w*|--delete|--force)( |$)"
    r"|git (checkout( .*)? -B|switch( .*)? -C)"
    r"|git clean(?!.* (-\w*n|--dry-run))( .*)? -\w*([xX]|ff)"
    r"|(npm|pnpm|yarn|cargo|uv|poetry) publish|twine upload|docker push|gh (pr merge|release create|repo delete)"
    r"|terraform (apply|destroy)|kubectl (apply|delete)"
)


@dataclass(frozen=True)
class Approvals(Check):
    """Asks before a call whose tool or command matches a glob in `ask`, or is risky and matches none in `allow`."""

    kind = "approvals"
    ask: Sequence[str] = ()
    allow: Sequence[str] = ()

    @property
    def points(self) -> Collection[Point]:
        return ["before_tool"]

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        return [Ask(reason) for reason in self._reasons(run, effect)]

    def _reasons(self, run: Run, effect: Effect) -> Iterator[str]:
        if _matches(effect.tool, self.ask):
            yield "this tool is listed under approvals"
        elif run.setup.tools[effect.tool].irreversible and not _matches(effect.tool, self.allow):
            yield "what this tool does can't be undone"
        if effect.network and not run.files.network:
            yield "it asks for the network"
        if effect.command:
            yield from self._command_reasons(run, effect.command)
        if effect.edit:
            with suppress(ToolError):
                if reason := run.files.why_protected(run.files.locate(effect.edit.path, write=True, approved=True)):
                    yield f"the file is protected ({reason})"

    def _command_reasons(self, run: Run, line: str) -> Iterator[str]:
        for command in parse(line).commands:
            if _matches(command.plain, self.ask) or _matches(" ".join(command.words), self.ask):
                yield f"`{command.plain}` is listed under approvals"
            elif _matches(command.plain, self.allow):
                continue
            elif IRREVERSIBLE.match(command.plain):
                yield f"`{command.plain}` can't be undone"
            elif precious := _destroyed(command, run.files.root):
                yield f"checkpoints hold no copy of {precious}"


def _matches(text: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(text, " ".join(pattern.split())) for pattern in globs)


def _destroyed(command: Command, root: Path) -> str | None:
    """A repository or a large file that this command would delete."""
    program, words, folders = command.program, command.words, command.folders
    operands = [word for word in command.operands if "\0" not in word]
    if program in ("rm", "mv") or (program == "find" and "-delete" in words):
        named = [word for word in operands if ".git" in PurePath(word).parts and not word.endswith(".lock")]
        if named and not (program == "find" and {"-not", "!", "-prune"} & set(words)):
            return named[0]
    if re.match(r"git clean(?!.* (-\w*n|--dry-run))", command.plain):
        operands = ["*"]
    elif program not in ("rm", "shred"):
        return None
    patterns = [os.path.join(folder, re.sub(r"^\$\{?PWD\}?", ".", word)) for word in operands for folder in folders]
    for name in (name for pattern in patterns for name in glob.glob(pattern, root_dir=root)):
        target = Path(os.path.normpath(root / name))
        if target.is_relative_to(root) and (found := _without_a_copy(target)):
            return os.path.relpath(found, root)
    return None


def _without_a_copy(path: Path) -> Path | None:
    if path.name == ".git":
        return path
    if path.is_symlink() or path.name in NOT_SOURCE or not os.access(path, os.R_OK):
        return None
    if path.is_dir():
        return next(filter(None, map(_without_a_copy, path.iterdir())), None)
    return path if path.stat().st_size > LARGEST_COPY else None
