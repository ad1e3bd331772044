"""Turning a mistake into a rule, a guard and a case. Nothing is saved until the guard has been proved."""

import asyncio
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sprag.checks.guard import KEYS, Guard
from sprag.checks.trail import Trail
from sprag.core.effects import Effect
from sprag.core.messages import Model
from sprag.errors import SpragError, UsageError
from sprag.project import Project
from sprag.project.settings import Example
from sprag.ratchet.backtest import Backtest, RecordedCall, RecordedRun, backtest
from sprag.ratchet.cases import Case, Incident, cases_folder
from sprag.ratchet.check import examples_of, fires, path_for, wrong_examples
from sprag.ratchet.cutting import CaseBuilder, UnsavedCase
from sprag.ratchet.drafting import Draft, draft
from sprag.ratchet.instructions import Line, append_line, file_for_lines, line_at, line_for, mark, rule_lines
from sprag.ratchet.replay import Replay
from sprag.ratchet.rules import free_id, rule_file, save_rule

_MOST_CANDIDATES = 30


@dataclass(frozen=True)
class Proposal:
    """What the user or a model proposes. With no `rule` it is only a case; with an empty `guard`, only a line.

    `line` is the place, as FILE:NUMBER, of an instruction that says it already.
    """

    id: str
    rule: str = ""
    incident: str = ""
    guard: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    block: Sequence[str] = ()
    allow: Sequence[str] = ()
    check: str = ""
    keep: bool = False
    include: Sequence[str] = ()
    line: str = ""

    def filled_from(self, draft: Draft) -> "Proposal":
        """Fill in from a draft what the user didn't give."""
        unused = {"files"} if draft.command or draft.protects or draft.commit_message else set()
        guard = draft.model_dump(include=set(KEYS) - unused, exclude_defaults=True)
        return replace(
            self,
            id=self.id or "-".join(draft.id.lower().split()),
            rule=self.rule or draft.rule,
            incident=self.incident or draft.incident,
            guard=self.guard or {key: value for key, value in guard.items() if value},
            line=self.line or ("" if self.rule else draft.line),
            step=self.step or draft.step,
            block=[*self.block, *draft.block],
            allow=[*self.allow, *draft.allow],
        )


@dataclass(frozen=True)
class Lesson:
    """A proved proposal, ready to be shown and saved."""

    id: str
    line: str
    rule_file: str
    guard: Guard | None
    mistake: RecordedCall | None
    examples: Sequence[Example]
    cut: UnsavedCase
    backtest: Backtest | None
    existing: Line | None = None


class Learner:
    def __init__(self, project: Project, record: RecordedRun) -> None:
        self.project = project
        self.record = record

    async def drafted(self, model: Model, given: Proposal, complaint: str) -> Proposal:
        """The proposal, with the rest drafted by a model until it holds."""
        lines = await asyncio.to_thread(list, rule_lines(self.project))
        found = await draft(model, self.record, lines, complaint, lambda it: self._objection(given.filled_from(it)))
        return given.filled_from(found)

    def _objection(self, proposal: Proposal) -> str | None:
        try:
            self.prove(proposal, with_backtest=False)
        except SpragError as error:
            return str(error)
        return None

    def prove(self, proposal: Proposal, *, with_backtest: bool = True) -> Lesson:
        """Raise unless the guard fires on the incident as it will be stored, and judges each example rightly."""
        lines = list(rule_lines(self.project))
        id, existing = free_id(self.project, proposal.id, lines), self._saying_it(proposal, lines)
        builder = CaseBuilder(self.project, self.record, proposal.include)
        advice = builder.masked(proposal.rule or (existing.advice if existing else ""))
        line = f"{existing.advice} <!-- sprag:{id} -->" if existing else line_for(id, advice) if advice else ""
        guard = (
            Guard.from_table(id, {"message": " ".join(advice.split()), **proposal.guard}) if proposal.guard else None
        )
        made, effect, changed = self._incident(proposal, guard)
        cut = builder.make(made, effect, guard, proposal.check, changed)
        examples = self._examples(proposal, guard, effect) if guard and effect else []
        examples = [Example.model_validate(builder.shareable(given.model_dump())) for given in examples]
        if guard:
            with _temporary_case(cut) as case:
                stored = case.part(Incident)
                if not (stored and fires(guard, stored.effect.whole(), self.project, case, stored.trail)):
                    raise SpragError(
                        "The guard matches only a secret or a path of this machine, which a case can't hold."
                    )
                if problems := wrong_examples(guard, examples, self.project, case):
                    raise SpragError("\n".join(problems))
        incident = builder.shareable(proposal.incident or _describe(made, self.record))
        past = backtest(self.record.journal, self.project, [guard]) if guard and with_backtest else None
        table = {"message": guard.message, **proposal.guard} if guard else {}
        text = rule_file({"incident": incident, "case": id, "keep": proposal.keep}, table, examples) if line else ""
        return Lesson(id, line, text, guard, made, examples, cut, past, existing)

    def _saying_it(self, proposal: Proposal, lines: Sequence[Line]) -> Line | None:
        """The line that the proposal names, or else one with the same words, which is not to be repeated."""
        if not proposal.line:
            words = re.findall(r"\w+", proposal.rule.lower())
            return next((line for line in lines if words and re.findall(r"\w+", line.advice.lower()) == words), None)
        file, _, number = proposal.line.rpartition(":")
        if not number.isdecimal():
            raise UsageError(f"{proposal.line!r} names no line. Write it as FILE:NUMBER, such as AGENTS.md:12.")
        return line_at(lines, self.project, file, int(number))

    def _incident(
        self, proposal: Proposal, guard: Guard | None
    ) -> tuple[RecordedCall | None, Effect | None, list[str]]:
        """The first call or stop that the guard fires on, with the guard's files that had changed by then."""
        if proposal.step is not None and not 1 <= proposal.step <= self.record.summary.steps:
            raise UsageError(f"The run has no step {proposal.step}: it has {self.record.summary.steps}.")
        guards, tried = [guard] if guard else [], 0
        replay = Replay(guards)
        for made, effect in self.record.moments(guards):
            # Whichever step the user points at, a guard that waits for the stop fires there.
            if proposal.step in (None, made.step) or (made in self.record.stops and made.step > (proposal.step or 0)):
                if guard is None:
                    return (made, effect, []) if proposal.step else (None, None, [])
                is_worth_a_run = (effect.files or guard.on != "after_edit") and tried < _MOST_CANDIDATES
                if not guard.run or is_worth_a_run:
                    tried += 1
                    if self._would_fire(guard, made, effect, replay.trail):
                        return made, effect, list(filter(guard.covers, replay.trail.changed))
            replay.note(effect, exact=made.changes is not None)
        if guard is None:
            return None, None, []
        where = f"step {proposal.step}" if proposal.step else f"any of the run's {len(self.record.calls)} calls"
        raise SpragError(f"The guard would not have caught the incident: it doesn't fire on {where}.")

    def _would_fire(self, guard: Guard, made: RecordedCall, effect: Effect, trail: Trail) -> bool:
        if not guard.run:
            return fires(guard, effect, self.project, None, trail)
        with _temporary_case(CaseBuilder(self.project, self.record).make(made, effect, guard, "")) as case:
            return fires(guard, effect, self.project, case)

    def _examples(self, proposal: Proposal, guard: Guard, effect: Effect) -> list[Example]:
        hits = guard.hits(effect)
        paths = [hit.path for hit in hits] + [file.path for file in effect.files if guard.covers(file.path)]
        path = next(filter(None, paths), path_for(guard))
        own = [] if guard.looks_at == "trail" else [hit.line or hit.path or effect.command for hit in hits[:1]]
        return examples_of(guard, proposal.block or own, proposal.allow, path)

    def save(self, lesson: Lesson) -> None:
        """Write the case, the rule and the line. The line goes last, so that no marker lacks its rule."""
        instructions = file_for_lines(self.project) if lesson.line and not lesson.existing else None
        cases = cases_folder(self.project)
        unsaved = cases / f".{lesson.id}.new"
        shutil.rmtree(unsaved, ignore_errors=True)
        _write_case(unsaved, lesson.cut)
        unsaved.rename(cases / lesson.id)
        if lesson.line:
            save_rule(self.project, lesson.id, lesson.rule_file)
        if lesson.existing:
            mark(lesson.existing, lesson.id)
        elif instructions:
            append_line(instructions, lesson.line)


@contextmanager
def _temporary_case(cut: UnsavedCase) -> Iterator[Case]:
    with tempfile.TemporaryDirectory(prefix="sprag-") as folder:
        yield _write_case(Path(folder, "case"), cut)


def _write_case(folder: Path, cut: UnsavedCase) -> Case:
    folder.mkdir(parents=True)
    for name, data in cut.files.items():
        (folder / name).write_bytes(data)
    if any(name.endswith(".patch") for name in cut.files):
        # Git must not convert a patch's line ends in a teammate's clone.
        (folder / ".gitattributes").write_text("*.patch -text\n")
    return Case.load(folder)


def _describe(made: RecordedCall | None, record: RecordedRun) -> str:
    task = " ".join(record.summary.task.split())[:120]
    if made in record.stops:
        return f"It stopped too soon, in the run of: {task}"
    return f"A {made.call.name} call at step {made.step} of: {task}" if made else f"In the run of: {task}"
