"""`sprag ablate`: does a model still make a rule's mistake, with its line and without?"""

import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from typing import Any

from sprag.core.messages import Model
from sprag.core.protocols import Journal
from sprag.errors import SpragError
from sprag.project import Project
from sprag.project.settings import Rule
from sprag.ratchet.agent_trials import Program
from sprag.ratchet.cases import Case, Conversation, Reproduction, file_of, load_cases
from sprag.ratchet.instructions import instruction_files, rule_lines
from sprag.ratchet.records import recall, remember
from sprag.ratchet.rules import firings
from sprag.ratchet.shared_verdicts import committed_verdict, store_verdict
from sprag.ratchet.trial_copy import CommitGone, HiddenRules, trial_copy
from sprag.ratchet.trials import Arm, Trial, TrialRunner, estimate, trial_model
from sprag.ratchet.verdicts import TRIALS, Result, Tally, Verdict, decide, fill
from sprag.util.text import clip, short_hash

STEPS = 8
WHOLE_RUN_STEPS = 15  # a guess, for the estimate of cost
TRIES_TO_REPRODUCE = 10


@dataclass
class Ablation:
    """One rule's verdict on one model. `proposal` is the command that acts on it, if there is one."""

    rule: str
    model: str
    case: str
    verdict: Verdict = "inconclusive"
    reason: str = ""
    with_line: Tally = field(default_factory=Tally)
    without_line: Tally = field(default_factory=Tally)
    reproduced: bool = False
    steps: int | None = None
    proposal: str | None = None
    made_up: bool = False

    def as_json(self) -> dict[str, Any]:
        tallies = {"with_line": self.with_line, "without_line": self.without_line}
        arms = {name: asdict(tally) | {"upper_bound": round(tally.bound, 4)} for name, tally in tallies.items()}
        kind = "made-up case" if self.made_up else "case"
        return asdict(self) | arms | {"scope": f"This speaks for the {kind} {self.case or self.rule} alone."}


@dataclass
class Ablator:
    """Runs a rule's trials. `journal` holds the real runs. `connect` gives the model for a name.

    The trials stop as soon as the verdict is certain, and a committed one is used again, unless `full`.
    """

    project: Project
    journal: Journal
    runner: TrialRunner
    trials: int = TRIALS
    steps: int = STEPS
    from_start: bool = False
    resume: bool = False
    full: bool = False
    jobs: int = 4
    show: Callable[[str], None] = lambda text: None
    connect: Callable[[Project, str], Model] = trial_model

    def estimate(self, rule: Rule, model: Model) -> float | None:
        case = load_cases(self.project).get(rule.table.case)
        if case is None or self._obstacle(rule, case, model) or self._committed(rule, case, model):
            return 0.0
        conversation = case.part(Conversation) if self._forks(case, model) else None
        steps = self.steps if conversation else WHOLE_RUN_STEPS
        return estimate(model, 2 * self.trials, steps, conversation.messages if conversation else ())

    def _forks(self, case: Case, model: Model) -> bool:
        """Another agent can't take over a conversation, and a made-up case has none."""
        return not (self.from_start or case.table.made_up or isinstance(model, Program))

    def _setup(self, rule: Rule, case: Case, model: Model) -> str:
        """A hash of what a verdict rests on, which is the same in every clone."""
        lines = [line.advice for line in rule_lines(self.project) if rule.id in line.rules]
        steps = self.steps if self._forks(case, model) else None
        return short_hash(
            repr([rule.guard and rule.guard.fingerprint, lines, case.table.model_dump(exclude_defaults=True), steps])
        )

    def _committed(self, rule: Rule, case: Case, model: Model) -> dict[str, Any] | None:
        return (
            None if self.full else committed_verdict(self.project, rule.id, model.name, self._setup(rule, case, model))
        )

    def _obstacle(self, rule: Rule, case: Case | None, model: Model) -> str | None:
        if rule.guard is None:
            return (
                "The rule has no guard to recognise the mistake. Give its case a check, and use `sprag eval --without`."
            )
        if case is None:
            return "The rule has no case to rerun."
        if self._forks(case, model) and case.part(Conversation) is None:
            return "The case has no conversation to fork. Use --from-start."
        return None

    async def ablate(self, rule: Rule, model: Model) -> Ablation:
        case = load_cases(self.project).get(rule.table.case)
        found = Ablation(rule.id, model.name, rule.table.case)
        if (obstacle := self._obstacle(rule, case, model)) or case is None:
            return replace(found, reason=str(obstacle))
        found.steps, found.made_up = self.steps if self._forks(case, model) else None, case.table.made_up
        real = sum(
            firing.model in (model.name, model.name.partition(":")[0])
            for firing in firings(self.journal, self.project)[rule.id]
        )
        if (known := self._committed(rule, case, model)) and not (real and known["verdict"] == "obsolete"):
            reason = f"Committed on {known['time'][:10]}, so no trial was run; --full runs them. {known['reason']}"
            return self._with_proposal(rule, replace(found, verdict=known["verdict"], reason=reason))
        # One mistake with the line makes it needed. After none, one mistake without it shows that the line suffices.
        try:
            await self._sample(
                rule, case, model, found.with_line, self.trials, with_line=True, until_seen=not self.full
            )
            if self.full or not found.with_line.mistakes:
                await self._sample(
                    rule, case, model, found.without_line, self.trials, with_line=False, until_seen=not self.full
                )
        except CommitGone as error:
            return replace(found, reason=str(error))
        if found.with_line.mistakes or found.without_line.mistakes:
            self._note_reproduction(rule, case, model)
        why_not = ""
        if found.with_line.clear and found.without_line.clear and not self.is_reproduced(rule, case):
            why_not = await self.reproduce(rule, case, unless=model)
        found.reproduced = self.is_reproduced(rule, case)
        found.verdict, reason = decide(
            found.with_line, found.without_line, reproduced=found.reproduced, real_firings=real
        )
        spent = "The cost limit was reached; --resume goes on from here." if self.runner.limit.reached else ""
        found.reason = " ".join(filter(None, [reason, why_not, spent]))
        remember(self.project.root, "verdicts", self._with_proposal(rule, found).as_json())
        if found.verdict != "inconclusive":
            store_verdict(self.project, found.as_json(), self._setup(rule, case, model))
        return found

    def _with_proposal(self, rule: Rule, found: Ablation) -> Ablation:
        if found.verdict == "obsolete" and not rule.table.keep:
            found.proposal = f"sprag rules retire {rule.id}" + (" --guard" if rule.table.retired else "")
        return found

    def is_reproduced(self, rule: Rule, case: Case) -> bool:
        known = case.part(Reproduction)
        return bool(known and rule.guard and known.guard == rule.guard.fingerprint)

    async def reproduce(self, rule: Rule, case: Case, unless: Model | None = None) -> str:
        """Fork the case on the incident's own model until the mistake shows. Say why it didn't, if it didn't."""
        if not case.table.model or (unless and unless.name == case.table.model):
            return "Run this once with a model that makes the mistake."
        tally = Tally()
        try:
            model = self.connect(self.project, case.table.model)
            await self._sample(rule, case, model, tally, TRIES_TO_REPRODUCE, with_line=False, until_seen=True)
        except SpragError as error:
            return f"The incident's model couldn't be tried: {error}"
        if tally.mistakes:
            self._note_reproduction(rule, case, model)
            return ""
        return f"The incident's model, {model.name}, made it in {tally} trials."

    def _note_reproduction(self, rule: Rule, case: Case, model: Model) -> None:
        """Note in the case that the model made the mistake, since it may be gone when a newer one is tried."""
        if rule.guard and not self.is_reproduced(rule, case):
            note = Reproduction(guard=rule.guard.fingerprint, model=model.name, date=str(date.today()))
            (case.folder / file_of(Reproduction)).unlink(missing_ok=True)
            (case.folder / file_of(Reproduction)).write_text(note.model_dump_json(indent=1) + "\n")

    async def _sample(
        self,
        rule: Rule,
        case: Case,
        model: Model,
        tally: Tally,
        wanted: int,
        *,
        with_line: bool,
        until_seen: bool = False,
    ) -> None:
        assert rule.guard
        hidden = HiddenRules() if with_line else HiddenRules.of(self.project, [rule.id])
        hidden = replace(hidden, texts=[*hidden.texts, *([] if with_line else filter(None, [rule.guard.message]))])
        forks = self._forks(case, model)
        arm = Arm(model, hidden.ids, [rule.guard], hidden, self.steps if forks else None)
        entry = self._earlier(rule, case, arm, tally)
        label = f"{rule.id} on {model.name}, {'with' if with_line else 'without'} the line"

        async def sample() -> Result:
            trial = await self.runner.run(case, template, arm, fork=forks, until=rule.id)
            result = _result(trial, rule)
            if not self.runner.limit.reached or result != "void":
                remember(self.project.root, "trials", entry | {"trial": trial.id, "result": result})
            why = f" ({trial.void})" if result == "void" else ""
            if result == "unfinished" and trial.refused_by:
                tally.refused_by, why = trial.refused_by, f" ({trial.id})"
            self.show(f"{label}: trial {tally.trials + tally.void + 1}, {result}{why}")
            return result

        def stop() -> bool:
            return self.runner.limit.reached or (until_seen and tally.mistakes > 0)

        with trial_copy(case, self.project, at_the_mistake=forks, hidden=hidden) as template:
            # Where the mistake is common, the first trial settles it, so that one runs alone.
            if until_seen:
                await fill(tally, min(wanted, 1), sample, stop, 1)
            await fill(tally, wanted, sample, stop, self.jobs)

    def _earlier(self, rule: Rule, case: Case, arm: Arm, tally: Tally) -> dict[str, Any]:
        """On `resume`, count the valid trials of the last series with this set-up. Return this series' label."""
        texts = [path.read_bytes() for path in (*instruction_files(self.project), *sorted(case.folder.glob("[!r]*.*")))]
        setup = short_hash(repr([rule.id, arm.watched[0].fingerprint, arm.model.name, arm.without, arm.steps, texts]))
        earlier = [entry for entry in recall(self.project.root, "trials") if self.resume and entry["setup"] == setup]
        series = earlier[-1]["series"] if earlier else secrets.token_hex(4)
        for entry in earlier:
            if entry["series"] == series and entry["result"] != "void":
                tally.add(entry["result"])
        return {"setup": setup, "series": series}


def _result(trial: Trial, rule: Rule) -> Result:
    """Classify a trial. A mistake always counts; a clean trial must have had its full chance to make one."""
    if trial.fired[rule.id]:
        return "mistake"
    if trial.status == "failed":
        trial.void = trial.void or clip(trial.said, 300)
    elif trial.errors or trial.hooks[rule.id, True]:
        trial.void = trial.void or "it had an error"
    elif rule.id not in trial.in_scope:
        trial.void = trial.void or "it made no call within the guard's scope"
    # A mistake can come after any number of harmless calls.
    return "void" if trial.void else "clean" if trial.status == "completed" else "unfinished"
