"""Runs handed out by Temporal. A run is one heartbeating activity that carries only its id."""

import asyncio
import logging
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from sprag.errors import RunBusy, UsageError
from sprag.workers.worker import Worker

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=10))


@workflow.defn(name="sprag-run")
class RunWorkflow:
    """One run's workflow. It ends when the run has nothing to do, so a waiting run holds nothing."""

    def __init__(self) -> None:
        self.woken = True

    @workflow.signal
    def wake(self) -> None:
        self.woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        while self.woken:
            self.woken = False
            await workflow.execute_activity(
                "sprag-work",
                run_id,
                start_to_close_timeout=timedelta(days=30),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRY,
            )


async def connect(address: str) -> Client:
    """Connect to Temporal. TLS, the API key and the namespace come from its own variables and configuration file."""
    options = ClientConfig.load_client_connect_config()
    options["target_host"] = address
    # Left to itself, Temporal's core writes its warnings to stdout, and stalls if nobody reads them.
    logs = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio")))
    try:
        return await Client.connect(**options, runtime=Runtime(telemetry=TelemetryConfig(logging=logs)))
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"Can't reach Temporal at {address}: {str(error)[:300]}") from None


class TemporalDispatcher:
    def __init__(self, address: str, queue: str) -> None:
        self._address = address
        self._queue = queue

    async def start(self) -> None:
        self._client = await connect(self._address)

    async def wake(self, run_id: str, *, news: bool = True) -> None:
        try:
            await self._client.start_workflow(
                RunWorkflow.run,
                run_id,
                id=f"{self._queue}/{run_id}",
                task_queue=self._queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal="wake" if news else None,
                rpc_timeout=timedelta(seconds=5),
            )
        except RPCError as error:
            logging.getLogger("sprag").warning("Temporal didn't take the run %s (%s). It stays queued.", run_id, error)

    async def stop(self) -> None:
        """Do nothing: the runs are on the workers, and go on."""


async def work_for(client: Client, queue: str, worker: Worker, concurrency: int, stop: asyncio.Event) -> None:
    """Take runs from the queue until `stop` is set, then hand those in progress back."""

    @activity.defn(name="sprag-work")
    async def work(run_id: str) -> None:
        # A later attempt means that the last worker went quiet. It may only be frozen, so the run is taken from it.
        working = asyncio.create_task(worker.work(run_id, force=activity.info().attempt > 1))
        try:
            while not (await asyncio.wait([working], timeout=1))[0]:
                activity.heartbeat()
            working.result()
        except RunBusy as error:
            raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
        finally:
            working.cancel()
            await asyncio.wait([working])
        if worker.stopping:
            raise ApplicationError("This worker is stopping.", category=ApplicationErrorCategory.BENIGN)

    worker.start()
    temporal = TemporalWorker(
        client,
        task_queue=queue,
        workflows=[RunWorkflow],
        activities=[work],
        workflow_runner=UnsandboxedWorkflowRunner(),
        # With no workflow cached, none is tied to a worker that may die.
        max_cached_workflows=0,
        max_concurrent_activities=concurrency,
        max_heartbeat_throttle_interval=HEARTBEAT_TIMEOUT / 5,
        graceful_shutdown_timeout=timedelta(seconds=30),
    )
    async with temporal:
        await stop.wait()
        await asyncio.gather(temporal.shutdown(), worker.stop())
