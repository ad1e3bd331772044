"""Where guards would have fired in a project's past runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from sprag.checks.guard import Guard
from sprag.core.history import Summary
from sprag.core.protocols import Journal
from sprag.project import Project
from sprag.ratchet.recorded_run import RecordedRun
from sprag.util.text import Secrets


@dataclass(frozen=True)
class PastHit:
    """One call. `rule` is the first of the `rules` that fire on it."""

    run: str
    step: int
    time: datetime
    call: str
    tool: str
    rule: str
    rules: list[str]
    evidence: str


@dataclass
class Backtest:
    hits: list[PastHit] = field(default_factory=list)
    runs: int = 0
    calls: int = 0
    skipped: dict[str, str] = field(default_factory=dict)


def project_runs(journal: Journal, project: Project) -> list[Summary]:
    return journal.runs(project=str(project.root), limit=None)


def backtest(journal: Journal, project: Project, guards: Sequence[Guard]) -> Backtest:
    found = Backtest(skipped={guard.id: "a `run` guard can't be replayed" for guard in guards if guard.run})
    secrets = Secrets()
    for summary in reversed(project_runs(journal, project)):
        record = RecordedRun(journal, summary, project.base)
        found.runs, found.calls = found.runs + 1, found.calls + len(record.calls)
        for made, effect in record.effects(guards):
            fired = {
                guard.id: hits
                for guard in guards
                if guard.id not in found.skipped and (hits := record.hits(guard, effect))
            }
            for id in [id for id, hits in fired.items() if hits[0].broke]:
                found.skipped[id] = fired.pop(id)[0].evidence
            if fired:
                rule = next(iter(fired))
                evidence = secrets.mask(fired[rule][0].evidence, {})
                found.hits.append(
                    PastHit(summary.id, made.step, made.time, made.call.id, made.call.name, rule, list(fired), evidence)
                )
    return found
