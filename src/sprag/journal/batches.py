"""Group commit: one thread writes all that a server's runs have recorded while it was writing the last batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sprag.core.events import TextDelta
from sprag.errors import RunBusy
from sprag.util.text import batched

_MOST_AT_ONCE = 500


class Write(NamedTuple):
    """An event as JSON, and the run's `columns` if they change with it."""

    run: str
    owner: int
    seq: int
    type: str
    data: str
    columns: dict[str, Any]
    durable: bool


@dataclass(eq=False)
class Backlog:
    """What a run has recorded that isn't in the database yet. After an `error`, nothing more of it is written."""

    owner: int
    writes: deque[Write] = field(default_factory=deque)
    latest: "Batch | None" = None
    error: Exception | None = None

    def check(self) -> None:
        if self.error:
            raise self.error


@dataclass(eq=False)
class Batch:
    """Each of `afterwards` is called once the writes are in, unless its run's have failed."""

    writes: list[tuple[Backlog, Write]] = field(default_factory=list)
    afterwards: list[tuple[Backlog, Callable[[], object]]] = field(default_factory=list)
    deltas: list[TextDelta] = field(default_factory=list)
    done: Future[None] = field(init=False)
    # Each wake-up of a loop costs the writer its turn to run, so all who wait in one loop share one.
    _awaited: dict[asyncio.AbstractEventLoop, asyncio.Future[None]] = field(default_factory=dict)

    async def wait(self) -> None:
        if not self.done.done():
            if (loop := asyncio.get_running_loop()) not in self._awaited:
                self._awaited[loop] = asyncio.wrap_future(self.done)
            await asyncio.shield(self._awaited[loop])

    def commit(self, write_all: Callable[[Sequence[Write]], set[tuple[str, int]]]) -> None:
        """`write_all` returns the runs and owners that it wrote for. A failure goes to the backlogs concerned."""
        for page in batched(self.writes, _MOST_AT_ONCE):
            wanted = [(backlog, write) for backlog, write in page if not backlog.error]
            try:
                owned = write_all([write for _, write in wanted]) if wanted else set()
            except Exception as error:
                for backlog, _ in wanted:
                    backlog.error = error
                continue
            for backlog, write in wanted:
                backlog.writes.popleft()
                backlog.error = None if (write.run, write.owner) in owned else busy(write.run)
        for backlog, action in self.afterwards:
            try:
                backlog.check()
                action()
            except Exception as error:
                backlog.error = error
        # A backlog keeps its latest batch, and needs none of the other runs' events.
        self.writes.clear()


@dataclass(frozen=True)
class Saving:
    """Await it to know that an event, and all of its run's before it, are in the database."""

    backlog: Backlog
    batch: Batch

    def __await__(self) -> Generator[Any, None, None]:
        yield from self.batch.wait().__await__()
        self.backlog.check()


class Batcher:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._open: Batch | None = None
        self._thread = ThreadPoolExecutor(1, "sprag-journal")

    def add(self, put: Callable[[Batch], None], commit: Callable[[Batch], None]) -> Batch:
        """Put something in the batch that is to be committed next."""
        with self._mutex:
            if self._open is None:
                self._open = Batch()
                self._open.done = self._thread.submit(lambda: commit(self._close()))
            put(self._open)
            return self._open

    def _close(self) -> Batch:
        with self._mutex:
            batch, self._open = self._open, None
        assert batch
        return batch


def busy(run_id: str, why: str = "another process has taken it over") -> RunBusy:
    error = RunBusy(f"The run {run_id} is busy: {why}.")
    error.run_id = run_id
    return error
