"""Asks a person before what can't be taken back: listed commands and tools, the network, and protected files."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from sprag.core.commands import plain_commands, with_folders
from sprag.core.effects import FILE_TOOLS
from sprag.core.errors import ToolError
from sprag.core.files import LARGEST_COPY
from sprag.core.layer import Layer, NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.people import ask, denial, with_answer
from sprag.core.run import Run

# Undo restores files. It can't restore git's history, or anything that has left the machine.
IRREVERSIBLE = re.compile(
    r"git (push|rebase|prune|filter-branch|filter-repo|stash (drop|clear)|reflog (expire|delete)|worktree remove)( |$)"
    r"|git reset( .*)? --hard|git gc .*--prune|git (branch|tag|update-ref)( .*)? (-\w*[dDfM]\w*|--delete|--force)( |$)"
    r"|git (checkout( .*)? -B|switch( .*)? -C)"
    r"|git clean(?!.* (-\w*n|--dry-run))( .*)? -\w*([xX]|ff)"
    r"|(npm|pnpm|yarn|cargo|uv|poetry) publish|twine upload|docker push|gh (pr merge|release create|repo delete)"
    r"|terraform (apply|destroy)|kubectl (apply|delete)"
)
_REBUILDABLE = {"node_modules", ".venv", "venv", "target", "build", "dist", "__pycache__"}


@dataclass(frozen=True)
class Approvals(Layer):
    """`ask` and `allow` hold globs for tool names and for each command of a shell line. `allow` lifts a default."""

    inherited = True
    ask: Sequence[str] = ()
    allow: Sequence[str] = ()

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        reasons = list(dict.fromkeys(self._reasons(run, call)))
        if not reasons:
            return await next(run, call)
        answer = await ask(run, call, "approval", ", and ".join(reasons))
        if not answer.approved:
            return denial(answer)
        return with_answer(await next(run, replace(call, approved=True)), answer)

    def _reasons(self, run: Run, call: Call) -> Iterator[str]:
        if _matches(call.name, self.ask):
            yield "this tool is listed under approvals"
        elif run.setup.tools[call.name].irreversible and not _matches(call.name, self.allow):
            yield "what this tool does can't be undone"
        if run.workspace and call.name == "run_bash":
            yield from self._command_reasons(run, call)
        elif run.workspace and call.name in FILE_TOOLS:
            try:
                reason = run.workspace.why_protected(
                    run.workspace.locate(call.input["path"], write=True, approved=True)
                )
            except ToolError:
                return
            if reason:
                yield f"the file is protected ({reason})"

    def _command_reasons(self, run: Run, call: Call) -> Iterator[str]:
        line = call.input["command"]
        if call.input.get("network") and not run.files.network:
            yield "it asks for the network"
        for command, (words, folders) in zip(plain_commands(line), with_folders(line), strict=True):
            if _matches(command, self.ask) or _matches(" ".join(words), self.ask):
                yield f"`{command}` is listed under approvals"
            elif _matches(command, self.allow):
                continue
            elif IRREVERSIBLE.match(command):
                yield f"`{command}` can't be undone"
            elif precious := _destroyed(command, words, folders, run.files.root):
                yield f"checkpoints hold no copy of {precious}"


def _matches(text: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(text, " ".join(pattern.split())) for pattern in globs)


def _destroyed(command: str, words: Sequence[str], folders: Sequence[str], root: Path) -> str | None:
    """A repository or a large file that this command would delete."""
    program = PurePath(words[0]).name
    operands = [word for word in words[1:] if not word.startswith("-") and "\0" not in word]
    if program in ("rm", "mv") or (program == "find" and "-delete" in words):
        named = [word for word in operands if ".git" in PurePath(word).parts and not word.endswith(".lock")]
        if named and not (program == "find" and {"-not", "!", "-prune"} & set(words)):
            return named[0]
    if re.match(r"git clean(?!.* (-\w*n|--dry-run))", command):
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
    if path.is_symlink() or path.name in _REBUILDABLE or not os.access(path, os.R_OK):
        return None
    if path.is_dir():
        return next(filter(None, map(_without_a_copy, path.iterdir())), None)
    return path if path.stat().st_size > LARGEST_COPY else None
