"""Stops a run that has used its steps or its dollars. Each message of the user's gets the whole allowance."""

from dataclasses import dataclass

from sprag.core.events import Event, ModelCalled, RunResumed
from sprag.core.layer import Layer, NextModel, owner
from sprag.core.messages import Reply, Request
from sprag.core.run import Run, View
from sprag.errors import BudgetSpent, UsageError

MAX_STEPS = 100
MAX_COST = 5.0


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
    """One budget covers a run and its children. It is checked before each step, so the last can overshoot."""

    inherited = True
    max_steps: int = MAX_STEPS
    max_cost: float = MAX_COST

    def __post_init__(self) -> None:
        if not (self.max_steps >= 1 and self.max_cost > 0):
            raise UsageError(f"max_steps and max_cost must be above zero, not {self.max_steps} and {self.max_cost}.")

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        payer = owner(run, self)
        spent = payer.view(_Spending)
        if spent.steps + spent.under_way >= self.max_steps:
            raise BudgetSpent(
                f"The limit of {self.max_steps} steps is reached. Resume with a higher --max-steps.", payer.id
            )
        if spent.cost >= self.max_cost:
            raise BudgetSpent(
                f"The cost limit of ${self.max_cost:g} is reached. Resume with a higher --max-cost.", payer.id
            )
        spent.under_way += 1
        try:
            reply = await next(run, request)
        finally:
            spent.under_way -= 1
        if reply.cost is None:
            run.top.notify(f"The price of {request.model.name} is unknown, so only the limit on steps applies to it.")
        return reply
