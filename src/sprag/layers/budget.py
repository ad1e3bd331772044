"""Stops a run that has used its steps or its dollars. Each turn gets the whole allowance, but steering adds none."""

from dataclasses import dataclass
from typing import Literal

from sprag.core.events import Event, ModelCalled, RunResumed
from sprag.core.layer import Layer, NextModel, owner
from sprag.core.messages import Model, Reply, Request
from sprag.core.run import Run, View
from sprag.errors import BudgetSpent, UsageError
from sprag.models.adapter import Adapter

MAX_STEPS = 100
MAX_COST = 5.0
NO_PRICE = """You have set a cost limit, and it can't be kept, because the price of {model} is unknown.
Drop the limit, or give the price in dollars per million tokens. In sprag.toml:
  [prices]
  "{model}" = {{ input = 3.0, output = 15.0 }}
In Python: connect("{model}", price=(3.0, 15.0))"""


class LimitReached(Event):
    """The limits that stopped the run, what it had spent, and what a new message would allow it."""

    type: Literal["limit_reached"] = "limit_reached"
    max_steps: int
    max_cost: float
    steps: int
    cost: float
    allowance: tuple[int, float]


class LimitsRaised(Event):
    """Limits in place of the agent's own, until the next message, or until a command resumes the run with its own."""

    type: Literal["limits_raised"] = "limits_raised"
    max_steps: int | None = None
    max_cost: float | None = None


class _Spending(View):
    sees = (ModelCalled, RunResumed, LimitsRaised)
    steps = 0
    under_way = 0
    cost = 0.0
    max_steps: int | None = None
    max_cost: float | None = None

    def apply(self, event: Event) -> None:
        if isinstance(event, ModelCalled):
            self.steps += 1
            self.cost += event.cost or 0
        elif isinstance(event, LimitsRaised):
            self.max_steps, self.max_cost = event.max_steps or self.max_steps, event.max_cost or self.max_cost
        elif isinstance(event, RunResumed):
            is_a_new_turn = event.message and not event.order
            if is_a_new_turn:
                self.steps, self.cost = 0, 0.0
            if is_a_new_turn or event.settings:
                self.max_steps = self.max_cost = None


@dataclass(frozen=True)
class Budget(Layer):
    """One budget covers a run and its children. It is checked before each step, so the last can overshoot.

    With no `max_cost` the limit is `MAX_COST`, where the price is known. One that is given must be enforceable.
    """

    inherited = True
    max_steps: int = MAX_STEPS
    max_cost: float | None = None

    def __post_init__(self) -> None:
        if not (self.max_steps >= 1 and self.dollars > 0):
            raise UsageError(f"max_steps and max_cost must be above zero, not {self.max_steps} and {self.max_cost}.")

    @property
    def dollars(self) -> float:
        return MAX_COST if self.max_cost is None else self.max_cost

    def check(self, model: Model) -> None:
        if self.max_cost is not None:
            require_price(model)

    def _limits(self, spent: _Spending) -> tuple[int, float]:
        return spent.max_steps or self.max_steps, spent.max_cost or self.dollars

    def is_spent(self, payer: Run) -> bool:
        max_steps, max_cost = self._limits(spent := payer.view(_Spending))
        return spent.steps + spent.under_way >= max_steps or spent.cost >= max_cost

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        payer = owner(run, self)
        spent = payer.view(_Spending)
        if self.is_spent(payer):
            max_steps, max_cost = self._limits(spent)
            limits = {"max_steps": max_steps, "max_cost": max_cost, "allowance": (self.max_steps, self.dollars)}
            payer.record(LimitReached.model_validate(limits | {"steps": spent.steps, "cost": spent.cost}))
            limit = f"cost limit of ${max_cost:g}" if spent.cost >= max_cost else f"limit of {max_steps} steps"
            raise BudgetSpent(f"The {limit} is reached.", payer.id)
        self.check(request.model)
        spent.under_way += 1
        try:
            reply = await next(run, request)
        finally:
            spent.under_way -= 1
        if reply.cost is None and self.max_cost is not None and not getattr(request.model, "is_local", False):
            raise BudgetSpent(
                f"{request.model.name} reported no usage or cost, so the cost limit can't hold.", payer.id
            )
        if reply.cost is None:
            run.top.notify(f"The price of {request.model.name} is unknown, so only the limit on steps applies to it.")
        return reply


def is_spent(run: Run) -> bool:
    """Whether a run of its own may take no further step."""
    return any(isinstance(layer, Budget) and layer.is_spent(run) for layer in run.setup.layers)


def require_price(model: Model) -> None:
    """Refuse a model whose use can't be counted against a limit in dollars."""
    if isinstance(model, Adapter) and not model.has_price:
        raise UsageError(NO_PRICE.format(model=model.name))
