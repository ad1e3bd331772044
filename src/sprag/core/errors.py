"""Every way in which a run ends short of an answer, each with its status and exit code."""

from typing import ClassVar, Literal

from sprag.core.messages import Usage
from sprag.util.errors import SpragError

Status = Literal["queued", "running", "interrupted", "waiting", "completed", "stopped", "failed", "cancelled"]


class RunError(SpragError):
    """The run did not complete. `agent.resume(error.run_id)` continues it."""

    status: ClassVar[Status] = "failed"
    run_id: str = ""


class RunFailed(RunError):
    """Something broke: the model's service, a layer, or the model's replies."""


class RunStopped(RunError):
    """A limit was reached: steps, cost, going in circles, or a stop hook that never passed."""

    status = "stopped"
    exit_code = 3


class BudgetSpent(RunStopped):
    """`owner` is the run whose budget it is. Its children draw on it too."""

    def __init__(self, reason: str, owner: str) -> None:
        super().__init__(reason)
        self.owner = owner


class RunWaiting(RunError):
    """A person must approve a call or answer a question."""

    status = "waiting"
    exit_code = 4


class RunPaused(RunError):
    """Its process is stopping, so the run goes back on its queue."""

    status = "queued"


class RunBusy(RunError):
    """Another process holds the run, or another run is writing to its workspace."""


class GaveUp(RunFailed):
    """The model said that it has not done the task."""


class NotAnAnswer(RunFailed):
    """The model stopped with something that is no answer. `advice` is what to tell it."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(reason)
        self.advice = advice


FailureKind = Literal[
    "transient", "overflow", "quota", "auth", "not_found", "refusal", "stale_reasoning", "bad_request", "bad_reply"
]


class ModelError(RunFailed):
    """A model call gave no usable reply. Only a `transient` one is worth repeating as it is."""

    def __init__(self, message: str, kind: FailureKind, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.usage = Usage()
        self.cost: float | None = 0.0
