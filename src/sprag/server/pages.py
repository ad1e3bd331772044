"""The dashboard's files, which hold no data and so need no token; and the routes for monitoring."""

import mimetypes
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST

from sprag.server.state import ServerState

_STATIC = Path(__file__).with_name("static")


def add(closed: APIRouter, without_token: APIRouter, unchecked: APIRouter, serving: ServerState) -> None:
    files = {path.name: path.read_bytes() for path in _STATIC.iterdir() if path.is_file()}

    @without_token.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return await static("index.html")

    @without_token.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=mimetypes.guess_type(name)[0])

    @closed.get("/api/info")
    async def get_info() -> dict[str, str | bool]:
        agent = serving.runs.agent
        return {"project": agent.project.name, "model": agent.setup.model.name, "can_learn": serving.is_the_projects}

    @closed.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """The metrics, in Prometheus's text format."""
        return Response(serving.metrics.text(len(serving.runs.feed)), media_type=CONTENT_TYPE_LATEST)

    @unchecked.get("/healthz")
    def get_health() -> dict[str, str]:
        """A health probe. It needs no token, and answers to any Host."""
        serving.runs.journal.queued(serving.runs.name)
        return {"status": "ok"}
