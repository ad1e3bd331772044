"""Building the agent for a new run, or for one that is being resumed."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from sprag import models
from sprag.agent import Agent, default_layers
from sprag.core.errors import UsageError
from sprag.core.events import RunResumed, RunStarted
from sprag.core.history import Summary
from sprag.core.protocols import Journal, Model
from sprag.project.files import Project
from sprag.project.settings import HookTable, Settings
from sprag.workspace import Sandbox
from sprag.workspace.boundary import TierName


@dataclass(frozen=True)
class Options:
    """What the command line can override. A run stores these, filled in, and resumes with them."""

    model: str | None = None
    max_steps: int | None = None
    max_cost: float | None = None
    context_window: int | None = None
    without: Sequence[str] = ()

    def over(self, other: "Options") -> "Options":
        given = {name: value for name, value in asdict(self).items() if value is not None}
        given["without"] = tuple(dict.fromkeys([*other.without, *self.without]))
        return replace(other, **given)


def load_agent(
    project: Project | None = None,
    options: Options | None = None,
    *,
    model: Model | None = None,
    earlier_hooks: Sequence[HookTable] = (),
    **more: Any,
) -> Agent:
    """The agent that `sprag run` would use. `more` goes to `Agent`, for tools and instructions of your own."""
    project = project or Project.find()
    settings = project.settings
    options = _filled(options or Options(model=model.name if model else None), settings, model)
    tables = list({table.name: table for table in (*earlier_hooks, *settings.hooks)}.values())
    hooks = [table.hook(project.hook_folder) for table in tables]
    layers = default_layers(
        hooks=[hook for hook in hooks if hook.name not in options.without],
        descriptions={name: table.description for name, table in settings.tools.items()},
        max_steps=options.max_steps or settings.limits.max_steps,
        max_cost=options.max_cost or settings.limits.max_cost,
    )
    names = [*(layer.name for layer in layers), "sandbox", *(hook.name for hook in hooks)]
    if unknown := [name for name in options.without if name not in names]:
        raise UsageError(f"--without {unknown[0]}: nothing has that name. There are: {', '.join(names)}.")
    return Agent(
        model or connect(options, settings),
        workspace=project.workspace,
        project=project.root,
        layers=[layer for layer in layers if layer.name not in options.without],
        sandbox=sandbox_for(settings, options),
        settings={"options": asdict(options), "hooks": [table.model_dump() for table in tables]},
        **more,
    )


def agent_for_run(journal: Journal, run: Summary, options: Options | None = None) -> Agent:
    """The run's own model, limits and hooks. A hook that the user has mended since takes its new form."""
    openings = journal.read(run.id, only=[RunStarted, RunResumed])
    stored = [event.settings for event in openings if isinstance(event, RunStarted | RunResumed) and event.settings]
    if not stored or run.workspace is None:
        raise UsageError(f"A Python program started the run {run.id}, with its own tools. Resume it from there.")
    if not Path(run.workspace).is_dir():
        raise UsageError(f"The workspace of the run {run.id}, {run.workspace}, is gone.")
    return load_agent(
        Project(Path(run.project), Path(run.workspace)),
        (options or Options()).over(Options(**stored[-1]["options"])),
        earlier_hooks=[HookTable.model_validate(table) for table in stored[-1]["hooks"]],
        journal=journal,
    )


def _filled(options: Options, settings: Settings, model: Model | None) -> Options:
    name = model.name if model else options.model or os.environ.get("SPRAG_MODEL") or settings.model
    limits = settings.limits
    defaults = Options(None, limits.max_steps, limits.max_cost, limits.context_window)
    return replace(options.over(defaults), model=name or models.default_name())


def connect(options: Options, settings: Settings) -> models.Adapter:
    options = _filled(options, settings, None)
    model = models.connect(
        str(options.model),
        context_window=options.context_window,
        params=settings.request,
        silence=settings.limits.silence,
    )
    model.check()
    return model


def sandbox_for(settings: Settings, options: Options) -> Sandbox:
    tier = (
        "off" if "sandbox" in options.without else os.environ.get("SPRAG_SANDBOX", "").lower() or settings.sandbox.tier
    )
    if tier not in get_args(TierName):
        raise UsageError(f"SPRAG_SANDBOX is {tier!r}. Choose from: {', '.join(get_args(TierName))}.")
    return Sandbox(**settings.sandbox.model_dump(exclude={"tier"}), tier=cast(TierName, tier))
