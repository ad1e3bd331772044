"""What the routes share."""

from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException

from sprag.core.history import Summary
from sprag.server.metrics import Metrics
from sprag.server.streams import Hub
from sprag.workers.desk import Desk


@dataclass(frozen=True)
class Serving:
    desk: Desk
    hub: Hub
    metrics: Metrics
    is_the_projects: bool

    @property
    def scope(self) -> dict[str, Any]:
        """The runs that this server shows: its queue's, and its project's."""
        return {"project": str(self.desk.agent.project), "queue": self.desk.queue}

    def find(self, id: str) -> Summary:
        journal = self.desk.journal
        top = journal.summary(id.partition("~")[0]) if id.isascii() and id.isprintable() else None
        visible = top and (top.project == self.scope["project"] or top.queue == self.scope["queue"])
        if found := visible and (journal.summary(id) if "~" in id else top):
            return found
        raise HTTPException(404, "There is no such run.")
