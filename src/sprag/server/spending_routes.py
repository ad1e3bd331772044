"""The routes for what has been spent: on runs, on drafting rules, and on trials."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query

from sprag.core.events import ModelCalled
from sprag.core.history import Summary
from sprag.server.shapes import PROBLEMS, RunView
from sprag.server.state import ServerState

Days = Annotated[int, Query(ge=1, le=366)]
Kind = Literal["run", "draft", "trial"]


@dataclass
class Spent:
    """`cost` covers the steps of known price, and `unpriced` counts the rest."""

    steps: int = 0
    tokens: int = 0
    cost: float = 0
    unpriced: int = 0

    def add(self, step: ModelCalled) -> None:
        self.steps += 1
        self.tokens += step.usage.total_tokens
        self.cost += step.cost or 0
        self.unpriced += step.cost is None


def add(router: APIRouter, serving: ServerState) -> None:
    def steps(days: int) -> Iterator[tuple[str, Summary, ModelCalled]]:
        since = (datetime.now(UTC) - timedelta(days=days - 1)).replace(hour=0, minute=0, second=0, microsecond=0)
        for journal in (serving.runs.journal, serving.trials):
            for run in journal.runs(**serving.scope, since=since, limit=None):
                kind = "run" if journal is serving.runs.journal else "draft" if "draft" in run.id else "trial"
                yield from ((kind, run, it) for it in journal.read(run.id, only=[ModelCalled]) if it.time >= since)

    @router.get("/api/spending", responses=PROBLEMS)
    def get_spending(days: Days = 30) -> dict[str, Any]:
        """Spending by day (UTC), model and kind: run, draft or trial. `unpriced` counts steps of unknown cost."""
        rows: dict[tuple[str, str, str], Spent] = defaultdict(Spent)
        for kind, _, step in steps(days):
            rows[str(step.time.date()), step.model, kind].add(step)
        names = ("day", "model", "kind")
        return {"spending": [dict(zip(names, key, strict=True)) | asdict(rows[key]) for key in sorted(rows)]}

    @router.get("/api/spending/runs", responses=PROBLEMS)
    def get_spenders(
        days: Days = 30,
        day: date | None = None,
        model: str | None = None,
        kind: Kind | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 200,
    ) -> dict[str, Any]:
        """The runs behind a figure, dearest first, each with its share of it as `spent`."""
        runs: dict[Summary, Spent] = defaultdict(Spent)
        for its_kind, run, step in steps(days):
            if day in (None, step.time.date()) and model in (None, step.model) and kind in (None, its_kind):
                runs[run].add(step)
        dearest = sorted(runs, key=lambda run: (runs[run].cost, runs[run].tokens), reverse=True)[:limit]
        views = [RunView.of(run, task=run.task[:300]).model_dump() | {"spent": runs[run]} for run in dearest]
        return {"runs": views, "total": len(runs)}
