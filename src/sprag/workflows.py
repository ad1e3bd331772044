"""Workflows: agents in sequence, side by side, in branches and in loops, as ordinary async Python.

After a crash the function runs again from the top, and whatever had finished is read from the journal.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, get_type_hints, overload

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from sprag.agent import Agent
from sprag.checks.people import ask
from sprag.core.events import Event, PrefixStarted, RunEnded, StepFinished, StepStarted
from sprag.core.layer import Layer, NextRun
from sprag.core.messages import Call, Reply, Request
from sprag.core.run import Run, Setup, View
from sprag.core.runner import start_child
from sprag.core.tool import call_function
from sprag.errors import RunError, RunFailed, UsageError
from sprag.layers.budget import Budget
from sprag.media import Content

MAX_STEPS = 500

Script = Callable[["Flow", str], Awaitable[Any]]


class StepFailed(RunFailed):
    """A named step raised. A workflow may catch this; if it doesn't, resuming tries the step again."""


class _Steps(View):
    sees = (StepStarted, StepFinished, RunEnded)

    def __init__(self) -> None:
        self.started: dict[str, int] = {}
        self.finished: dict[str, StepFinished] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, StepStarted):
            self.started[event.name] = event.seq
        elif isinstance(event, StepFinished):
            self.started.pop(event.name, None)
            self.finished[event.name] = event
        elif isinstance(event, RunEnded) and event.status == "failed":
            # The failure that ended the workflow is forgotten, so that resuming tries again, or asks to.
            for name, end in list(self.finished.items()):
                if end.error and end.error in event.reason:
                    del self.finished[name]
                    if end.may_have_acted:
                        self.started[name] = end.seq


class Flow:
    """Runs a workflow's agents and steps. A name that comes up again, as in a loop, is numbered in order."""

    def __init__(self, run: Run) -> None:
        self.id = run.id
        self.context = run.context
        self._run = run
        self._names: Counter[str] = Counter()
        self._tasks: list[asyncio.Task[Any]] = []
        self._writing = asyncio.Lock()

    def run(self, name: str, agent: Agent, task: str, *, read_only: bool = False) -> Coroutine[Any, Any, Any]:
        """Run an agent under the workflow's budget, and give its output.

        In a workflow with a workspace, only `read_only` agents work side by side; the others take turns.
        """
        return self._tracked(self._run_agent(self._unique(name), agent, task, read_only))

    def step(
        self, name: str, function: Callable[..., Any], *args: Any, repeatable: bool = False
    ) -> Coroutine[Any, Any, Any]:
        """Call a function once, and give its result, which must fit in JSON.

        If a crash interrupts it, a person is asked before it runs again, unless it is `repeatable`.
        """
        return self._tracked(self._run_step(self._unique(name), function, args, repeatable))

    def _unique(self, name: str) -> str:
        if not re.fullmatch(r"[\w-]{1,60}", name, re.ASCII):
            raise UsageError(f"A name in a workflow is 1 to 60 letters, digits, _ or -, and {name!r} is not.")
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}.{self._names[name]}"

    async def _tracked(self, work: Coroutine[Any, Any, Any]) -> Any:
        self._tasks.append(task := asyncio.create_task(work))
        return await task

    async def _run_agent(self, name: str, agent: Agent, task: str, read_only: bool) -> Any:
        async with self._writing if self._run.workspace and agent.workspace and not read_only else nullcontext():
            return await start_child(self._run, name, agent.setup_under(self._run), task, read_only=read_only)

    async def _run_step(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], repeatable: bool) -> Any:
        run, steps = self._run, self._run.view(_Steps)
        if name in steps.started and not repeatable:
            why = "it has no stored result, but may have had its effect already. Approve to run it again"
            answer = await ask(run, Call(name, name), "approval", why, call_key=f"{run.id}~{steps.started[name]}")
            if not answer.approved:
                run.record(StepFinished(name=name, error=f"The step {name} was not run again.", may_have_acted=True))
        if name not in steps.finished:
            run.record(StepStarted(name=name), durable=True)
            await run.saved()
            run.record(await _outcome(run, name, function, args))
        # The first time too, the result comes from the journal, so that a replay can't differ.
        if (end := steps.finished[name]).error:
            raise StepFailed(end.error)
        return _returns(function).validate_python(end.output, strict=False)

    async def close(self, *, cancel: bool) -> None:
        """Wait for the branches. When one halts the workflow, what is under way in the others still finishes."""
        while running := [task for task in self._tasks if not task.done()]:
            if cancel:
                for task in running:
                    task.cancel()
            await asyncio.gather(*running, return_exceptions=True)


async def _outcome(run: Run, name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> StepFinished:
    try:
        value = await call_function(function, *args)
    except Exception as error:
        return StepFinished(name=name, error=run.mask(f"The step {name} raised {type(error).__name__}: {error}"))
    try:
        return StepFinished(name=name, output=to_jsonable_python(value))
    except ValueError:
        problem = f"The step {name} ran, but its result, a {type(value).__name__}, can't be stored as JSON."
        return StepFinished(name=name, error=problem, may_have_acted=True)


def _returns(function: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(getattr(function, "func", function)).get("return", Any))


@dataclass(frozen=True)
class _Scripted(Layer):
    """Runs a workflow's function in place of the loop."""

    script: Script

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if not run.history.model:
            run.record(PrefixStarted(cause="start", model=setup.model.name, system="", tools=()))
        flow, cancelled = Flow(run), False
        try:
            return await self.script(flow, run.summary.task)
        except BaseExceptionGroup as group:
            halts = group.subgroup(RunError)
            raise (halts.exceptions[0] if halts else group) from None
        except asyncio.CancelledError:
            cancelled = True
            raise
        finally:
            await flow.close(cancel=cancelled)


@dataclass(frozen=True)
class _NoModel:
    name: str
    keys = ()
    context_window = cheaper = None

    async def window(self) -> None:
        return None

    async def reply(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        raise RunFailed("A workflow has no model of its own.")


class Workflow(Agent):
    """An async function that is run, resumed and served as an agent is. It takes the options of `Agent`."""

    def __init__(
        self, script: Script, *, max_steps: int = MAX_STEPS, max_cost: float | None = None, **options: Any
    ) -> None:
        name = getattr(script, "__name__", "workflow")
        super().__init__(
            _NoModel(f"workflow:{name}"),
            layers=[_Scripted(script), Budget(max_steps, max_cost)],
            output_type=get_type_hints(script).get("return", Any),
            **{"name": name, "description": (script.__doc__ or "").strip(), **options},
        )

    async def resume(self, run_id: str, message: Content | None = None, **options: Any) -> Any:
        if message and (found := self.journal.summary(run_id)) and found.status != "waiting":
            raise UsageError("A workflow takes a message only as the answer to a question.")
        return await super().resume(run_id, message, **options)


@overload
def workflow(script: Script, /) -> Workflow: ...
@overload
def workflow(**options: Any) -> Callable[[Script], Workflow]: ...
def workflow(script: Script | None = None, /, **options: Any) -> Any:
    """Make a workflow of an async function of a `Flow` and the task."""
    return Workflow(script) if script else lambda function: Workflow(function, **options)
