"""Turning a mistake into a rule, a guard and a case. Nothing is saved until the guard has been proved."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

import tomlkit

from sprag.agent import default_layers
from sprag.checks.guard import Guard
from sprag.core.effects import Effect
from sprag.core.messages import Model
from sprag.errors import SpragError, UsageError
from sprag.project import Project
from sprag.project.settings import Example, checked_name
from sprag.ratchet.backtest import Backtest, RecordedCall, RecordedRun, backtest
from sprag.ratchet.cases import Case, Incident, cases_folder
from sprag.ratchet.check import example, fires, wrong_examples
from sprag.ratchet.cutting import CaseBuilder, UnsavedCase
from sprag.ratchet.drafting import Draft, draft
from sprag.ratchet.rules import append_line, file_for_lines, line_for, rule_lines
from sprag.util.paths import child

_MOST_CANDIDATES = 30


@dataclass(frozen=True)
class Proposal:
    """What the user or a model proposes. With no `rule` it is only a case; with an empty `guard`, only a line."""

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

    def filled_from(self, draft: Draft) -> "Proposal":
        """Fill in from a draft what the user didn't give."""
        guard = draft.model_dump(include={"adds", "command", "protects", *(["files"] if draft.adds else [])})
        return replace(
            self,
            id=self.id or "-".join(draft.id.lower().split()),
            rule=self.rule or draft.rule,
            incident=self.incident or draft.incident,
            guard=self.guard or {key: value for key, value in guard.items() if value},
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


class Learner:
    def __init__(self, project: Project, record: RecordedRun) -> None:
        self.project = project
        self.record = record

    async def drafted(self, model: Model, given: Proposal, complaint: str) -> Proposal:
        """The proposal, with the rest drafted by a model until it holds."""
        found = await draft(model, self.record, complaint, lambda it: self._objection(given.filled_from(it)))
        return given.filled_from(found)

    def _objection(self, proposal: Proposal) -> str | None:
        try:
            self.prove(proposal, with_backtest=False)
        except SpragError as error:
            return str(error)
        return None

    def prove(self, proposal: Proposal, *, with_backtest: bool = True) -> Lesson:
        """Raise unless the guard fires on the incident as it will be stored, and judges each example rightly."""
        id = self._free(proposal.id)
        builder = CaseBuilder(self.project, self.record, proposal.include)
        advice = builder.masked(proposal.rule)
        line = line_for(id, advice) if advice else ""
        guard = (
            Guard.from_table(id, {"message": " ".join(advice.split()), **proposal.guard}) if proposal.guard else None
        )
        made, effect = self._incident(proposal, guard)
        cut = builder.make(made, effect, guard, proposal.check)
        examples = self._examples(proposal, guard, effect) if guard and effect else []
        examples = [Example.model_validate(builder.shareable(given.model_dump())) for given in examples]
        if guard:
            with _temporary_case(cut) as case:
                stored = case.part(Incident)
                if not (stored and fires(guard, stored.effect.whole(), self.project, case)):
                    raise SpragError(
                        "The guard matches only a secret or a path of this machine, which a case can't hold."
                    )
                if problems := wrong_examples(guard, examples, self.project, case):
                    raise SpragError("\n".join(problems))
        incident = builder.shareable(proposal.incident or _describe(made, self.record))
        past = backtest(self.record.journal, self.project, [guard]) if guard and with_backtest else None
        rule_file = _rule_file(id, incident, proposal, guard, examples) if line else ""
        return Lesson(id, line, rule_file, guard, made, examples, cut, past)

    def _free(self, name: str) -> str:
        id = checked_name(name)
        taken = {line.rule for line in rule_lines(self.project)} | {rule.id for rule in self.project.rules}
        if id in taken or child(cases_folder(self.project), id):
            raise UsageError(f"A rule or case named {id} exists already. Choose another id.")
        names = [name for layer in default_layers() for name in layer.names()]
        if id in ("sandbox", *names, *(hook.name for hook in self.project.settings.hooks)):
            raise UsageError(f"{id} is the name of a layer or a hook. Choose another id.")
        return id

    def _incident(self, proposal: Proposal, guard: Guard | None) -> tuple[RecordedCall | None, Effect | None]:
        if proposal.step is not None and not 1 <= proposal.step <= self.record.summary.steps:
            raise UsageError(f"The run has no step {proposal.step}: it has {self.record.summary.steps}.")
        effects = self.record.effects([guard] if guard else [])
        candidates = [(made, effect) for made, effect in effects if proposal.step in (None, made.step)]
        if guard is None:
            return candidates[0] if candidates and proposal.step else (None, None)
        if guard.run:
            candidates = [(made, effect) for made, effect in candidates if effect.files or guard.on != "after_edit"]
        for made, effect in candidates[:_MOST_CANDIDATES] if guard.run else candidates:
            if self._would_fire(guard, made, effect):
                return made, effect
        where = f"step {proposal.step}" if proposal.step else f"any of the run's {len(self.record.calls)} calls"
        raise SpragError(f"The guard would not have caught the incident: it doesn't fire on {where}.")

    def _would_fire(self, guard: Guard, made: RecordedCall, effect: Effect) -> bool:
        if not guard.run:
            return bool(guard.hits(effect)) and fires(guard, effect, self.project, None)
        with _temporary_case(CaseBuilder(self.project, self.record).make(made, effect, guard, "")) as case:
            return fires(guard, effect, self.project, case)

    def _examples(self, proposal: Proposal, guard: Guard, effect: Effect) -> list[Example]:
        hits = guard.hits(effect)
        paths = [hit.path for hit in hits] + [file.path for file in effect.files if guard.covers(file.path)]
        path = next(filter(None, paths), "example.txt")
        block = [*proposal.block] or [hit.line or hit.path or effect.command for hit in hits[:1]]
        texts = [*(("block", text) for text in block), *(("allow", text) for text in proposal.allow)]
        return [example(guard, expect, text, path) for expect, text in dict.fromkeys(texts)]

    def save(self, lesson: Lesson) -> None:
        """Write the case, the rule and the line. The line goes last, so that no marker lacks its rule."""
        instructions = file_for_lines(self.project) if lesson.line else None
        cases = cases_folder(self.project)
        unsaved = cases / f".{lesson.id}.new"
        shutil.rmtree(unsaved, ignore_errors=True)
        _write_case(unsaved, lesson.cut)
        unsaved.rename(cases / lesson.id)
        if instructions:
            rules = child(cases.parent, "rules") or cases.parent / "rules"
            rules.mkdir(exist_ok=True)
            (rules / f"{lesson.id}.toml").write_text(lesson.rule_file, encoding="utf-8")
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
    return f"A {made.call.name} call at step {made.step} of: {task}" if made else f"In the run of: {task}"


def _rule_file(id: str, incident: str, proposal: Proposal, guard: Guard | None, examples: Sequence[Example]) -> str:
    facts = {"added": date.today(), "incident": incident, "case": id, "keep": proposal.keep}
    document: dict[str, Any] = {"version": 1, **facts}
    if guard:
        document["guard"] = {"message": guard.message} | {key: _plain(value) for key, value in proposal.guard.items()}
    for given in examples:
        input = tomlkit.inline_table()
        input.update(given.input)
        document.setdefault("examples", []).append({"expect": given.expect, "tool": given.tool, "input": input})
    return tomlkit.dumps(document)


def _plain(value: Any) -> Any:
    """Make a regular expression a literal string, so that it has no doubled backslashes."""
    literal = isinstance(value, str) and "\\" in value and "'" not in value and value.isprintable()
    return tomlkit.string(value, literal=True) if literal else value
