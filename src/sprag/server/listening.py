"""Running an app under uvicorn, with an orderly end."""

import gc
import resource
import socket
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from sprag.server.service import Service
from sprag.util.errors import UsageError


def allow_many_runs() -> None:
    """Each run holds a lock, a connection to its model and perhaps a stream, and many objects that live a step."""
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
