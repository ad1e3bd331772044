"""Gives the model `job`, for its background jobs, and tells it when one has ended."""

import asyncio
import time
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from sprag.core.layer import Layer, NextModel, NextRun
from sprag.core.messages import Reply, Request, ToolResult
from sprag.core.protocols import Output
from sprag.core.run import Run, Setup
from sprag.core.tool import Tool
from sprag.errors import ToolError
from sprag.tools.shell import as_result
from sprag.util.text import clip, some
from sprag.workspace.commands import shell_of
from sprag.workspace.jobs import JobEnded, JobStarted, jobs_of, running_jobs

ENDED = "Job {id} (`{command}`) has ended{how}. The job tool has its output."
LOST = "Job {id} (`{command}`) ended when the run was paused. Start it again if you need it."
_LOOK_EVERY = 0.05


async def job(
    run: Run, id: int, wait: Annotated[float, Field(ge=0, le=3600)] = 0, until: str = "", stop: bool = False
) -> ToolResult:
    """Get a background job's new output, and its exit code if it has ended.

    Args:
        wait: First wait up to this many seconds for it to end.
        until: Stop waiting as soon as it prints this text.
        stop: End it.
    """
    if (found := next((it for it in jobs_of(run) if it.id == id), None)) is None:
        running = some([str(it.id) for it in running_jobs(run)]) or "none"
        raise ToolError(f"There is no job {id}. Those that are running: {running}.")
    printed, deadline = found.call.printed, time.monotonic() + (wait or (30 if until else 0))
    while not found.task.done() and time.monotonic() < deadline and not (until and printed.has(until)):
        await asyncio.wait([found.task], timeout=_LOOK_EVERY)
    if stop:
        await found.stop()
    if found.task.done():
        if id not in (event.job for event in run.top.events(JobEnded)):
            run.top.record(JobEnded(job=id))
        output = found.outcome
    else:
        ports = [f" The user can open {_address(port)}." for port in found.ports.values()]
        # Waiting on for a silent job must not look like going in circles.
        age = f" It started {time.monotonic() - found.began:.0f} s ago." if wait else ""
        output = Output(
            None, "", (f"[still running]{age}{''.join(ports)}",), wanted=tuple(shell_of(run).wanted_by(found.call))
        )
    result = as_result(output, printed.take(), "(No new output.)")
    return replace(result, is_error=bool(output.exit_code), exit_code=None)


def _address(port: int) -> str:
    return f"http://localhost:{port}"


# It has a record of its own, and a call that waits is no reason to hold a checkpoint open.
_JOB = replace(Tool.from_function(job), resumable=True, obeys_read_only=True)


class Jobs(Layer):
    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        return await next(run, setup.adding(tools=[_JOB]) if run.workspace else setup)

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if run.parent is None and request.purpose == "step" and run.events(JobStarted):
            self._report(run)
        return await next(run, request)

    def _report(self, run: Run) -> None:
        jobs, told = {it.id: it for it in jobs_of(run)}, {event.job for event in run.events(JobEnded)}
        for started in [event for event in run.events(JobStarted) if event.job not in told]:
            found, command = jobs.get(started.job), clip(started.command, 200)
            if found and not found.task.done():
                for port in found.ports.values():
                    run.notify(f"Job {found.id} can be opened at {_address(port)}")
                continue
            how = f" with exit code {found.outcome.exit_code}" if found and found.outcome.exit_code is not None else ""
            run.record(JobEnded(job=started.job))
            run.tell((ENDED if found else LOST).format(id=started.job, command=command, how=how), source=self.name)
