"""Approvals: asking a person before listed commands and tools, the network, and changes to protected files."""

import asyncio
import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from sprag.checks.check import Ask, Check, Fail, Permit, Point, Rewrite, Verdict
from sprag.checks.outside import RUNS_OUTSIDE, is_a_push, may_start, plain_command
from sprag.checks.people import Questions
from sprag.checks.permits import as_permit, is_remembered, restore
from sprag.core.effects import Effect
from sprag.core.run import Run
from sprag.errors import ToolError
from sprag.shell.files import written_files
from sprag.shell.line import Command, parse
from sprag.util.paths import NOT_SOURCE, inside
from sprag.util.text import some
from sprag.workspace.boundary import ASKED_PATHS, DESTROY, IF_APPROVED, MAY_ASK, NETWORK, OUTSIDE
from sprag.workspace.checkpoints import repository_of, store_of
from sprag.workspace.commands import shell_of
from sprag.workspace.tree import LARGEST_COPY

NO_JOB_OUTSIDE = "A job can't run outside the sandbox. Call again without `background`."
NOT_OUTSIDE = "No command can leave the sandbox in this run. Tell the user what they should run."
_ONLY_READING = {"ls", "cat", "head", "tail", "wc", "grep", "rg", "du", "stat", "file", "cmp", "diff", "echo", "git"}


@dataclass(frozen=True)
class Approvals(Check):
    """Asks before a call whose tool or command matches a glob in `ask`, or is risky and matches none in `allow`."""

    kind = "approvals"
    ask: Sequence[str] = ()
    allow: Sequence[str] = ()

    @property
    def points(self) -> Collection[Point]:
        return ["rewrite", "before_tool"]

    async def prepare(self, run: Run) -> None:
        if run.workspace and not run.parent:
            restore(run, run.view(Questions).answered)

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        if point == "rewrite":
            must_leave = "push" in effect.command and await asyncio.to_thread(self._must_push_outside, run, effect)
            return [Rewrite(effect.input | {"outside": True})] if must_leave else []
        verdicts: list[Verdict] = [Ask(reason) for reason in self._reasons(run, effect)]
        if effect.command:
            verdicts += await asyncio.to_thread(lambda: self._judge_command(run, effect) + _judge_widening(run, effect))
            verdicts.append(Permit((MAY_ASK,)))
        return verdicts

    def _must_push_outside(self, run: Run, effect: Effect) -> bool:
        """Whether a push would take one approval to fail in the sandbox, and another to work outside it."""
        if effect.outside or effect.network or run.read_only or not is_a_push(effect.command):
            return False
        shell, repository = shell_of(run), repository_of(run)
        if not shell.sandbox.outside or any(_matches(it.plain, self.allow) for it in parse(effect.command).commands):
            return False
        places = [
            *repository.ask("remote", "-v").split()[1::3],
            *(word for it in parse(effect.command).commands for word in it.operands[1:2]),
        ]
        writable = store_of(run).boundary.writable
        return not any(
            os.path.isdir(it := run.files.root / place) and inside(it.resolve(), writable) for place in places
        )

    def _reasons(self, run: Run, effect: Effect) -> Iterator[str]:
        if _matches(effect.tool, self.ask):
            yield "this tool is listed under approvals"
        elif run.setup.tools[effect.tool].irreversible and not _matches(effect.tool, self.allow):
            yield "what this tool does can't be undone"
        if effect.edit:
            with suppress(ToolError):
                real = run.files.locate(effect.edit.path, write=True, call=IF_APPROVED)
                if reason := run.files.why_protected(real):
                    yield f"the file is protected ({reason})"

    def _judge_command(self, run: Run, effect: Effect) -> list[Verdict]:
        verdicts: list[Verdict] = []
        is_allowed = False
        for command in parse(effect.command).commands:
            if any(_matches(text, self.ask) for text in (*command.readings, " ".join(command.words))):
                permits = (DESTROY,) if command.is_irreversible else ()
                verdicts.append(Ask(f"`{command.plain}` is listed under approvals", permits))
            elif _matches(command.plain, self.allow):
                is_allowed = True
            elif command.is_irreversible:
                verdicts.append(Ask(f"`{command.plain}` can't be undone", (DESTROY,)))
            elif precious := _destroyed(command, run.files.root):
                verdicts.append(Ask(f"checkpoints hold no copy of {precious}", (DESTROY,)))
        if stopped := _stopped_before(run, effect):
            verdicts.append(Ask(stopped, (DESTROY, ASKED_PATHS)))
        elif not shell_of(run).tracks_writes and not (verdicts or is_allowed):
            verdicts += [Ask(f"checkpoints hold no copy of {it}", (DESTROY,)) for it in _named(effect, run.files.root)]
        return [*verdicts, Permit((DESTROY,))] if is_allowed else verdicts


def _judge_widening(run: Run, effect: Effect) -> list[Verdict]:
    """Ask before a command gets the whole network, or leaves the sandbox."""
    if not (effect.outside or effect.network):
        return []
    sandbox, command = shell_of(run).sandbox, plain_command(effect.command)
    if effect.outside and (run.read_only or not sandbox.outside):
        return [Fail(NOT_OUTSIDE)]
    if effect.outside and effect.input.get("background"):
        return [Fail(NO_JOB_OUTSIDE)]
    if effect.outside:
        others = may_start(effect.command, run.files.root)
        kind, reason = OUTSIDE, RUNS_OUTSIDE + (f", and may also start {some(others)}" if others else "")
        command = None if others else command
    elif not sandbox.network:
        kind, reason = NETWORK, "it asks for the network"
    else:
        return []
    permit = as_permit(kind, command) if command and not command.is_irreversible else ""
    return [Permit((kind,))] if permit and is_remembered(run, permit) else [Ask(reason, (kind,), permit)]


def _matches(text: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(text, " ".join(pattern.split())) for pattern in globs)


def _stopped_before(run: Run, effect: Effect) -> str:
    """Why the sandbox stopped this same command in the reply before, if it did."""
    same = [result for call, result in run.history.latest_answers if run.effect_of(call).command == effect.command]
    return same[-1].needs_approval if same else ""


def _named(effect: Effect, root: Path) -> list[str]:
    """With no tracker to stop it in time: a large file or git's own, that a command names and may well change."""
    line = parse(effect.command)
    names = [name for name, _, _ in written_files(effect.command)]
    for command in (command for command in line.commands if command.program not in _ONLY_READING):
        sweeps = command.program == "find" and not {"-delete", "-exec", "-execdir"}.isdisjoint(command.words)
        words = [word.rpartition("=")[2] for word in command.words[1:]] if command.program != "find" or sweeps else []
        for name in (os.path.join(folder, word) for word in words for folder in command.folders if word):
            names += [name] if sweeps or ".git" in PurePath(name).parts or not os.path.isdir(root / name) else []
    paths = [root / name for pattern in names if "\0" not in pattern for name in glob.glob(pattern, root_dir=root)]
    inner = (Path(os.path.normpath(path)) for path in paths)
    found = (it if ".git" in it.parts else _without_a_copy(it) for it in inner if it.is_relative_to(root))
    return [os.path.relpath(path, root) for path in found if path][:1]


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
