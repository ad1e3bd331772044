"""Repeats a model call that failed for a passing reason. The SDKs' own retries are off, so every wait shows here."""

import random
from asyncio import sleep
from dataclasses import dataclass

from sprag.core.events import Retrying
from sprag.core.layer import Layer, NextModel
from sprag.core.messages import ModelError, Reply, Request
from sprag.core.run import Run


@dataclass(frozen=True)
class Retry(Layer):
    attempts: int = 6
    first_wait: float = 0.5
    longest_wait: float = 120

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        for attempt in range(1, self.attempts):
            try:
                return await next(run, request)
            except ModelError as error:
                if error.kind == "stale_reasoning" and _drop_reasoning(run):
                    wait = 0.0
                elif error.kind == "transient":
                    wait = self._wait(attempt, error)
                else:
                    raise
                run.record(Retrying(attempt=attempt, wait=wait, reason=str(error)))
            await sleep(wait)
        return await next(run, request)

    def _wait(self, attempt: int, error: ModelError) -> float:
        if error.retry_after is None:
            # Rate limits are counted by the minute, so these waits must add up to more than that.
            first = self.first_wait * 6 if error.http_status == 429 else self.first_wait
            return round(min(first * 2.0 ** (attempt - 1), self.longest_wait) * random.uniform(0.75, 1), 2)
        if error.retry_after > self.longest_wait:
            raise ModelError(f"{error} The server asks for a wait of {error.retry_after:,.0f} s. Resume then.", "quota")
        return max(0.0, error.retry_after)


def _drop_reasoning(run: Run) -> bool:
    """Signed reasoning is also bound to the account, so a run resumed with another key must go on without it."""
    history = run.history
    if not any(isinstance(message, Reply) and message.native for message in history.messages):
        return False
    run.record(history.restarted("retry"))
    return True
