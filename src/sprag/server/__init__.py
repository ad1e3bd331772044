"""The HTTP API and the dashboard."""

from sprag.server.service import Service, bind, serve

__all__ = ["Service", "bind", "serve"]
