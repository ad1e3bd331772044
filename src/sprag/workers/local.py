"""Runs as tasks of this process."""

import asyncio
import logging

from sprag.core.errors import RunBusy
from sprag.workers.worker import Worker


class LocalDispatcher:
    def __init__(self, worker: Worker, concurrency: int) -> None:
        self._worker = worker
        self._slots = asyncio.Semaphore(concurrency)
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        self._worker.start()

    async def wake(self, run_id: str, *, news: bool = True) -> None:
        if run_id not in self._tasks and not self._worker.stopping:
            self._tasks[run_id] = asyncio.create_task(self._work(run_id))

    async def _work(self, run_id: str) -> None:
        try:
            async with self._slots:
                await self._worker.work(run_id)
        except RunBusy:
            pass  # Another process has it. If that one dies, the next sweep brings the run back.
        except Exception:
            logging.getLogger("sprag").exception("The run %s could not be carried out.", run_id)
        finally:
            del self._tasks[run_id]

    async def stop(self) -> None:
        await self._worker.stop()
        await asyncio.gather(*self._tasks.values())
