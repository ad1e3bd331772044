"""What the core needs from a journal and a workspace."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from typing_extensions import TypeVar

from sprag.core.events import Event
from sprag.core.history import Summary
from sprag.core.messages import Call

E = TypeVar("E", bound=Event, default=Event)


class Journal(Protocol):
    def claim(self, run_id: str, *, force: bool = False) -> AbstractContextManager[int]:
        """Become the run's one writer and get its owner number. Unless forced, raise `RunBusy` if it has one."""

    def append(self, event: Event, owner: int, summary: Summary, *, durable: bool) -> Awaitable[None] | None:
        """Raise `RunBusy` if the run has a later owner. A durable event survives a power cut.

        If the event is to be written later, return something to await that with, any number of times.
        """

    def read(self, run_id: str, *, after: int = 0, only: Sequence[type[E]] = ()) -> Iterator[E]: ...

    def summary(self, run_id: str) -> Summary | None: ...

    def runs(
        self, *, project: str | None = None, prefix: str = "", before: datetime | None = None, limit: int | None = 20
    ) -> list[Summary]:
        """Runs that no other run started, the most recently active first."""

    def delete(self, run_id: str) -> None:
        """Forget a run and its children."""

    def store(self, blobs: Mapping[str, bytes]) -> None:
        """Keep contents under ids that are their hashes, for workers that share no disk."""

    def load(self, ids: Sequence[str]) -> dict[str, bytes]: ...

    def missing(self, ids: Sequence[str]) -> set[str]: ...


@dataclass(frozen=True)
class Output:
    """How a command ended. `exit_code` is None if it was ended for it; `notes` say what the sandbox did."""

    exit_code: int | None
    text: str
    notes: tuple[str, ...] = ()
    errors: str = ""
    needs_approval: str = ""
    wanted: tuple[str, ...] = ()
    has_reached_out: bool = False


class Workspace(Protocol):
    """The files and the shell, behind one boundary. What it refuses raises `ToolError`."""

    root: Path
    project: Path
    # A folder outside the workspace that the agent can read but not write.
    outputs: Path
    # Its `CheckpointStore` and its `Shell`, which the core never uses.
    checkpoints: Any
    shell: Any

    def locate(self, path: str, *, write: bool = False, call: Call | None = None) -> Path:
        """The real path, if the agent may use it so. Writing a protected file takes an approved call."""

    def write(self, path: str, content: bytes, call: Call) -> Path: ...

    def restrict(self, rule: Any) -> None:
        """Apply a `PathRule`."""

    def why_protected(self, path: Path) -> str | None: ...

    def allow_reading(self, folder: Path) -> None: ...

    def protect(self, path: Path, reason: str) -> None:
        """Make a path read-only to the agent, whether it exists yet or not."""

    @property
    def secrets(self) -> Callable[[], Collection[str]]:
        """Gives the secrets in the workspace's files."""

    async def run(self, command: str, *, timeout: float, **options: Any) -> Output:
        """Run a line of bash in the sandbox. The options are those of `Invocation`."""
