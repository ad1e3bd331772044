"""`Agent`, and the one list of default layers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sprag import models
from sprag.core.answers import output_instructions
from sprag.core.errors import UsageError
from sprag.core.events import Event, RunResumed, RunStarted
from sprag.core.hook import Hook
from sprag.core.layer import Layer, Setup
from sprag.core.paths import project_root
from sprag.core.protocols import Journal, Model
from sprag.core.run import Listener, Run
from sprag.core.runner import Result, carry_out, checked_id, checked_message
from sprag.core.tool import Tool
from sprag.journal import SqliteJournal
from sprag.layers.budget import MAX_COST, MAX_STEPS, Budget
from sprag.layers.circles import Circles
from sprag.layers.descriptions import Descriptions
from sprag.layers.feedback import Feedback
from sprag.layers.hooks import Hooks
from sprag.layers.memory import Memory
from sprag.layers.retry import Retry
from sprag.tools import BUILT_IN, INSTRUCTIONS
from sprag.workspace import Sandbox, open_workspace


def default_layers(
    *,
    hooks: Sequence[Hook] = (),
    descriptions: Mapping[str, str] | None = None,
    max_steps: int = MAX_STEPS,
    max_cost: float = MAX_COST,
) -> list[Layer]:
    """Outermost first. Delete a line, and that behaviour is gone."""
    return [
        Memory(),
        Descriptions(descriptions or {}),
        Hooks(hooks),
        Feedback(),
        Circles(),
        Retry(),
        Budget(max_steps, max_cost),  # inside Retry, so that each attempt counts
    ]


class Agent:
    """A model with tools, in layers. It holds settings only, so one agent can serve many runs at once.

    With a `workspace` it also gets the sandboxed file and shell tools. Its Python `tools` run in this process,
    outside the sandbox. `layers` replaces the default list, and `without` drops layers or hooks from it by name.
    """

    def __init__(
        self,
        model: str | Model,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        instructions: str = "",
        workspace: str | Path | None = None,
        layers: Sequence[Layer] | None = None,
        output_type: Any = None,
        max_steps: int | None = None,
        max_cost: float | None = None,
        journal: Journal | str | Path | None = None,
        hooks: Sequence[Hook] = (),
        without: Sequence[str] = (),
        sandbox: Sandbox | None = None,
        project: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.workspace = None if workspace is None else Path(workspace).expanduser().resolve()
        if self.workspace and not self.workspace.is_dir():
            raise UsageError(f"The workspace {self.workspace} is not a folder.")
        self.project = Path(project).resolve() if project else project_root(self.workspace or Path.cwd())
        self.sandbox = sandbox or Sandbox()
        self.settings = None if settings is None else dict(settings)
        self._journal = journal
        output = None if output_type in (None, str) else TypeAdapter(output_type)
        self.setup = Setup(
            models.connect(model) if isinstance(model, str) else model,
            (
                INSTRUCTIONS.format(root=self.workspace) if self.workspace else "",
                instructions,
                output_instructions(output) if output else "",
            ),
            _by_name([*(BUILT_IN if self.workspace else ()), *tools]),
            _choose_layers(layers, hooks, without, max_steps=max_steps, max_cost=max_cost),
            output,
        )

    @cached_property
    def journal(self) -> Journal:
        given = self._journal
        return SqliteJournal(given) if given is None or isinstance(given, str | Path) else given

    async def run(self, task: str, *, id: str | None = None, on_event: Listener | None = None) -> Result:
        """Return a completed run, or raise a `RunError`. With an `id`, calling again never does the work twice."""
        opening = RunStarted(
            task=checked_message(task),
            project=str(self.project),
            workspace=str(self.workspace) if self.workspace else None,
            settings=self.settings,
        )
        return await self._carry_out(checked_id(id), opening, on_event)

    async def resume(self, run_id: str, message: str | None = None, *, on_event: Listener | None = None) -> Result:
        """Continue a run from wherever it ended, with a further message if one is given."""
        if self.journal.summary(run_id) is None:
            raise UsageError(f"There is no run {run_id!r} in the journal.")
        opening = RunResumed(message=None if message is None else checked_message(message), settings=self.settings)
        return await self._carry_out(run_id, opening, on_event)

    async def stream(self, task: str, *, id: str | None = None) -> AsyncIterator[Event]:
        """Yield the run's events as they happen, then raise as `run` would. Leaving early cancels the run."""
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        running = asyncio.create_task(self.run(task, id=id, on_event=events.put_nowait))
        running.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            await running
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    def run_sync(self, task: str, **options: Any) -> Result:
        return _block_on(partial(self.run, task, **options))

    def resume_sync(self, run_id: str, message: str | None = None, **options: Any) -> Result:
        return _block_on(partial(self.resume, run_id, message, **options))

    async def _carry_out(self, run_id: str, opening: RunStarted | RunResumed, listener: Listener | None) -> Result:
        if isinstance(self.setup.model, models.Adapter):
            self.setup.model.check()
        with ExitStack() as held:
            run = Run(run_id, self.journal, held.enter_context(self.journal.claim(run_id)), listener)
            if run.summary.workspace not in (None, str(self.workspace)):
                raise UsageError(f"The run {run_id} belongs to the workspace {run.summary.workspace}.")
            if self.workspace:
                workspace = held.enter_context(open_workspace(self.workspace, self.project, self.sandbox, run_id))
                run.workspace = workspace
            return await carry_out(run, self.setup, opening)


def _block_on(start: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise UsageError("An event loop is already running here, as in a notebook. Use `await agent.run(...)`.")
    return asyncio.run(start())


def _by_name(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for given in tools:
        tool = given if isinstance(given, Tool) else Tool.from_function(given)
        if named.setdefault(tool.name, tool) is not tool:
            raise UsageError(f"Two tools are named {tool.name}. Rename one with @tool(name=...).")
    return named


def _choose_layers(
    given: Sequence[Layer] | None, hooks: Sequence[Hook], without: Sequence[str], **limits: Any
) -> tuple[Layer, ...]:
    limits = {name: value for name, value in limits.items() if value is not None}
    kept_hooks = [hook for hook in hooks if hook.name not in without]
    if given is None:
        layers = default_layers(hooks=kept_hooks, **limits)
    else:
        # Hooks and limits that were asked for by name are never dropped for want of their layer.
        budgets = [layer for layer in given if isinstance(layer, Budget) and limits]
        layers = [*([Hooks(kept_hooks)] if kept_hooks else []), *(layer for layer in given if layer not in budgets)]
        layers += [Budget(**{**(vars(budgets[0]) if budgets else {}), **limits})] if limits else []
    names = [*(layer.name for layer in layers), *(hook.name for hook in hooks)]
    if unknown := [name for name in without if name not in names]:
        raise UsageError(f"There is no layer or hook named {unknown[0]!r}. There are: {', '.join(names)}.")
    return tuple(layer for layer in layers if layer.name not in without)
