"""What the routes share: the queue, the runs that they may show, and Prometheus metrics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from sprag.core.events import CallFinished, Event, GuardFired, ModelCalled
from sprag.core.history import Summary
from sprag.errors import Conflict
from sprag.journal import SqlJournal
from sprag.ratchet.records import TRIAL_IDS, trial_journal
from sprag.server.shapes import Status
from sprag.workers.queue import QueuedSession, RunQueue


class Metrics:
    """The gauges are the whole queue's; the counters are of what this process has done."""

    def __init__(self, journal: SqlJournal, queue: str) -> None:
        self._journal, self._queue = journal, queue
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._runs = Gauge("sprag_runs", "Runs of this queue.", ["status"], registry=registry)
        self._streams = Gauge("sprag_event_streams", "Open event streams.", registry=registry)
        buckets = (0.5, 1, 2, 5, 10, 30, 60, 120, 300)
        self._steps = Histogram("sprag_step_seconds", "Model calls.", ["model"], buckets=buckets, registry=registry)
        self._tokens = Counter("sprag_tokens", "Tokens.", ["model", "kind"], registry=registry)
        self._dollars = Counter("sprag_cost_dollars", "Cost, where the price is known.", ["model"], registry=registry)
        self._calls = Counter("sprag_calls", "Tool calls.", ["outcome"], registry=registry)
        self._firings = Counter("sprag_guard_firings", "Firings of guards.", ["rule"], registry=registry)

    def count(self, event: Event) -> None:
        if isinstance(event, ModelCalled) and event.child is None:
            self._steps.labels(event.model).observe(event.seconds)
            self._tokens.labels(event.model, "input").inc(event.usage.input_tokens)
            self._tokens.labels(event.model, "output").inc(event.usage.output_tokens)
            if event.cost is not None:
                self._dollars.labels(event.model).inc(event.cost)
        elif isinstance(event, CallFinished):
            self._calls.labels("error" if event.result.is_error else "ok").inc()
        elif isinstance(event, GuardFired):
            self._firings.labels(event.rule).inc()

    def text(self, streams: int) -> bytes:
        counts = self._journal.counts(self._queue)
        for status in get_args(Status):
            self._runs.labels(status).set(counts.get(status, 0))
        self._streams.set(streams)
        return generate_latest(self._registry)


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
        if self.journal_of(id) is not self.runs.journal:
            raise Conflict("This is a trial or a draft, which can only be read.")
        return QueuedSession(self.runs, self.find(id).id)

    @cached_property
    def trials(self) -> SqlJournal:
        return trial_journal()

    def journal_of(self, id: str) -> SqlJournal:
        is_a_trial = id.startswith(TRIAL_IDS) and id.isprintable() and not self.runs.journal.summary(id)
        return self.trials if is_a_trial else self.runs.journal

    def find(self, id: str) -> Summary:
        journal = self.journal_of(id)
        top = journal.summary(id.partition("~")[0]) if id.isascii() and id.isprintable() else None
        visible = top and (top.project == self.scope["project"] or top.queue == self.scope["queue"])
        if found := visible and (journal.summary(id) if "~" in id else top):
            return found
        raise HTTPException(404, "There is no such run.")
