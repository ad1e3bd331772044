"""`Agent`, and the one list of default layers."""

import copy
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self

from pydantic import TypeAdapter
from typing_extensions import TypeForm, TypeVar

from sprag import models
from sprag.checks.approval import Approvals
from sprag.checks.claude.hooks import ClaudeHooks
from sprag.checks.claude.permissions import ClaudePermissions
from sprag.checks.claude.settings import ClaudeSettings
from sprag.checks.guard import Guard
from sprag.checks.guard_check import GuardCheck
from sprag.checks.hook import Hook
from sprag.checks.layer import Checks
from sprag.checks.people import resumption
from sprag.core.effects import Effect
from sprag.core.events import Event, RunResumed, RunStarted, Scope
from sprag.core.layer import Layer, inheriting
from sprag.core.messages import Call, Model, Part
from sprag.core.protocols import Journal
from sprag.core.run import Listener, Person, Run, Setup
from sprag.core.runner import Output, Result, checked_id, checked_message, execute, run_child
from sprag.core.tool import Tool
from sprag.errors import UsageError
from sprag.journal import SqlJournal, open_journal
from sprag.layers.ask_user import AskUser
from sprag.layers.attachments import Attachments
from sprag.layers.attempts import Attempts
from sprag.layers.budget import MAX_STEPS, Budget, is_spent
from sprag.layers.circles import Circles
from sprag.layers.compaction import Compaction
from sprag.layers.delegate import Delegate
from sprag.layers.descriptions import Descriptions
from sprag.layers.fallback import Fallback
from sprag.layers.feedback import Feedback
from sprag.layers.giving_up import GivingUp
from sprag.layers.handoffs import Handoffs
from sprag.layers.hints import Hints
from sprag.layers.inbox import Inbox
from sprag.layers.instructions import Instructions, Writer
from sprag.layers.jobs import Jobs
from sprag.layers.mcp import Mcp, McpServer
from sprag.layers.memory import Memory
from sprag.layers.offload import Offload
from sprag.layers.orientation import Orientation
from sprag.layers.planning import Planning
from sprag.layers.retry import Retry
from sprag.layers.skills import Skills
from sprag.layers.todo import Todo
from sprag.layers.tracing import Tracing
from sprag.media import Content, read_content
from sprag.tools.files import edit_file, read_file, write_file
from sprag.tools.shell import run_bash
from sprag.util.awaiting import block_on, streamed
from sprag.util.paths import project_root
from sprag.workspace import Sandbox, open_workspace
from sprag.workspace.checkpoints import close_checkpoint
from sprag.workspace.jobs import running_jobs, stop_jobs

if TYPE_CHECKING:
    from sprag.chat import Chat

BUILT_IN = (run_bash, read_file, write_file, edit_file)
INSTRUCTIONS = """You are a software agent. You work on the user's project, in the current folder, by calling tools.
The user may be editing it too: keep their changes. Commit or push only when asked to.
Check your work by running it, and report only what tool results have shown you."""
NOT_SETTINGS = (
    "settings= is for Sprag's own commands. Give the depth of reasoning as effort=, the answer's form as output_type=, "
    "and any other field of a request as Agent(sprag.models.connect(NAME, params={...}))."
)
Answer = TypeVar("Answer", default=str)


def default_layers(
    *,
    hooks: Sequence[Hook] = (),
    guards: Sequence[Guard | GuardCheck | Callable[[Effect], Any]] = (),
    memory: Memory | None = None,
    claude: ClaudeSettings | None = None,
    approvals: Approvals | None = None,
    mcp: Sequence[McpServer] = (),
    summariser: Model | None = None,
    fallback: Sequence[Model] = (),
    descriptions: Mapping[str, str] | None = None,
    max_steps: int = MAX_STEPS,
    max_cost: float | None = None,
) -> list[Layer]:
    """The layers of every agent, outermost first. Delete a line, and that behaviour is gone."""
    claude_hooks = [ClaudeHooks(claude)] if claude and (claude.hooks or claude.unsupported) else []
    permissions = [ClaudePermissions(claude.permissions)] if claude and claude.permissions else []
    return [
        Tracing(),
        memory or Memory(),
        Orientation(),
        Planning(),
        Skills(),
        Mcp(mcp),
        Delegate(),
        AskUser(),
        Jobs(),
        Todo(),
        Descriptions(descriptions or {}),
        Circles(),
        Attachments(),
        Compaction(summariser=summariser),
        GivingUp(),
        Offload(),
        Checks([*permissions, *claude_hooks, *map(_as_check, guards), *hooks, approvals or Approvals()]),
        Feedback(),
        Hints(),
        Retry(),
        Fallback(fallback),
        Budget(max_steps, max_cost),  # inside Compaction and Retry, so that their calls count
    ]


def leave_out(layers: Sequence[Layer], names: Collection[str], *, others: Iterable[str] = ()) -> list[Layer]:
    """The layers without those named, or their parts that are. `others` are further names that are no mistake."""
    known = dict.fromkeys([*(name for layer in layers for name in layer.names()), *others])
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"--without {unknown[0]}: nothing has that name. There are: {', '.join(known)}.")
    return [rest for layer in layers if (rest := layer.without(names))]


class Agent(Generic[Output]):
    """A model with tools, in layers. It holds settings only, so one agent can serve many runs at once.

    With a `workspace` it also gets the sandboxed file and shell tools. Its Python `tools` run in this process,
    outside the sandbox. `layers` replaces the default list, and `without` drops layers or checks from it by name.
    `fallback` models take over, in order, from one that is out of service. `instructions` can be a function of the run.
    With several `attempts`, a failed one is undone, and the model starts again.
    `name` and `description` are how other agents know this one, as one of their `tools` or `handoffs`.
    """

    def __init__(
        self: "Agent[Answer]",
        model: str | Model,
        *,
        tools: Iterable["Tool | Agent | Callable[..., Any]"] = (),
        instructions: str | Writer = "",
        workspace: str | Path | None = None,
        layers: Sequence[Layer] | None = None,
        output_type: TypeForm[Answer] = str,  # type: ignore[assignment]
        fallback: str | Model | Sequence[str | Model] = (),
        effort: models.Effort | None = None,
        max_steps: int | None = None,
        max_cost: float | None = None,
        attempts: int = 1,
        journal: Journal | str | Path | None = None,
        hooks: Sequence[Hook] = (),
        guards: Sequence[Guard | Callable[[Effect], Any]] = (),
        approvals: Sequence[str] = (),
        person: Person | None = None,
        mcp: Sequence[McpServer] = (),
        name: str = "",
        description: str = "",
        handoffs: Iterable["Agent"] = (),
        without: Sequence[str] = (),
        sandbox: Sandbox | None = None,
        project: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(model, list | tuple):
            raise UsageError("`model` is one model. Give the others as fallback=[...].")
        if settings and "options" not in settings:
            raise UsageError(NOT_SETTINGS)
        if not (isinstance(attempts, int) and attempts >= 1):
            raise UsageError(f"attempts must be a whole number above zero, not {attempts!r}.")
        self.attempts = attempts
        self.workspace = None if workspace is None else Path(workspace).expanduser().resolve()
        if self.workspace and not self.workspace.is_dir():
            raise UsageError(f"The workspace {self.workspace} is not a folder.")
        self.project = Path(project).resolve() if project else project_root(self.workspace or Path.cwd())
        self.sandbox = sandbox or Sandbox()
        self.settings = None if settings is None else dict(settings)
        self.person = person
        text = instructions if isinstance(instructions, str) else ""
        self.description = description or text.strip().partition("\n\n")[0]
        self.handoffs = list(handoffs)
        self._journal = journal
        output = None if output_type in (None, str) else TypeAdapter(output_type)
        checks = {"hooks": hooks, "guards": guards, "approvals": Approvals(approvals) if approvals else None}
        others = [fallback] if isinstance(fallback, str) or not isinstance(fallback, Sequence) else fallback
        stand_ins = [_connected(it, effort) for it in others]
        chosen = _choose_layers(layers, mcp=mcp, fallback=stand_ins, max_steps=max_steps, max_cost=max_cost, **checks)
        if callable(instructions):
            chosen.insert(0, Instructions(instructions))
        self.setup = Setup(
            _connected(model, effort),
            (INSTRUCTIONS if self.workspace else "", text),
            _by_name([*(BUILT_IN if self.workspace else ()), *tools]),
            tuple(leave_out(chosen, without)),
            output,
            name,
        )
        can_undo = any(isinstance(layer, Checks) and layer.checkpoints for layer in self.setup.layers)
        if attempts > 1 and self.workspace and not can_undo:
            raise UsageError("A failed attempt can't be undone without checkpoints. Keep them, or make one attempt.")

    @cached_property
    def journal(self) -> Journal:
        given = self._journal
        return open_journal(given) if given is None or isinstance(given, str | Path) else given

    async def run(
        self,
        task: Content,
        *,
        id: str | None = None,
        context: Any = None,
        plan: bool = False,
        on_event: Listener | None = None,
    ) -> Result[Output]:
        """Return a completed run, or raise a `RunError`. With an `id`, calling again never does the work twice.

        The task is text, or a list of texts and the paths of files to attach. Tools, hooks and instructions get
        `context` as `run.context`. With `plan`, nothing can be written.
        """
        opening, id = self.opening(*read_content(self.journal, task), plan=plan, context=context), checked_id(id)
        with self.journal.claim(id) as owner, self.attached(Run(id, self.journal, owner, on_event), context) as run:
            return await self.work_on(run, opening)

    async def resume(
        self,
        run_id: str,
        message: Content | None = None,
        *,
        approve: bool | None = None,
        scope: Scope = "run",
        context: Any = None,
        on_event: Listener | None = None,
    ) -> Result[Output]:
        """Continue a run from wherever it ended. If it waits for a person, `approve` or the `message` answers.

        `scope` says how long a yes holds. Approving a run that has made a plan carries that out.
        """
        if self.journal.summary(run_id) is None:
            raise UsageError(f"There is no run {run_id!r} in the journal.")
        text, attached = (None, ()) if message is None else read_content(self.journal, message)
        with (
            self.journal.claim(run_id) as owner,
            self.attached(Run(run_id, self.journal, owner, on_event), context) as run,
        ):
            resumed = resumption(run, text, attached, approve=approve, scope=scope)
            return await self.work_on(run, resumed.model_copy(update={"settings": self.settings}))

    def stream(self, task: Content, *, id: str | None = None, context: Any = None) -> AsyncGenerator[Event, None]:
        """Yield the run's events as they happen, then raise as `run` would. Leaving early cancels the run."""
        return streamed(lambda listen: self.run(task, id=id, context=context, on_event=listen))

    def session(self, id: str | None = None, *, context: Any = None) -> "Chat[Output]":
        """A chat with this agent: a new one, or the one with this id, if there is one."""
        from sprag.chat import Chat

        if not isinstance(self.journal, SqlJournal):
            raise UsageError("A session needs a SQLite or PostgreSQL journal. With this one, use `run` and `resume`.")
        return Chat(self.journal, checked_id(id), lambda: self, context=context)

    def run_sync(self, task: Content, **options: Any) -> Result[Output]:
        return block_on(partial(self.run, task, **options))

    def resume_sync(self, run_id: str, message: Content | None = None, **options: Any) -> Result[Output]:
        return block_on(partial(self.resume, run_id, message, **options))

    def as_tool(self, name: str = "", description: str = "", *, read_only: bool = False) -> Tool:
        """A tool that runs this agent with a fresh context, under its caller's budget, hooks and sandbox."""

        async def run_agent(run: Run, call: Call, task: str) -> str:
            return await run_child(run, call, self.setup_under(run), task, read_only=read_only)

        if not (name or self.setup.name):
            raise UsageError("An agent needs a name= before it can be another's tool.")
        if not (description or self.description):
            raise UsageError("An agent needs a description= before it can be another's tool.")
        run_agent.__doc__ = description or self.description
        tool = Tool.from_function(run_agent, name=name or self.setup.name, read_only=read_only)
        return replace(tool, resumable=True, obeys_read_only=True)

    def at(self, workspace: Path, project: Path, sandbox: Sandbox) -> Self:
        """The same agent, in a copy of its project."""
        moved = copy.copy(self)
        moved.workspace, moved.project, moved.sandbox = workspace, project, sandbox
        return moved

    def opening(
        self, task: str, attached: tuple[Part, ...] = (), *, plan: bool = False, context: Any = None
    ) -> RunStarted:
        return RunStarted(
            task=checked_message(task),
            attached=attached,
            plan=plan,
            context="" if context is None else type(context).__name__,
            project=(self.settings or {}).get("project", str(self.project)),
            workspace=str(self.workspace) if self.workspace else None,
            settings=self.settings,
        )

    @contextmanager
    def attached(self, run: Run, context: Any = None, keeper: ExitStack | None = None) -> Iterator[Run]:
        """Give a run this agent's set-up and person, and its workspace, open. A `keeper` keeps that open for longer."""
        self._check_models()
        if context is None and run.seq and (kind := run.events(RunStarted)[0].context):
            raise UsageError(
                f"The run {run.id} had a {kind} as its context, which is never stored. Pass context= again."
            )
        if run.summary.workspace not in (None, str(self.workspace)):
            raise UsageError(f"The run {run.id} belongs to the workspace {run.summary.workspace}.")
        run.setup, run.person, run.context = self.setup, self.person, context
        with ExitStack() as held:
            if self.workspace and run.workspace is None:
                workspace = (keeper or held).enter_context(
                    open_workspace(self.workspace, self.project, self.sandbox, run.id)
                )
                workspace.shell.prepare()
                run.workspace = workspace
            yield run

    def _check_models(self) -> None:
        """Refuse now a model that could only fail later, so that a fallback isn't found wanting in an outage."""
        layers = self.setup.layers
        for model in [
            self.setup.model,
            *(it for layer in layers if isinstance(layer, Fallback) for it in layer.models),
        ]:
            if isinstance(model, models.Adapter):
                model.check()
            for budget in (layer for layer in layers if isinstance(layer, Budget)):
                budget.check(model)

    async def work_on(self, run: Run, opening: RunStarted | RunResumed) -> Result:
        """Take an attached run as far as it goes. Its jobs end with it, unless it is a conversation."""
        if run.workspace:
            await close_checkpoint(run)
        setup = self.setup_under(None)
        outer: list[Layer] = [Inbox(run.journal)] if isinstance(run.journal, SqlJournal) else []
        outer += [Attempts(self.attempts, is_spent)] if self.attempts > 1 else []
        try:
            return await execute(run, replace(setup, layers=(*outer, *setup.layers)), opening)
        finally:
            if not run.attended:
                await stop_jobs(running_jobs(run))

    def setup_under(self, parent: Run | None) -> Setup:
        """What a run of this agent works with: its handoffs too, and the checks of the run that starts it, if any."""
        layers = (Handoffs(self), *self.setup.layers) if self.handoffs else self.setup.layers
        if parent and self.attempts > 1:
            raise UsageError("An agent that another starts can't undo its work alone. Give attempts= to the top one.")
        if parent and self.workspace and parent.workspace is None:
            raise UsageError(
                "This agent works on files, so the agent or workflow that starts it needs a workspace too."
            )
        return replace(self.setup, layers=inheriting(layers, parent.setup.layers) if parent else layers)


def _as_check(given: Guard | GuardCheck | Callable[[Effect], Any]) -> GuardCheck:
    if callable(given):
        given = Guard(given.__name__, (given.__doc__ or "").strip(), check=given)
    return GuardCheck(given) if isinstance(given, Guard) else given


def _connected(model: str | Model, effort: models.Effort | None) -> Model:
    connected = models.connect(model) if isinstance(model, str) else model
    return connected.with_effort(effort) if effort and isinstance(connected, models.Adapter) else connected


def _by_name(tools: Iterable[Tool | Agent | Callable[..., Any]]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for given in tools:
        tool = given.as_tool() if isinstance(given, Agent) else given
        tool = tool if isinstance(tool, Tool) else Tool.from_function(tool)
        if tool.is_unbound:
            raise UsageError(f"The tool {tool.name} is a method. Take it from an object, and not from its class.")
        if named.setdefault(tool.name, tool) is not tool:
            raise UsageError(f"Two tools are named {tool.name}. Rename one with @tool(name=...).")
    return named


def _choose_layers(given: Sequence[Layer] | None, **settings: Any) -> list[Layer]:
    settings = {name: value for name, value in settings.items() if value not in (None, (), [])}
    if given is None:
        return default_layers(**settings)
    if others := settings.keys() - {"max_steps", "max_cost"}:
        raise UsageError(f"With layers=, pass {others.pop()} to default_layers() or to its layer instead.")
    if not settings:
        return list(given)
    # A limit that was asked for is never dropped for want of its layer.
    budget = next((layer for layer in given if isinstance(layer, Budget)), Budget())
    return [*(layer for layer in given if layer is not budget), replace(budget, **settings)]
