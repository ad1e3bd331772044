"""A hook: a check that runs at a fixed point, as a sandboxed command or as a Python function."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, cast, get_args

from sprag.core.calls import is_read_only
from sprag.core.errors import RunError, UsageError
from sprag.core.events import GuardFired, GuardPassed, HookRan
from sprag.core.guard import Guard
from sprag.core.messages import Call
from sprag.core.paths import DEPENDENCY_FOLDERS, matcher
from sprag.core.protocols import Output
from sprag.core.run import Run
from sprag.core.scripts import scripts
from sprag.core.text import clip
from sprag.core.tool import call_function
from sprag.core.watching import watching

Point = Literal["before_tool", "after_tool", "after_edit", "before_commit", "before_stop"]
Outcome = Literal["passed", "failed", "broke"]

FAILED = 'The hook "{name}" failed:\n{output}'
BROKE = (
    'The hook "{name}" broke, which counts as failing:\n{output}\n'
    "To mend it, the user must correct its command or raise its timeout, or resume with `--without {name}`."
)
BLOCKED = "The call did not run. {reports}"
NOT_FINISHED = "You have not finished. {reports}\nFix the cause, then give your answer again."
MAX_OUTPUT = 16_000
# From here on, exit codes are the shell's own: not executable, not found, or killed by a signal.
_FIRST_SHELL_CODE = 126
_CRASH_SITE = re.compile(r"""(?:^  File|can't open file|Cannot find module) ["']([^"']+)""", re.MULTILINE)


@dataclass(frozen=True)
class HookEvent:
    """What a hook is given; a command gets it as JSON on stdin. `files` are relative to where the hook runs."""

    on: Point
    run: str
    tool: str | None = None
    input: dict[str, Any] = field(default_factory=dict)
    result: str | None = None
    files: Sequence[str] = ()
    answer: str | None = None


@dataclass(frozen=True)
class Hook:
    """`run` is a command that passes by exiting with a code in `ok`, or a function of a `HookEvent`.

    A function passes by returning None or True, and fails by returning False or the text for the model.
    `protects` names the files that the agent may not change; by default they are the scripts that the command runs.
    With `rollback`, the changes of a call that fails the hook are taken back.
    """

    name: str
    on: Point
    run: str | Callable[[HookEvent], Any]
    files: str | Sequence[str] | None = None
    tool: str | Sequence[str] | None = None
    ok: Sequence[int] = (0,)
    timeout: float = 300
    protects: Sequence[str] | None = None
    rollback: bool = False
    folder: Path | None = None
    guard: Guard | None = None
    watched: bool = False

    def __post_init__(self) -> None:
        if self.on not in get_args(Point):
            raise UsageError(f"The hook {self.name} is on {self.on!r}. Choose from: {', '.join(get_args(Point))}.")
        if self.rollback and self.on not in ("after_edit", "after_tool"):
            raise UsageError(f"The hook {self.name} is on {self.on}, where there is no edit to roll back.")
        matcher(self.files or ())

    @classmethod
    def for_guard(cls, guard: Guard, folder: Path | None, *, watched: bool = False) -> "Hook":
        """A `run` guard is a hook whose failures are the firings of a rule."""
        on = cast(Point, guard.on)
        rollback = on in ("after_edit", "after_tool")
        return cls(
            guard.id, on, str(guard.run), guard.files, rollback=rollback, folder=folder, guard=guard, watched=watched
        )

    async def check(self, run: Run, event: HookEvent, call: Call | None) -> HookRan:
        """Run the hook and record how it went."""
        began = time.monotonic()
        try:
            outcome, output = await (
                self._command(run, event, call) if isinstance(self.run, str) else self._function(event)
            )
        except RunError:
            raise
        except TimeoutError:
            outcome, output = "broke", f"It timed out after {self.timeout:g} s."
        except (Exception, SystemExit) as error:
            outcome, output = "broke", f"It raised {type(error).__name__}: {error}"
        ran = HookRan(
            name=self.name,
            on=self.on,
            outcome=outcome,
            output="" if outcome == "passed" else clip(run.mask(output), MAX_OUTPUT),
            call_id=call.id if call else None,
            seconds=round(time.monotonic() - began, 3),
        )
        if self.guard:
            return self._as_firing(run, ran, call)
        run.record(ran)
        return ran

    def _as_firing(self, run: Run, ran: HookRan, call: Call | None) -> HookRan:
        assert self.guard
        if ran.outcome == "broke":
            run.record(ran)
        elif ran.outcome == "failed":
            action = "watched" if self.watched else "put back" if self.rollback else "blocked"
            run.top.record(GuardFired.at(run, call, self.name, ran.output, action))
        elif self.watched:
            run.top.record(GuardPassed(rule=self.name))
        output = f"{self.guard.message}\n{ran.output}".strip()
        return ran.model_copy(update={"outcome": "passed"} if self.watched else {"output": output})

    async def _function(self, event: HookEvent) -> tuple[Outcome, str]:
        assert callable(self.run)
        verdict = await asyncio.wait_for(call_function(self.run, event), self.timeout)
        if verdict is None or verdict is True or verdict == "":
            return "passed", ""
        return "failed", "It gave no reason." if verdict is False else str(verdict)

    async def _command(self, run: Run, event: HookEvent, call: Call | None) -> tuple[Outcome, str]:
        assert isinstance(self.run, str)
        folder = run.folder(self.folder)
        present = [f"./{name}" for name in event.files if (folder / name).is_file()]
        if event.on == "after_edit" and not present and "$@" in self.run:
            return "passed", ""
        stdin = json.dumps(asdict(event))
        output = await run_check(run, call, self.run, timeout=self.timeout, args=present, stdin=stdin, folder=folder)
        if output.exit_code in self.ok:
            return "passed", ""
        text = "\n".join([output.text or f"It printed nothing (exit code {output.exit_code}).", *output.notes])
        return ("broke" if self.is_broken(output) else "failed"), text

    def is_broken(self, output: Output) -> bool:
        """Whether the command gave no verdict: it timed out, was killed, is missing, or its own script crashed."""
        if output.exit_code is None or output.exit_code >= _FIRST_SHELL_CODE:
            return True
        places = _CRASH_SITE.findall(output.text)
        own = [Path(script).name for script in scripts(str(self.run))]
        return bool(places) and Path(places[-1]).name in own and "AssertionError" not in output.text


async def run_check(run: Run, call: Call | None, command: str, **options: Any) -> Output:
    """Run a hook's command. What it changes, as a formatter does, counts as the run's work."""
    # Beside read-only calls other checks may be running, so none of them may write.
    if run.read_only or (call is not None and is_read_only(run, call)):
        return await run.files.run(command, read_only=True, **options)
    async with watching(run, call, "hook"):
        return await run.files.run(command, **options)


def protect_scripts(run: Run, hook: str, names: Iterable[str], folder: Path) -> None:
    for name in names:
        # A virtualenv's programs are the project's tools, and the agent may have to install them.
        if set(name.split("/")).isdisjoint(DEPENDENCY_FOLDERS):
            run.files.protect(folder / name, f"{hook} runs it")


def report(failures: Iterable[HookRan]) -> str:
    texts = [
        (FAILED if ran.outcome == "failed" else BROKE).format(name=ran.name, output=ran.output) for ran in failures
    ]
    return "\n".join(texts)
