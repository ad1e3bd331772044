"""Sprag's errors, each with its exit code. Those that end a run give its status too."""

from typing import ClassVar, Literal


class SpragError(Exception):
    """The base of Sprag's errors. The message says what happened and what to do next."""

    exit_code: ClassVar[int] = 1


class UsageError(SpragError, ValueError):
    """A wrong argument or setting."""

    exit_code = 2


class ToolError(SpragError):
    """Raise it in a tool to give the model exactly this message as an error result."""


class Conflict(UsageError):
    """The run is not in a state for this request."""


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


class Stuck(RunStopped):
    """The model goes in circles, or a stop hook keeps refusing its answer."""


class DoesNotFit(RunStopped):
    """The request is too large for the model, and compaction can't help."""


class BudgetSpent(RunStopped):
    """The limit on steps or cost is reached. `owner` is the run whose budget it is."""

    def __init__(self, reason: str, owner: str) -> None:
        super().__init__(reason)
        self.owner = owner


class RunWaiting(RunError):
    """A person must approve a call or answer a question."""

    status = "waiting"
    exit_code = 4


class RunCancelled(RunError):
    """Someone cancelled the run."""

    status = "cancelled"
    exit_code = 130


class RunPaused(RunError):
    """The run goes back on its queue, because its process is stopping."""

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
