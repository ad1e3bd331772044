"""The routes for rules: learning one, listing them, and the audit."""

import asyncio
import threading
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from fastapi import APIRouter

from sprag.checks.guard import KEYS
from sprag.errors import Conflict
from sprag.project import Project
from sprag.ratchet.audit import audit
from sprag.ratchet.backtest import RecordedRun
from sprag.ratchet.learn import Learner, Proposal
from sprag.ratchet.rules import firings, rule_statuses
from sprag.server.shapes import PROBLEMS, LessonRequest
from sprag.server.state import ServerState

_MOST_FIRINGS = 100


def add(router: APIRouter, serving: ServerState) -> None:
    agent, journal, saving = serving.runs.agent, serving.runs.journal, asyncio.Lock()
    auditing = threading.Lock()

    def project() -> Project:
        return Project(agent.project, agent.workspace or agent.project)

    @router.post("/api/runs/{id}/lessons", responses=PROBLEMS)
    async def learn(id: str, body: LessonRequest) -> dict[str, Any]:
        """Draft and prove a rule from a run. Send the answer's `proposal` back with `save` to keep it."""
        run = serving.session(serving.find(id).id.partition("~")[0]).summary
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
                await asyncio.to_thread(learner.save, lesson)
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
            "warning": lesson.backtest and lesson.backtest.warning,
            "backtest": lesson.backtest and asdict(lesson.backtest),
        }

    @router.get("/api/rules", responses=PROBLEMS)
    def list_rules() -> dict[str, Any]:
        """Each rule's standing, its guard and its firings; and the `problems` of rule files that can't be read."""
        shown = replace(project(), skips_broken_rules=True)
        fired, tables = firings(journal, shown), {rule.id: rule.table.guard for rule in shown.rules}
        rules = []
        for status in rule_statuses(journal, shown):
            own = sorted(fired[status.id], key=lambda firing: firing.time, reverse=True)
            by_day = Counter(f"{firing.time:%Y-%m-%d}" for firing in own)
            rules.append(asdict(status) | {"table": tables[status.id], "by_day": by_day, "latest": own[:_MOST_FIRINGS]})
        return {"rules": rules, "problems": [it.replace(f"{shown.root}/", "") for it in shown.rules_and_problems[1]]}

    @router.get("/api/audit", responses=PROBLEMS)
    def get_audit() -> dict[str, Any]:
        """What `sprag audit` finds."""
        with auditing:
            found = audit(journal, replace(project(), skips_broken_rules=True), None, lambda done, total: None)
        return asdict(found) | {"source": found.source}
