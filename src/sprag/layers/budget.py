"""Stops a run that has used its steps or its dollars. Each message of the user's gets the whole allowance."""

from dataclasses import dataclass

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


class _Spending(View):
    sees = (ModelCalled, RunResumed)
    steps = 0
    under_way = 0
    cost = 0.0

    def apply(self, event: Event) -> None:
        if isinstance(event, ModelCalled):
            self.steps += 1
            self.cost += event.cost or 0
        elif isinstance(event, RunResumed) and event.message:
            self.steps, self.cost = 0, 0.0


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

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        payer = owner(run, self)
        spent = payer.view(_Spending)
        if spent.steps + spent.under_way >= self.max_steps:
            raise BudgetSpent(f"The limit of {self.max_steps} steps is reached.", payer.id)
        if spent.cost >= self.dollars:
            raise BudgetSpent(f"The cost limit of ${self.dollars:g} is reached.", payer.id)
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


def require_price(model: Model) -> None:
    """Refuse a model whose use can't be counted against a limit in dollars."""
    if isinstance(model, Adapter) and not model.has_price:
        raise UsageError(NO_PRICE.format(model=model.name))
