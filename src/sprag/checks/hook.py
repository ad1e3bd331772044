"""A hook: a check that runs at a fixed point, as a sandboxed command or as a Python function."""

import asyncio
import json
import os
import re
import shlex
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self, cast, get_args

from sprag.checks.check import Check, Fail, HookPoint, Point, Verdict
from sprag.checks.foresight import rebased
from sprag.checks.guard import Guard
from sprag.checks.layer import recorded
from sprag.checks.permits import in_words
from sprag.core.effects import Effect
from sprag.core.events import HookRan
from sprag.core.messages import Call
from sprag.core.protocols import Output, Workspace
from sprag.core.run import Run
from sprag.core.tool import call_function
from sprag.errors import RunError, UsageError
from sprag.shell.files import scripts
from sprag.util.functions import takes
from sprag.util.paths import is_dependency, matcher
from sprag.util.text import clip
from sprag.workspace.commits import git_before

Outcome = Literal["passed", "failed", "broke"]

FAILED = 'The hook "{name}" failed:\n{output}'
BROKE = (
    'The hook "{name}" broke, which counts as failing:\n{output}\n'
    "To mend it, the user must correct its command or raise its timeout, or resume with `--without {name}`."
)
LACKED = "The sandbox kept the hook from {what}. Run its command with run_bash, and the user will be asked."
MAX_OUTPUT = 16_000
# From here on, exit codes are the shell's own: not executable, not found, or killed by a signal.
_FIRST_SHELL_CODE = 126
_CRASH_SITE = re.compile(r"""(?:^  File|can't open file|Cannot find module) ["']([^"']+)""", re.MULTILINE)


@dataclass(frozen=True)
class HookEvent:
    """What a hook is given; a command gets it as JSON on stdin. `files` are relative to where the hook runs.

    At a commit, `git` is a program that shows the commit as staged and not yet made. A command has it on its PATH.
    """

    on: HookPoint
    run: str
    tool: str | None = None
    input: dict[str, Any] = field(default_factory=dict)
    result: str | None = None
    files: Sequence[str] = ()
    answer: str | None = None
    git: str = "git"


@dataclass(frozen=True)
class Hook(Check):
    """A check of the user's. `run` is a command that passes with a code in `ok`, or a function of a `HookEvent`.

    A function that has a second parameter gets the `Run` too. It passes by returning None or True, and fails by
    returning False or the text for the model.
    `protects` names the files that the agent may not change; by default they are the scripts that the command runs.
    With `rollback`, the changes of a call that fails the hook are taken back.
    """

    kind = "hooks"
    name: str
    on: HookPoint
    run: str | Callable[[HookEvent], Any] | Callable[[HookEvent, Run], Any]
    files: str | Sequence[str] | None = None
    tool: str | Sequence[str] | None = None
    ok: Sequence[int] = (0,)
    timeout: float = 300
    protects: Sequence[str] | None = None
    rollback: bool = False
    folder: Path | None = None
    most_refusals: int = 5

    def __post_init__(self) -> None:
        if self.on not in get_args(HookPoint):
            raise UsageError(f"The hook {self.name} is on {self.on!r}. Choose from: {', '.join(get_args(HookPoint))}.")
        if self.rollback and self.on not in ("after_edit", "after_tool"):
            raise UsageError(f"The hook {self.name} is on {self.on}, where there is no edit to roll back.")
        matcher(self.files or ())

    @classmethod
    def for_guard(cls, guard: Guard, folder: Path | None = None) -> Self:
        """The hook that runs a `run` guard's command."""
        on = cast(HookPoint, guard.on)
        return cls(
            guard.id, on, str(guard.run), guard.files, rollback=on in ("after_edit", "after_tool"), folder=folder
        )

    @property
    def points(self) -> Collection[Point]:
        return (self.on,)

    @property
    def can_wait(self) -> bool:
        return self.on == "after_edit" and not self.rollback

    def names(self) -> list[str]:
        return [self.kind, self.name]

    async def prepare(self, run: Run) -> None:
        if run.workspace:
            names = scripts(self.run) if self.protects is None and isinstance(self.run, str) else self.protects or ()
            who = f'the hook "{self.name}" (unless the user sets its `protects`)'
            protect_scripts(run, who, names, run.folder(self.folder))
        elif isinstance(self.run, str):
            raise UsageError(f"The hook {self.name} is a command, so the agent needs a workspace to run it in.")

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        if (ran := await self.try_on(run, effect)) is None:
            return []
        run.record(ran)
        return [] if ran.outcome == "passed" else [Fail(report(self.name, ran.outcome, ran.output), self.rollback)]

    def event_for(self, run_id: str, effect: Effect) -> HookEvent | None:
        """What the hook is given, with the files that concern it; or None if the effect doesn't."""
        tools = [self.tool] if isinstance(self.tool, str) else self.tool
        if tools and effect.tool and not any(fnmatchcase(effect.tool, glob) for glob in tools):
            return None
        files = list(matcher(self.files).match_files(effect.paths) if self.files else effect.paths)
        if not files and (self.on == "after_edit" or (self.files and self.on != "before_stop")):
            return None
        result = effect.result.text if effect.result else None
        return HookEvent(self.on, run_id, effect.tool or None, effect.input, result, files, effect.answer)

    async def try_on(self, run: Run, effect: Effect) -> HookRan | None:
        """Run the hook, if the effect concerns it."""
        if (event := self.event_for(run.id, rebased(effect, prefix_of(run, self.folder)))) is None:
            return None
        if event.result:
            event = replace(event, result=run.mask(event.result))
        began = time.monotonic()
        try:
            if effect.commits:
                event = replace(event, git=f"{await git_before(effect.commits, run.files)}/git")
            outcome, output = await (
                self._call(run, event) if callable(self.run) else self._start(run, event, effect.call)
            )
        except RunError:
            raise
        except TimeoutError:
            outcome, output = "broke", f"It timed out after {self.timeout:g} s."
        except (Exception, SystemExit) as error:
            outcome, output = "broke", f"It raised {type(error).__name__}: {error}"
        return hook_ran(run, effect.call, self.name, self.on, outcome, output, began)

    async def _call(self, run: Run, event: HookEvent) -> tuple[Outcome, str]:
        assert callable(self.run)
        given = [event, run] if takes(self.run, 2) else [event]
        verdict = await asyncio.wait_for(call_function(self.run, *given), self.timeout)
        if verdict is None or verdict is True or verdict == "":
            return "passed", ""
        return "failed", "It gave no reason." if verdict is False else str(verdict)

    async def _start(self, run: Run, event: HookEvent, call: Call | None) -> tuple[Outcome, str]:
        async with hook_access(run, call) as read_only:
            return self.outcome(await self.run_command(run.files, event, run.folder(self.folder), read_only=read_only))

    async def run_command(self, workspace: Workspace, event: HookEvent, folder: Path, *, read_only: bool) -> Output:
        """Run the hook's command, with the event on stdin and the files that exist as its arguments."""
        assert isinstance(self.run, str)
        present = [f"./{name}" for name in event.files if (folder / name).is_file()]
        if event.on == "after_edit" and event.files and not present and "$@" in self.run:
            return Output(self.ok[0], "")
        stdin = json.dumps(asdict(event))
        path = f"PATH={shlex.quote(folder_of_git)}:$PATH; " if (folder_of_git := os.path.dirname(event.git)) else ""
        return await workspace.run(
            path + self.run, timeout=self.timeout, args=present, stdin=stdin, folder=folder, read_only=read_only
        )

    def outcome(self, output: Output) -> tuple[Outcome, str]:
        if output.exit_code in self.ok:
            return "passed", ""
        text = "\n".join([output.text or f"It printed nothing (exit code {output.exit_code}).", *output.notes])
        text += f"\n{LACKED.format(what=in_words(output.wanted))}" if output.wanted else ""
        return ("broke" if self._is_broken(output) else "failed"), text

    def _is_broken(self, output: Output) -> bool:
        """Whether the command gave no verdict: it timed out, was killed, is missing, or its own script crashed."""
        if output.exit_code is None or output.exit_code >= _FIRST_SHELL_CODE:
            return True
        places = _CRASH_SITE.findall(output.text)
        own = [Path(script).name for script in scripts(str(self.run))]
        return bool(places) and Path(places[-1]).name in own and "AssertionError" not in output.text


@asynccontextmanager
async def hook_access(run: Run, call: Call | None) -> AsyncIterator[bool]:
    """Say whether a hook's command must be read-only. If not, what it changes counts as the run's work."""
    # Beside read-only calls other checks may be running, so none of them may write.
    if run.read_only or (call is not None and run.is_read_only(call)):
        yield True
    else:
        async with recorded(run, call, "hook"):
            yield False


def prefix_of(run: Run, folder: Path | None) -> str:
    """The path down to the workspace from a check's folder, which is given relative to the workspace."""
    return os.path.relpath(run.files.root, run.folder(folder)) if folder and folder.parts and run.workspace else "."


def protect_scripts(run: Run, runner: str, names: Iterable[str], folder: Path) -> None:
    for name in names:
        # A virtualenv's programs are the project's tools, and the agent may have to install them.
        if not is_dependency(name):
            run.files.protect(folder / name, f"{runner} runs it")


def hook_ran(run: Run, call: Call | None, name: str, on: str, outcome: Outcome, output: str, began: float) -> HookRan:
    output, seconds = clip(run.mask(output), MAX_OUTPUT), round(time.monotonic() - began, 3)
    return HookRan(name=name, on=on, outcome=outcome, output=output, call_id=call.id if call else None, seconds=seconds)


def report(name: str, outcome: Outcome, output: str) -> str:
    """What the model is told of a hook that didn't pass."""
    return (FAILED if outcome == "failed" else BROKE).format(name=name, output=output)
