"""`Service`: an agent behind a queue, with a router for any FastAPI app."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property

from fastapi import APIRouter, FastAPI

from sprag.agent import Agent
from sprag.core.history import Summary
from sprag.journal import SqlJournal, open_journal
from sprag.journal.feed import Feed
from sprag.project import Options
from sprag.server import pages, ratchet_routes, run_routes
from sprag.server.access import MAX_BODY, AccessCheck
from sprag.server.metrics import Metrics
from sprag.server.state import ServerState
from sprag.util.errors import UsageError
from sprag.util.text import short_hash
from sprag.workers.local import LocalDispatcher
from sprag.workers.queue import Dispatcher, RunQueue
from sprag.workers.sources import AgentSource
from sprag.workers.worker import Worker, default_concurrency

SWEEP_EVERY = 10


class Service:
    """Without an `agent`, it serves the project's. With `temporal`, a cluster's workers do the runs.

    `hosts` are the names that it may be reached by, besides loopback's. `concurrency` is how many runs work at once.
    """

    def __init__(
        self,
        agent: Agent | None = None,
        *,
        token: str | None = None,
        hosts: Sequence[str] = (),
        concurrency: int | None = None,
        max_queue: int = 1000,
        temporal: str | None = None,
        queue: str | None = None,
        options: Options | None = None,
    ) -> None:
        journal = agent.journal if agent else open_journal()
        if not isinstance(journal, SqlJournal):
            raise UsageError("A server needs a SQLite or PostgreSQL journal.")
        self.token = token or os.environ.get("SPRAG_TOKEN") or secrets.token_urlsafe(24)
        self.access = AccessCheck(self.token, hosts)
        source = AgentSource(journal, agent, options or Options())
        first = source()
        queue = queue or ("sprag" if temporal else short_hash(f"{first.project} {first.setup.name} {bool(agent)}"))
        metrics = Metrics(journal, queue)
        dispatcher: Dispatcher
        if temporal:
            from sprag.workers.temporal import TemporalDispatcher

            dispatcher = TemporalDispatcher(temporal, queue)
        else:
            worker = Worker(journal, source.for_run, metrics.count)
            dispatcher = LocalDispatcher(worker, concurrency or default_concurrency(first))

        def obstacle(run: Summary) -> str | None:
            return (
                "That run's files are on one machine, so workers can't continue it."
                if temporal
                else source.obstacle(run)
            )

        runs = RunQueue(journal, first, queue, dispatcher, max_queue, obstacle, Feed(journal))
        self.serving = ServerState(runs, metrics, is_the_projects=agent is None)

    async def submit(self, task: str, *, key: str | None = None) -> Summary:
        """Queue a run. The same `key` gives the same run."""
        return (await self.serving.runs.submit(task, key))[0]

    def summary(self, run_id: str) -> Summary | None:
        return self.serving.runs.journal.summary(run_id)

    async def send(self, run_id: str, message: str) -> None:
        """Steer a run, answer its question, or continue it."""
        await self.serving.session(run_id).send(message)

    def closed_router(self, *, token: bool = True, max_body: int = MAX_BODY) -> APIRouter:
        """An empty router whose routes get the same checks of token, Host and Origin, for routes of your own."""
        return self.access.router(token=token, max_body=max_body)

    @cached_property
    def router(self) -> APIRouter:
        """The API and the dashboard. An app that includes it starts and stops the runs with its own lifespan."""
        router, api, open_to_all = (
            APIRouter(lifespan=self._lifespan),
            self.closed_router(),
            self.closed_router(token=False),
        )
        run_routes.add(api, self.serving)
        ratchet_routes.add(api, self.serving)
        pages.add(api, open_to_all, router, self.serving)
        router.include_router(api)
        router.include_router(open_to_all)
        return router

    def app(self) -> FastAPI:
        # The usual documentation pages load their scripts from a CDN.
        app = FastAPI(title="Sprag", version="1", openapi_url=None, docs_url=None, redoc_url=None)
        described = self.closed_router()
        described.add_api_route("/openapi.json", app.openapi, include_in_schema=False)
        app.include_router(self.router)
        app.include_router(described)
        return app

    def end_streams(self) -> None:
        """A web server waits for open responses before it shuts down, so call this first."""
        self.serving.runs.feed.close()

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        runs = self.serving.runs
        self.serving.runs.feed.open()
        await runs.dispatcher.start()
        await runs.sweep()
        sweeping = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeping.cancel()
            with suppress(asyncio.CancelledError):
                await sweeping
            self.end_streams()
            await runs.dispatcher.stop()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY)
            try:
                await self.serving.runs.sweep()
            except Exception:
                logging.getLogger("sprag").exception("The queue could not be swept.")
