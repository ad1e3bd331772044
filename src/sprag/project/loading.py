"""Building the agent for a new run, or for one that is being resumed."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from sprag import models
from sprag.agent import Agent, default_layers, leave_out
from sprag.checks.approval import Approvals
from sprag.checks.guard import Guard
from sprag.checks.guard_check import GuardCheck
from sprag.core.events import RunResumed, RunStarted
from sprag.core.history import Summary
from sprag.core.layer import Layer
from sprag.core.messages import Model
from sprag.core.protocols import Journal
from sprag.errors import UsageError
from sprag.layers.budget import MAX_COST, require_price
from sprag.layers.mcp import McpServer
from sprag.layers.memory import Memory
from sprag.project.files import Project
from sprag.project.kept_settings import BeforeGit, KeptSettings
from sprag.project.settings import HookTable, Settings
from sprag.workspace import Sandbox
from sprag.workspace.boundary import TierName
from sprag.workspace.dependencies import Lendable


@dataclass(frozen=True)
class Options:
    """What the command line can override. A run stores these, filled in, and resumes with them."""

    model: str | None = None
    max_steps: int | None = None
    max_cost: float | None = None
    context_window: int | None = None
    without: Sequence[str] = ()
    branch: str | None = None
    effort: models.Effort | None = None
    attempts: int | None = None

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
    watched: Sequence[Guard] = (),
    last: Sequence[Layer] = (),
    sandbox: Sandbox | None = None,
    mcp: Sequence[McpServer] = (),
    **more: Any,
) -> Agent:
    """The agent that `sprag run` would use. `more` goes to `Agent`, for tools and instructions of your own.

    The guards in `watched` only record what they see, whether or not their rules are left out.
    The layers in `last` go innermost.
    """
    project = project or Project.find()
    settings = project.settings
    options = _filled(options or Options(model=model.name if model else None), settings, model)
    tables = list({table.name: table for table in (*earlier_hooks, *settings.hooks)}.values())
    name = settings.summary_model
    summariser = models.connect(name, price=settings.price_of(name)) if name else None
    stand_ins = [] if model else settings.fallback
    layers = default_layers(
        hooks=[table.hook(_from_workspace(project, project.hook_folder)) for table in tables],
        guards=_guards(project, watched),
        memory=Memory(options.without),
        claude=project.claude,
        mcp=list({it.name: it for it in (*(project.mcp.servers if project.trusted else ()), *mcp)}.values()),
        approvals=Approvals(settings.approvals.ask, settings.approvals.allow),
        summariser=summariser,
        fallback=[models.connect(it, price=settings.price_of(it), effort=options.effort) for it in stand_ins],
        descriptions={name: table.description for name, table in settings.tools.items()},
        max_steps=options.max_steps or settings.limits.max_steps,
        max_cost=options.max_cost or settings.limits.max_cost,
    )
    layers = leave_out(layers, options.without, others=["sandbox", *(rule.id for rule in project.rules)])
    more.setdefault("attempts", options.attempts or 1)
    return Agent(
        model or connect(options, settings),
        workspace=project.moved(project.workspace),
        project=project.moved(project.root),
        layers=[*layers, *last],
        sandbox=sandbox or sandbox_for(project, options),
        settings={
            "project": str(project.root),
            "workspace": str(project.workspace),
            "options": asdict(options),
            "hooks": [table.model_dump() for table in tables],
            "limit_is_own": options.max_cost is not None,
        },
        **more,
    )


@dataclass(frozen=True)
class RunSettings:
    """What a run resumes with: its own model, limits and hooks. A hook that has been mended takes its new form."""

    project: Project
    options: Options
    hooks: Sequence[HookTable] = ()

    @classmethod
    def of(cls, journal: Journal, run: Summary, overrides: Options | None = None) -> "RunSettings":
        openings = journal.read(run.id, only=[RunStarted, RunResumed])
        found = [event.settings for event in openings if isinstance(event, RunStarted | RunResumed) and event.settings]
        if run.parent:
            raise UsageError(f"{run.id} is a subagent's run. Resume {run.parent}, and it goes on too.")
        if not found:
            raise UsageError(f"A server or a Python program started the run {run.id}. Resume it from there.")
        project = Project(Path(found[-1]["project"]), Path(found[-1]["workspace"]))
        if not project.workspace.is_dir():
            raise UsageError(f"The workspace of the run {run.id}, {project.workspace}, is gone.")
        stored = Options(**found[-1]["options"])
        if stored.max_cost == MAX_COST and not found[-1].get("limit_is_own"):
            stored = replace(stored, max_cost=None)  # Release 0.1.0 stored the default as if it had been given.
        options = (overrides or Options()).over(stored)
        hooks = [HookTable.model_validate(table) for table in found[-1]["hooks"]]
        return cls(project, options, hooks).afresh(journal, run.id)

    def afresh(self, journal: Journal, run_id: str) -> "RunSettings":
        """The same, with the project's files to be read again, less what the run's own git commands did to them."""
        disk = BeforeGit(journal, run_id)
        return replace(self, project=Project(self.project.root, self.project.workspace, disk=disk))

    def agent(self, **more: Any) -> Agent:
        notices = [KeptSettings(disk)] if isinstance(disk := self.project.disk, BeforeGit) else []
        return load_agent(self.project, self.options, earlier_hooks=self.hooks, last=notices, **more)


def _from_workspace(project: Project, folder: Path) -> Path:
    """The folder as a relative path, which still holds when the agent is moved to a copy of the project."""
    return Path(os.path.relpath(folder, project.moved(project.workspace)))


def _guards(project: Project, watched: Sequence[Guard]) -> list[GuardCheck]:
    base = None
    if project.workspace.is_relative_to(project.base):
        base = _from_workspace(project, project.moved(project.base))
    ids = [guard.id for guard in watched]
    active = [rule.guard for rule in project.rules if rule.guard and rule.id not in ids]
    return [GuardCheck(guard, base, watched=guard.id in ids) for guard in (*watched, *active)]


def _filled(options: Options, settings: Settings, model: Model | None) -> Options:
    name = model.name if model else options.model or os.environ.get("SPRAG_MODEL") or settings.model
    limits = settings.limits
    defaults = Options(None, limits.max_steps, limits.max_cost, limits.context_window, effort=settings.effort)
    return replace(options.over(defaults), model=name or models.default_name())


def connect(options: Options, settings: Settings) -> models.Adapter:
    options = _filled(options, settings, None)
    window, silence, price = options.context_window, settings.limits.silence, settings.price_of(str(options.model))
    model = models.connect(
        str(options.model),
        context_window=window,
        params=settings.request,
        silence=silence,
        price=price,
        effort=options.effort,
    )
    model.check()
    if options.max_cost is not None:
        require_price(model)
    return model


def sandbox_for(project: Project, options: Options) -> Sandbox:
    settings = project.settings
    tier = (
        "off" if "sandbox" in options.without else os.environ.get("SPRAG_SANDBOX", "").lower() or settings.sandbox.tier
    )
    if tier not in get_args(TierName):
        raise UsageError(f"SPRAG_SANDBOX is {tier!r}. Choose from: {', '.join(get_args(TierName))}.")
    fields = settings.sandbox.model_dump(exclude={"tier"})
    if project.checkout and options.branch:
        fields["original"] = project.root
        fields["read"] += [project.root / name for name in Lendable(project.root).installed()]
    return Sandbox(**fields, tier=cast(TierName, tier), variables=project.claude.env)
