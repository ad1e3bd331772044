"""`sprag eval`: rerun the cases from their start on a live model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sprag.checks.guard import Guard
from sprag.project import Project
from sprag.ratchet.agent_trials import Program
from sprag.ratchet.cases import Case
from sprag.ratchet.records import recall, remember
from sprag.ratchet.trial_copy import CommitGone, HiddenRules, trial_copy
from sprag.ratchet.trials import Arm, Trial, TrialRunner
from sprag.ratchet.verdicts import Result, Tally, fill, interval, p_lower

TRIALS = 5
NOTHING_TO_CHECK = "Not run: it has no `check` and its rule has no guard, so nothing could tell a pass from a failure."

Report = dict[str, Any]


@dataclass
class Evaluator:
    project: Project
    runner: TrialRunner
    trials: int = TRIALS
    jobs: int = 4
    show: Callable[[str], None] = lambda text: None

    async def evaluate(self, cases: Sequence[Case], arm: Arm) -> Report:
        label = " ".join([arm.model.name, *(f"without {name}" for name in arm.without)])
        rows, done = [], []
        for case in cases:
            if not (case.table.check or self._guards_of(case)):
                rows.append({"case": case.id, "skipped": NOTHING_TO_CHECK, **_rates([])})
                continue
            try:
                trials = await self._run_case(case, arm, label)
            except CommitGone as error:
                rows.append({"case": case.id, "skipped": str(error), **_rates([])})
                continue
            runs = {trial.id: _word(trial, passed) for trial, passed in trials}
            rows.append({"case": case.id, **_rates(trials), "runs": runs})
            done += trials
        hooks = self._catches([trial for trial, _ in done], arm)
        report = {"setup": label, **_rates(done), "cases": rows, "hooks": hooks}
        report["worse"] = self._worse(report)
        if report["trials"]:
            remember(self.project.root, "evaluations", report)
        return report

    def _guards_of(self, case: Case) -> list[Guard]:
        return [rule.guard for rule in self.project.rules if rule.guard and rule.table.case == case.id]

    async def _run_case(self, case: Case, arm: Arm, label: str) -> list[tuple[Trial, bool]]:
        own = self._guards_of(case)
        # A guard that is left out still watches, to tell whether its mistake was made.
        only_watch = "guards" in arm.without or isinstance(arm.model, Program)
        watched = [guard for guard in own if guard.id in arm.without or only_watch]
        hidden = HiddenRules.of(self.project, [rule.id for rule in self.project.rules if rule.id in arm.without])
        arm = replace(arm, hidden=hidden, watched=watched)
        if only_watch:
            every_guard = [rule.guard for rule in self.project.rules if rule.guard]
            arm = replace(arm, watched=every_guard, without=[name for name in arm.without if name != "guards"])
        trials: list[tuple[Trial, bool]] = []

        async def sample() -> Result:
            trial = await self.runner.run(case, template, arm, fork=False)
            passed = _passed(trial, own, watched)
            if passed and trial.checked is None and not trial.in_scope.issuperset(guard.id for guard in own):
                trial.void, passed = trial.void or "it has no check, and made no call within its guard's scope", False
            trials.append((trial, passed))
            self.show(f"{case.id} on {label}: trial {len(trials)}, {_word(trial, passed)} ({trial.id})")
            return "void" if trial.void else "clean"

        with trial_copy(case, self.project, at_the_mistake=False, hidden=arm.hidden) as template:
            await fill(Tally(), self.trials, sample, lambda: self.runner.limit.reached, self.jobs)
        return trials

    def _catches(self, trials: Sequence[Trial], arm: Arm) -> list[Report]:
        """How often each hook and guard caught something. One that never did is a candidate for removal."""
        hooks = [hook.name for hook in self.project.settings.hooks] + [hook.name for hook in self.project.claude.hooks]
        rows: list[Report] = []
        for name in dict.fromkeys(hooks):
            passed, failed = (sum(trial.hooks[name, failed] for trial in trials) for failed in (False, True))
            rows.append({"name": name, "kind": "hook", "ran": passed + failed, "firings": failed})
        for rule in self.project.rules:
            if rule.guard:
                rows.append(
                    {"name": rule.id, "kind": "guard", "firings": sum(trial.fired[rule.id] for trial in trials)}
                )
        in_use = [row for row in rows if row["name"] not in arm.without and f"{row['kind']}s" not in arm.without]
        idle = [row for row in in_use if trials and row["kind"] == "hook" and not row["firings"]]
        return [row | {"candidate_for_removal": row in idle} for row in in_use]

    def _worse(self, report: Report) -> list[Report]:
        """The cases that did worse than in their last evaluation with this set-up."""
        last: dict[str, Report] = {}
        for earlier in recall(self.project.root, "evaluations"):
            if earlier["setup"] == report["setup"]:
                last |= {row["case"]: row for row in earlier["cases"] if row["trials"]}
        pairs = [(row, last[row["case"]]) for row in report["cases"] if row["trials"] and row["case"] in last]
        return [
            {"case": now["case"], **compared(now, then)} for now, then in pairs if now["pass_rate"] < then["pass_rate"]
        ]


def compared(now: Report, then: Report) -> Report:
    """Compare two pass rates. `p` is the one-sided p-value for the difference, whichever way it lies."""
    counts = [(report["passed"], report["trials"]) for report in (now, then)]
    p = min(p_lower(*counts[0], *counts[1]), p_lower(*counts[1], *counts[0]))
    return {"now": "{} of {}".format(*counts[0]), "before": "{} of {}".format(*counts[1]), "p": round(p, 4)}


def _passed(trial: Trial, own: Sequence[Guard], watched: Sequence[Guard]) -> bool:
    """Whether a trial passed. With a check, a mistake that its guard caught is forgiven; with none, it isn't."""
    telling = own if trial.checked is None else watched
    fired = any(trial.fired[guard.id] for guard in telling)
    return trial.status == "completed" and trial.checked is not False and not fired


def _word(trial: Trial, passed: bool) -> str:
    if trial.void:
        return f"void: {trial.void}"
    if trial.refused_by and trial.status != "completed":
        return f"{trial.status}: the hook {trial.refused_by} refused its answer"
    return "passed" if passed else "failed, though it said it was done" if trial.status == "completed" else trial.status


def _rates(trials: Sequence[tuple[Trial, bool]]) -> Report:
    valid = [(trial, passed) for trial, passed in trials if not trial.void]
    passed, costs = sum(passed for _, passed in valid), [trial.cost for trial, _ in trials]
    return {
        "trials": len(valid),
        "passed": passed,
        "pass_rate": round(passed / len(valid), 4) if valid else None,
        "interval": interval(passed, len(valid)),
        "false_done": sum(trial.status == "completed" and trial.checked is False for trial, _ in valid),
        "void": len(trials) - len(valid),
        "cost": None if None in costs else round(sum(filter(None, costs)), 6),
    }
