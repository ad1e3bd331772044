"""`Service`: an agent behind a queue, with a router for any FastAPI app; and running it under uvicorn."""

import asyncio
import gc
import logging
import os
import resource
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property

import uvicorn
from fastapi import APIRouter, FastAPI

from sprag.agent import Agent
from sprag.core.history import Summary
from sprag.errors import UsageError
from sprag.journal import SqlJournal, open_journal
from sprag.journal.feed import Feed
from sprag.project import Options
from sprag.server import file_routes, pages, ratchet_routes, run_routes, spending_routes
from sprag.server.access import MAX_BODY, AccessCheck
from sprag.server.state import Metrics, ServerState
from sprag.util.text import short_hash
from sprag.workers.queue import Dispatcher, LocalDispatcher, RunQueue
from sprag.workers.worker import AgentSource, Worker, default_concurrency

SWEEP_EVERY = 10


class Service:
    """Serves an agent, by default the project's. With `temporal`, a cluster's workers do the runs.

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
            if temporal:
                return "That run's files are on one machine, so workers can't continue it."
            return source.obstacle(run)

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
        router = APIRouter(lifespan=self._lifespan)
        api, open_to_all = self.closed_router(), self.closed_router(token=False)
        for routes in (run_routes, file_routes, ratchet_routes, spending_routes):
            routes.add(api, self.serving)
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
        """End the event streams. Call it before shutting down, since a web server waits for them."""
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


def allow_many_runs() -> None:
    """Raise the limit on open files and collect garbage less often, as hundreds of runs at once need."""
    gc.set_threshold(50_000)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536 if hard < 0 else min(hard, 65_536)), hard))


def bind(host: str, port: int) -> tuple[socket.socket, str]:
    """The listening socket, and its address as a URL. Port 0 takes a free one."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise UsageError(f"Can't listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    return listener, f"http://{shown}:{listener.getsockname()[1]}"


def serve(service: Service, app: FastAPI, listener: socket.socket) -> bool:
    """Serve until SIGINT or SIGTERM. Return whether it started."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.end_streams()
            await super().shutdown(sockets)

    allow_many_runs()
    server = Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5, backlog=2048))
    server.run([listener])
    return server.started
