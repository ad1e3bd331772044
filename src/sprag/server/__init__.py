"""The HTTP API and the dashboard."""

from sprag.server.listening import bind, serve
from sprag.server.service import Service

__all__ = ["Service", "bind", "serve"]
