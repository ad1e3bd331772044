"""Background jobs: commands that go on between calls, and the ports at which the user can reach them."""

import asyncio
import glob
import math
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from sprag.core.events import Event
from sprag.core.protocols import Output
from sprag.core.run import Run
from sprag.errors import ToolError
from sprag.workspace.checkpoints import CheckpointStore, store_of
from sprag.workspace.commands import Invocation, Shell, shell_of
from sprag.workspace.proxy import accepting, connect_inside, forward
from sprag.workspace.tracker import parent_of

_LOOK_EVERY = 0.2
MOST_JOBS = 20


class JobStarted(Event):
    type: Literal["job_started"] = "job_started"
    job: int
    command: str


class JobEnded(Event):
    """The model has been told that the job is over."""

    type: Literal["job_ended"] = "job_ended"
    job: int


@dataclass
class Job:
    """`ports` gives, for each port that it listens on, the one at which the user finds it."""

    id: int
    call: Invocation
    task: "asyncio.Task[Output]" = field(init=False)
    ports: dict[int, int] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)

    async def stop(self) -> None:
        if not self.task.cancelling():
            self.task.cancel()
        await asyncio.wait([self.task])

    @property
    def outcome(self) -> Output:
        """How it ended, once it has."""
        if self.task.cancelled():
            return Output(None, "", ("It was stopped.",))
        error = self.task.exception()
        return Output(None, "", (f"It failed: {error}",)) if error else self.task.result()


def jobs_of(run: Run) -> list[Job]:
    return list(run.workspace.shell.jobs.values()) if run.workspace else []


def running_jobs(run: Run) -> list[Job]:
    return [job for job in jobs_of(run) if not job.task.done()]


async def start_job(run: Run, call: Invocation) -> Job:
    if len(running_jobs(run)) >= MOST_JOBS:
        raise ToolError(f"{MOST_JOBS} jobs are running already. Stop one first.")
    shell, store = shell_of(run), store_of(run)
    if store.authorship and not call.read_only:
        await asyncio.to_thread(store.follow_jobs)
    job = Job(len(run.top.events(JobStarted)) + 1, replace(call, timeout=math.inf, is_a_job=True, ask=None))
    run.top.record(JobStarted(job=job.id, command=call.command))
    job.task, shell.jobs[job.id] = asyncio.create_task(_carry_out(shell, store, job)), job
    return job


async def stop_jobs(jobs: Iterable[Job]) -> None:
    await asyncio.gather(*(job.stop() for job in jobs))


async def _carry_out(shell: Shell, store: CheckpointStore, job: Job) -> Output:
    watching = asyncio.create_task(_watch(shell, store, job))
    try:
        return await shell.run(job.call)
    finally:
        watching.cancel()
        await asyncio.wait([watching])


async def _watch(shell: Shell, store: CheckpointStore, job: Job) -> None:
    """Offer each port that the job opens on the user's own loopback, under the same number if that is free."""
    seen: set[str] = set()
    async with AsyncExitStack() as held:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if store.by_jobs:
                store.beat()
            if not (shell.namespaces and job.call.proxy and job.call.pid):
                continue
            listeners = {inode: port for inode, port in shell.namespaces.listening().items() if inode not in seen}
            own = await asyncio.to_thread(_sockets_below, job.call.pid) if listeners else set()
            seen.update(listeners)
            for port in {port for inode, port in listeners.items() if f"socket:[{inode}]" in own} - set(job.ports):
                try:
                    listener = socket.create_server(("127.0.0.1", port))
                except OSError:
                    listener = socket.create_server(("127.0.0.1", 0))
                job.ports[port] = listener.getsockname()[1]
                opening = partial(connect_inside, shell.namespaces, port)
                await held.enter_async_context(accepting(listener, partial(forward, opening)))


def _sockets_below(top: int) -> set[str]:
    """What a process and all below it have open."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            children[parent_of(int(name))].append(int(name))
    found, pending = set(), [top]
    while pending:
        pending += children[pid := pending.pop()]
        for link in glob.glob(f"/proc/{pid}/fd/*"):
            with suppress(OSError):
                found.add(os.readlink(link))
    return found
