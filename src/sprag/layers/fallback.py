"""Goes on with the next model when one is out of service. Each new message tries the first model again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sprag.core.events import Event, ModelCalled, Retrying, RunResumed
from sprag.core.layer import Layer, NextModel, NextRun
from sprag.core.messages import Model, ModelError, Reply, Request
from sprag.core.run import Run, Setup, View
from sprag.errors import RunFailed


class _Failures(View):
    sees = (ModelCalled, Retrying, RunResumed)

    def __init__(self) -> None:
        self.in_a_row = 0
        self.switches = 0

    def apply(self, event: Event) -> None:
        if isinstance(event, ModelCalled) and event.child is None:
            self.in_a_row = self.in_a_row + 1 if event.error else 0
        elif isinstance(event, Retrying) and event.fallback:
            self.in_a_row, self.switches = 0, self.switches + 1
        elif isinstance(event, RunResumed) and not event.order:
            self.in_a_row = self.switches = 0


class _Switch(RunFailed):
    """Leaves the loop, so that it can be entered with another model."""


@dataclass(frozen=True)
class Fallback(Layer):
    """A passing failure gets `attempts` on each model but the last, if the wait is at most `patience` seconds.

    A refusal or a bad request is never passed to another model.
    """

    models: Sequence[Model] = ()
    attempts: int = 2
    patience: float = 5

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        for model in self.models:
            run.secrets.add(model.keys)
        while self.models:
            models = [setup.model, *self.models]
            try:
                return await next(run, replace(setup, model=models[min(run.view(_Failures).switches, len(models) - 1)]))
            except _Switch:
                continue
        return await next(run, setup)

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        try:
            return await next(run, request)
        except ModelError as error:
            left = [model.name for model in self.models[run.view(_Failures).switches :]]
            is_in_the_loop = request.model is run.setup.model and run.history.final_reply is None
            if not (left and is_in_the_loop and self._is_out_of_service(run, error)):
                raise
            run.record(Retrying(attempt=run.view(_Failures).in_a_row, wait=0, reason=str(error), fallback=left[0]))
            raise _Switch(str(error)) from None

    def _is_out_of_service(self, run: Run, error: ModelError) -> bool:
        if error.kind != "transient":
            return error.kind in ("quota", "auth", "not_found")
        is_long = error.http_status == 429 if error.retry_after is None else error.retry_after > self.patience
        return is_long or run.view(_Failures).in_a_row >= self.attempts
