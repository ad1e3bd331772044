"""A hook: a check that runs at a fixed point, as a sandboxed command or as a Python function."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from sprag.core.commands import scripts
from sprag.core.errors import UsageError
from sprag.core.events import HookRan
from sprag.core.paths import matcher
from sprag.core.protocols import Output
from sprag.core.run import Run
from sprag.core.text import clip
from sprag.core.tool import call_function

Point = Literal["before_tool", "after_tool", "after_edit", "before_stop"]
Outcome = Literal["passed", "failed", "broke"]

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
    """

    name: str
    on: Point
    run: str | Callable[[HookEvent], Any]
    files: str | Sequence[str] | None = None
    tool: str | Sequence[str] | None = None
    ok: Sequence[int] = (0,)
    timeout: float = 300
    protects: Sequence[str] | None = None
    folder: Path | None = None

    def __post_init__(self) -> None:
        if self.on not in get_args(Point):
            raise UsageError(f"The hook {self.name} is on {self.on!r}. Choose from: {', '.join(get_args(Point))}.")
        matcher(self.files or ())

    async def check(self, run: Run, event: HookEvent, call_id: str | None) -> HookRan:
        """Run the hook and record how it went."""
        began = time.monotonic()
        try:
            outcome, output = await (self._command(run, event) if isinstance(self.run, str) else self._function(event))
        except TimeoutError:
            outcome, output = "broke", f"It timed out after {self.timeout:g} s."
        except (Exception, SystemExit) as error:
            outcome, output = "broke", f"It raised {type(error).__name__}: {error}"
        ran = HookRan(
            name=self.name,
            on=self.on,
            outcome=outcome,
            output="" if outcome == "passed" else clip(run.mask(output), MAX_OUTPUT),
            call_id=call_id,
            seconds=round(time.monotonic() - began, 3),
        )
        run.record(ran)
        return ran

    async def _function(self, event: HookEvent) -> tuple[Outcome, str]:
        assert callable(self.run)
        verdict = await asyncio.wait_for(call_function(self.run, event), self.timeout)
        if verdict is None or verdict is True or verdict == "":
            return "passed", ""
        return "failed", "It gave no reason." if verdict is False else str(verdict)

    async def _command(self, run: Run, event: HookEvent) -> tuple[Outcome, str]:
        assert isinstance(self.run, str)
        folder = self.folder or run.files.root
        present = [f"./{name}" for name in event.files if (folder / name).is_file()]
        if event.on == "after_edit" and not present and "$@" in self.run:
            return "passed", ""
        output = await run.files.run(
            self.run, timeout=self.timeout, args=present, stdin=json.dumps(asdict(event)), folder=folder
        )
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
