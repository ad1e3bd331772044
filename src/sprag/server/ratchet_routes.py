"""The routes for rules and spending."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Query

from sprag.checks.guard import KEYS
from sprag.core.events import ModelCalled
from sprag.errors import Conflict
from sprag.project import Project
from sprag.ratchet.backtest import RecordedRun
from sprag.ratchet.learn import Learner, Proposal
from sprag.ratchet.rules import firings, rule_statuses
from sprag.server.shapes import PROBLEMS, LessonRequest
from sprag.server.state import ServerState


def add(router: APIRouter, serving: ServerState) -> None:
    agent, journal, saving = serving.runs.agent, serving.runs.journal, asyncio.Lock()

    def project() -> Project:
        return Project(agent.project, agent.workspace or agent.project)

    @router.post("/api/runs/{id}/lessons", responses=PROBLEMS)
    async def learn(id: str, body: LessonRequest) -> dict[str, Any]:
        """Draft and prove a rule from a run. Send the answer's `proposal` back with `save` to keep it."""
        run = serving.find(serving.find(id).id.partition("~")[0])
        if not serving.is_the_projects:
            raise Conflict("This server runs an agent of your own, which doesn't read the project's rules.")
        learner = Learner(project(), await asyncio.to_thread(RecordedRun, journal, run, project().base))
        guard = body.model_dump(include=set(KEYS), exclude_defaults=True)
        proposal = Proposal(
            body.id, body.rule, body.complaint, guard, body.step, body.block, body.allow, line=body.line
        )
        if not (body.id and body.rule):
            if body.save:
                raise Conflict("Only a rule that you have seen can be saved: send its id and text.")
            complaint = f"{body.complaint} The mistake is at step {body.step}." if body.step else body.complaint
            proposal = await learner.drafted(agent.setup.model, proposal, complaint)
        async with saving:
            lesson = await asyncio.to_thread(learner.prove, proposal)
            if body.save:
                learner.save(lesson)
        fields = {"id": lesson.id, "rule": proposal.rule, "complaint": proposal.incident, "step": proposal.step}
        return {
            "saved": body.save,
            "proposal": {
                **fields,
                **proposal.guard,
                "line": proposal.line,
                "allow": proposal.allow,
                "block": proposal.block,
            },
            "line": lesson.line,
            "rule_file": lesson.rule_file,
            "case": {"files": list(lesson.cut.files), "paths": lesson.cut.paths, "lacks": lesson.cut.lacks},
            "backtest": lesson.backtest and asdict(lesson.backtest),
        }

    @router.get("/api/rules", responses=PROBLEMS)
    def list_rules() -> dict[str, Any]:
        """Each rule's standing, with its firings for each day (UTC)."""
        fired = firings(journal, project())
        by_day = {id: Counter(f"{firing.time:%Y-%m-%d}" for firing in found) for id, found in fired.items()}
        return {
            "rules": [asdict(rule) | {"by_day": by_day.get(rule.id, {})} for rule in rule_statuses(journal, project())]
        }

    @router.get("/api/spending", responses=PROBLEMS)
    def get_spending(days: Annotated[int, Query(ge=1, le=366)] = 30) -> dict[str, Any]:
        """Spending by day (UTC) and model. `cost` covers the steps of known price; `unpriced` counts the rest."""
        since = (datetime.now(UTC) - timedelta(days=days - 1)).replace(hour=0, minute=0, second=0, microsecond=0)
        rows: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(int))
        for run in journal.runs(**serving.scope, since=since, limit=None):
            for event in journal.read(run.id, only=[ModelCalled]):
                if event.time >= since:
                    row = rows[f"{event.time:%Y-%m-%d}", event.model]
                    row["steps"] += 1
                    row["tokens"] += event.usage.total_tokens
                    row["cost"] += event.cost or 0
                    row["unpriced"] += event.cost is None
        return {"spending": [{"day": day, "model": model, **row} for (day, model), row in sorted(rows.items())]}
