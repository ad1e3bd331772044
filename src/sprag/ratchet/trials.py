"""One trial: a case run in a scratch copy, from its start or forked just before the mistake."""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from sprag import models
from sprag.agent import Agent
from sprag.checks.guard import Guard
from sprag.checks.hook import Hook, HookEvent
from sprag.core.events import Event, GuardFired, GuardPassed, HookRan, ModelCalled, PrefixStarted
from sprag.core.layer import Layer, NextModel
from sprag.core.messages import Message, Model, ModelError, Reply, Request, Usage, characters
from sprag.core.protocols import Journal
from sprag.core.run import Run
from sprag.errors import BudgetSpent, GaveUp, NotAnAnswer, RunError, RunStopped, SpragError
from sprag.layers.budget import MAX_COST, require_price
from sprag.project import Options, Project, load_agent
from sprag.project.loading import connect
from sprag.project.offline_hooks import run_hook
from sprag.ratchet.agent_trials import Program, play
from sprag.ratchet.cases import Case, Conversation, placed
from sprag.ratchet.trial_copy import HiddenRules, TrialCopy
from sprag.util.paths import child, is_dependency, remove_folder, run_folder
from sprag.util.text import clip, map_strings

NOBODY = "Nobody can answer here. Go on without it."
_PROMPT_TOKENS, _TOKENS_A_STEP, _OUTPUT_TOKENS = 1500, 800, 400


def trial_model(project: Project, name: str | None) -> Model:
    model = connect(Options(name), project.settings)
    model.sample()
    return model


def estimate(model: Model, trials: int, steps: int, messages: Sequence[Message] = ()) -> float | None:
    """The cost in dollars, if every trial took all its steps with nothing cached."""
    start = _PROMPT_TOKENS + sum(map(characters, messages)) // 4
    if not isinstance(model, models.Adapter):
        return None
    price = model.price(Usage(start + _TOKENS_A_STEP * (steps - 1) // 2, _OUTPUT_TOKENS))
    return None if price is None else price * steps * trials


@dataclass
class CostLimit:
    """One limit for all the trials of a command. `cost` is None once a price is unknown."""

    dollars: float
    spent: float = 0.0
    known: bool = True
    is_users_own: bool = False

    @classmethod
    def of(cls, project: Project, given: float | None, used: Sequence[Model]) -> Self:
        """The limit that was given, or else the project's. One that the user has set takes models with prices."""
        dollars = given or project.settings.limits.max_cost
        if dollars:
            for model in used:
                require_price(model)
        return cls(dollars or MAX_COST, is_users_own=bool(dollars))

    @property
    def reached(self) -> bool:
        return self.spent >= self.dollars

    @property
    def cost(self) -> float | None:
        return round(self.spent, 6) if self.known else None


@dataclass
class Trial:
    """What happened in one trial. `void` says why it shows nothing, if it doesn't.

    `refused_by` names the stop hook that refused its latest answer, if one did.
    """

    id: str
    status: str = ""
    void: str = ""
    steps: int = 0
    cost: float | None = 0.0
    errors: int = 0
    checked: bool | None = None
    said: str = ""
    refused_by: str = ""
    fired: Counter[str] = field(default_factory=Counter)
    in_scope: set[str] = field(default_factory=set)
    hooks: Counter[tuple[str, bool]] = field(default_factory=Counter)

    def note(self, event: Event) -> None:
        if isinstance(event, GuardFired):
            self.fired[event.rule] += 1
        elif isinstance(event, GuardPassed):
            self.in_scope.add(event.rule)
        elif isinstance(event, HookRan):
            self.hooks[event.name, event.outcome != "passed"] += 1
            if event.on == "before_stop" and event.outcome != "passed":
                self.refused_by = event.name
            elif event.name == self.refused_by:
                self.refused_by = ""
        elif isinstance(event, ModelCalled) and event.run == self.id:
            self.steps, self.errors = self.steps + 1, self.errors + bool(event.error)
            self.cost = None if self.cost is None or event.cost is None else self.cost + event.cost


@dataclass(frozen=True, eq=False)
class _TrialLimits(Layer):
    inherited = True
    limit: CostLimit
    trial: Trial
    until: str | None

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if self.limit.reached:
            self.trial.void = "the cost limit was reached"
        if self.limit.reached or self.trial.fired[self.until or ""]:
            raise BudgetSpent("The trial is over.", self.trial.id)
        reply = await next(run, request)
        self.limit.spent += reply.cost or 0
        self.limit.known &= reply.cost is not None
        return reply


@dataclass(frozen=True)
class Arm:
    """One set-up. `make_agent` replaces the project's agent, to put another harness through the same trials."""

    model: Model
    without: Sequence[str] = ()
    watched: Sequence[Guard] = ()
    hidden: HiddenRules = field(default_factory=HiddenRules)
    steps: int | None = None
    make_agent: Callable[[TrialCopy, Model, Journal, Layer], Agent] | None = None


@dataclass(frozen=True)
class TrialRunner:
    journal: Journal
    limit: CostLimit

    async def run(self, case: Case, template: TrialCopy, arm: Arm, *, fork: bool, until: str | None = None) -> Trial:
        """Run one trial. With `until`, it ends as soon as that rule's guard fires, and no check is run."""
        if self.limit.is_users_own:
            require_price(arm.model)
        trial = Trial(f"trial-{secrets.token_hex(6)}")
        with template.duplicate() as copy:
            try:
                if isinstance(arm.model, Program):
                    await self._in_program(arm.model, case, copy, arm, trial)
                else:
                    agent = self._agent(copy, arm, _TrialLimits(self.limit, trial, until))
                    await (self._fork if fork else self._from_start)(agent, case, copy, arm, trial)
                    trial.status = "completed"
            except RunError as error:
                trial.status, trial.said = error.status, str(error)
                _void_if_not_the_models_doing(trial, error)
            finally:
                remove_folder(run_folder(trial.id))
            if case.table.check and until is None and not trial.void:
                await _check(case, copy, trial)
        return trial

    async def _in_program(self, program: Program, case: Case, copy: TrialCopy, arm: Arm, trial: Trial) -> None:
        task = arm.hidden.scrub("\n\n".join(placed([case.table.task, *case.table.then], copy.workspace)))
        played = await play(
            program, copy, task, arm.watched, arm.steps, max(0.01, self.limit.dollars - self.limit.spent)
        )
        self.limit.spent += played.ending.cost or 0
        self.limit.known &= played.ending.cost is not None
        if played.ending.trouble and not (played.has_worked or self.limit.reached):
            raise SpragError(f"The trials can't go on. {program.agent.title} says: {clip(played.ending.trouble, 500)}")
        trial.status = "completed" if played.ending.completed else "stopped"
        trial.void = clip(played.ending.trouble, 300)
        trial.said, trial.steps, trial.cost = played.said, played.steps, played.ending.cost
        trial.in_scope.update(played.fired)
        trial.fired.update(id for id, has_fired in played.fired.items() if has_fired)

    def _agent(self, copy: TrialCopy, arm: Arm, limits: Layer) -> Agent:
        if arm.make_agent:
            return arm.make_agent(copy, arm.model, self.journal, limits)
        options = Options(max_steps=arm.steps, without=arm.without)
        more: dict[str, Any] = {"journal": self.journal, "person": lambda asked: NOBODY}
        return load_agent(
            copy.project, options, model=arm.model, watched=arm.watched, last=[limits], sandbox=copy.sandbox, **more
        )

    async def _from_start(self, agent: Agent, case: Case, copy: TrialCopy, arm: Arm, trial: Trial) -> None:
        task, *more = map_strings(placed([case.table.task, *case.table.then], copy.workspace), arm.hidden.scrub)
        trial.said = str((await agent.run(task, id=trial.id, on_event=trial.note)).output)
        for message in more:
            trial.said = str((await agent.resume(trial.id, message.strip() or "Go on.", on_event=trial.note)).output)

    async def _fork(self, agent: Agent, case: Case, copy: TrialCopy, arm: Arm, trial: Trial) -> None:
        conversation = case.part(Conversation, copy.workspace)
        assert conversation
        scrubbed = map_strings(conversation.model_dump(), lambda text: arm.hidden.scrub(text) or (text and "(nothing)"))
        with self.journal.claim(trial.id) as owner:
            run = Run(trial.id, self.journal, owner)
            run.record(agent.opening(case.table.task))
            # With no model named, the loop goes on to fix a prefix of its own over these messages.
            messages = tuple(Conversation.model_validate(scrubbed).messages)
            run.record(PrefixStarted(cause="fork", model="", system="", tools=(), messages=messages))
        await agent.resume(trial.id, on_event=trial.note)


def _void_if_not_the_models_doing(trial: Trial, error: RunError) -> None:
    if isinstance(error, ModelError) and error.kind in ("auth", "quota", "not_found"):
        raise SpragError(f"The trials can't go on. {error}") from None
    if not isinstance(error, RunStopped | NotAnAnswer | GaveUp):
        trial.void = trial.void or clip(str(error), 300)


async def _check(case: Case, copy: TrialCopy, trial: Trial) -> None:
    """Run the case's check. The files of `checks/` arrive only now, out of the agent's reach."""
    copy.files.overlay(copy.workspace, child(case.folder, "checks"))
    event = HookEvent("before_stop", trial.id, answer=trial.said if trial.status == "completed" else "")
    output = await run_hook(
        copy.project, Hook("check", event.on, case.table.check), event, copy.workspace, copy.sandbox
    )
    if output.exit_code in (126, 127) and _lacks_a_tool(output.text):
        trial.void = f"its check can't start: {clip(output.text.strip(), 200)}"
    else:
        trial.checked = output.exit_code == 0


def _lacks_a_tool(output: str) -> bool:
    """Whether what didn't start is a program of the machine or a dependency, and not one that the agent was to make."""
    names = re.findall(r"^bash: line \d+: ([^:\n]+): ", output, re.MULTILINE)
    return any("/" not in name or name.startswith("/") or is_dependency(name) for name in names)
