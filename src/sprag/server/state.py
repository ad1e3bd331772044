"""What the routes share."""

from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException

from sprag.core.history import Summary
from sprag.server.metrics import Metrics
from sprag.workers.queue import QueuedSession, RunQueue


@dataclass(frozen=True)
class ServerState:
    runs: RunQueue
    metrics: Metrics
    is_the_projects: bool

    @property
    def scope(self) -> dict[str, Any]:
        """The runs that this server shows: its queue's, and its project's."""
        return {"project": str(self.runs.agent.project), "queue": self.runs.name}

    def session(self, id: str) -> QueuedSession:
        return QueuedSession(self.runs, self.find(id).id)

    def find(self, id: str) -> Summary:
        journal = self.runs.journal
        top = journal.summary(id.partition("~")[0]) if id.isascii() and id.isprintable() else None
        visible = top and (top.project == self.scope["project"] or top.queue == self.scope["queue"])
        if found := visible and (journal.summary(id) if "~" in id else top):
            return found
        raise HTTPException(404, "There is no such run.")
