"""What past sessions show, in any agent: rules kept and broken, failures, and where the user stepped in."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from sprag.checks.foresight import foreseen, rebased
from sprag.checks.guard import STOP, Guard, Hit, hits_told_in
from sprag.core.effects import Effect
from sprag.core.history import Summary
from sprag.core.messages import ToolResult
from sprag.core.protocols import Journal
from sprag.project import Project
from sprag.ratchet.agents.base import Outcome, OwnCall
from sprag.ratchet.backtest import RecordedRun, project_runs
from sprag.ratchet.records import cached
from sprag.ratchet.replay import Record, Replay
from sprag.ratchet.transcripts import Round, Transcript
from sprag.shell.line import parse
from sprag.tools.effects import effect_of
from sprag.util.text import Secrets, without_colours

Progress = Callable[[int, int], None]
_AN_ERROR = re.compile(
    r"(?i)error|not found|no such|denied|cannot|can't|unknown|invalid|fatal|unable|not exist|refused|failed to"
)
# Claude Code cancels the other calls of a reply when one fails, which is no failure of their own.
_KNOCK_ON = "Sibling tool call"
_VARIES = re.compile(r"\S*/\S+|\b[0-9a-f]{7,}\b|\d+")
_HOW = {"interrupt": "interrupted", "queued": "spoke up"}
_MOST_FAILURES = 200


@dataclass(frozen=True)
class Correction:
    """The user stepped in: `how` is "interrupted", "refused" or "spoke up". `doing` is the agent's latest call."""

    time: int
    run: str
    step: int
    how: str
    doing: str
    said: str


@dataclass
class Session:
    """`records` are by the guard's fingerprint. `failures` gives a count and an example for each kind of error."""

    run: str
    agent: str
    calls: int = 0
    records: dict[str, Record] = field(default_factory=dict)
    corrections: list[Correction] = field(default_factory=list)
    failures: dict[str, tuple[int, str]] = field(default_factory=dict)


def record_in(past: Iterable[Session], guard: Guard) -> Record:
    return Record.of(session.records.get(guard.fingerprint, Record()) for session in past)


class _Tally:
    def __init__(self, session: Session, guards: Sequence[Guard]) -> None:
        self.session, self.secrets = session, Secrets()
        self.replay = Replay([replace(guard, id=guard.fingerprint) for guard in guards], lenient=True)
        self.guards, self.doing = {guard.id: guard for guard in guards}, ""
        self.refused_last_stop: set[str] = set()
        session.records = {guard.fingerprint: Record() for guard in guards}

    def safe(self, text: str, room: int) -> str:
        line = " ".join(self.secrets.mask_for_others(text[:20_000]).split())
        return line if len(line) <= room else f"{line[:room]}…"

    def take(
        self, effect: Effect, time: int, step: int, *, exact: bool = False, is_ours: bool = True, feedback: str = ""
    ) -> None:
        """`feedback` is what hooks said after the call. It alone shows what a script wrote."""
        result = effect.result
        if effect.tool:
            self.session.calls += 1
            self.doing = effect.command or f"{effect.tool} {next(iter(effect.paths), '')}".strip()
        error = result.text if result and result.is_error and not result.denied else ""
        # A call that a guard refused has no exit code. It is a break, since the agent tried it, and no failure.
        refusals = hits_told_in(error) if result and result.exit_code is None else {}
        if error and not refusals:
            self._note_failure(error)
        told = self._by_fingerprint(refusals | hits_told_in(feedback))
        if refusals or (is_ours and not (effect.edit and error)):
            self._count(effect, told, time, step)
            self.replay.note(effect, exact=exact)
            self.replay.refused(told)
        elif told:
            self._count(Effect(), told, time, step)

    def stopped(self, answer: Round, feedback: str = "") -> None:
        """A fault counts once, however many stops are refused for it. One in a file was counted with its call."""
        told = hits_told_in(feedback)
        waiting = {id for id, guard in self.guards.items() if guard.waits_for_the_stop} - self.refused_last_stop
        self.refused_last_stop = set(told)
        new = self._by_fingerprint({id: told[id] for id in waiting & told.keys()})
        self._count(STOP, new, int(answer.time.timestamp()), answer.step)

    def _by_fingerprint(self, refusals: Mapping[str, list[Hit]]) -> dict[str, list[Hit]]:
        return {self.guards[id].fingerprint: hits for id, hits in refusals.items() if id in self.guards}

    def _count(self, effect: Effect, told: dict[str, list[Hit]], time: int, step: int) -> None:
        """What the guards said at the time goes before what can be worked out from the record."""
        for fingerprint, hits in (self.replay.judge(effect) | told).items():
            evidence = self.safe(hits[0].evidence, 240) if hits else ""
            self.session.records[fingerprint].add(hits, time, self.session.run, step, evidence)

    def _note_failure(self, text: str) -> None:
        rows = (
            re.sub(r"</?\w+>", "", row).strip()
            for row in without_colours(text[:4000] + "\n" + text[-2000:]).splitlines()
        )
        row = next((row for row in rows if _AN_ERROR.search(row) and _KNOCK_ON not in row), None)
        if row and len(self.session.failures) < _MOST_FAILURES:
            example = self.safe(row, 160)
            kind = _VARIES.sub("…", example)
            self.session.failures[kind] = (self.session.failures.get(kind, (0, ""))[0] + 1, example)

    def corrected(self, time: int, step: int, how: str, said: str) -> None:
        found = Correction(time, self.session.run, step, how, self.safe(self.doing, 120), self.safe(said, 400))
        self.session.corrections.append(found)


def sessions(
    journal: Journal, project: Project, transcripts: Sequence[Transcript], guards: Sequence[Guard], progress: Progress
) -> Iterator[Session]:
    """The transcripts, then Sprag's own runs. What each shows is kept, until it or the guards change."""
    guards = list({guard.fingerprint: guard for guard in guards if not guard.run}.values())
    known, runs, seen = sorted((it.fingerprint, it.id) for it in guards), project_runs(journal, project), set()
    for number, transcript in enumerate(transcripts):
        progress(number, len(transcripts) + len(runs))
        stats = [path.stat() for path in (transcript.path, *transcript.agent.asides(transcript.path))]
        state = [known, [(it.st_size, it.st_mtime_ns) for it in stats]]
        session = cached(
            project.root, str(transcript.path), state, Session, partial(_of_transcript, project, transcript, guards)
        )
        if session.run and session.run not in seen:
            seen.add(session.run)
            yield session
    for number, run in enumerate(runs, start=len(transcripts)):
        progress(number, len(transcripts) + len(runs))
        if run.id not in seen:
            state = [known, [run.steps, run.status]]
            yield cached(project.root, run.id, state, Session, partial(_of_run, journal, run, project, guards))


def _of_run(journal: Journal, run: Summary, project: Project, guards: Sequence[Guard]) -> Session:
    record = RecordedRun(journal, run, project.base)
    tally = _Tally(Session(record.summary.id, "Sprag"), guards)
    for made, effect in record.moments(guards, with_results=True):
        time = int(made.time.timestamp())
        tally.take(effect, time, made.step, exact=made.changes is not None)
        if effect.result and effect.result.denied:
            tally.corrected(time, made.step, "refused", effect.result.from_user)
    return tally.session


def _of_transcript(project: Project, transcript: Transcript, guards: Sequence[Guard]) -> Session:
    tally = _Tally(Session(transcript.run_id(project.root), transcript.agent.title), guards)
    # How the user has stopped the agent, while their words are still to come; and a reply that may be its last.
    stopped, top = "", None
    answer: Round | None = None
    for round in transcript.rounds(with_asides=True):
        time, message = int(round.time.timestamp()), round.message
        if answer and message and (message.kind == "user" or hits_told_in(message.text)):
            tally.stopped(answer, message.text if message.kind == "harness" else "")
            answer = None
        if message and message.kind != "harness":
            answer = None
            if message.kind != "interrupt" and (stopped or (message.kind == "queued" and round.step)):
                tally.corrected(time, round.step, stopped or _HOW[message.kind], message.text)
            stopped = (stopped or _HOW[message.kind]) if message.kind == "interrupt" else ""
        elif round.turn:
            if stopped and round.calls:
                tally.corrected(time, round.step - 1, stopped, "")
                stopped = ""
            answer = answer if round.source.aside else None if round.calls else round
            top = top or _top_of(round.source.folder, project.root)
            for id, effect, is_ours in effects_in(round, top, project):
                tally.take(effect, time, round.step, is_ours=is_ours, feedback=round.feedback.get(id, ""))
                outcome = round.results.get(id)
                if outcome and outcome.denied and outcome.said:
                    tally.corrected(time, round.step, "refused", outcome.said)
                elif outcome and outcome.denied:
                    stopped = "refused"
    if answer:
        tally.stopped(answer)
    if stopped:
        tally.corrected(time, round.step, stopped, "")
    return tally.session


def effects_in(round: Round, top: Path, project: Project) -> Iterator[tuple[str, Effect, bool]]:
    """For each call of a round made in a checkout at `top`: its id, its effect, and whether it was in the project."""
    folder = Path(round.source.folder or top)
    if (own := _top_of(str(folder), project.root)) != top and (
        own.is_relative_to(project.root) or "worktrees" in str(own)
    ):
        top = own
    prefix = os.path.relpath(folder, top / project.base.relative_to(project.root))
    for id, calls in round.calls.items():
        if calls:
            effect = rebased(_effect_of(calls, round.results.get(id), folder), prefix)
            yield id, effect, not _leaves(effect.command, folder, top)


def _effect_of(calls: Sequence[OwnCall], outcome: Outcome | None, folder: Path) -> Effect:
    effects = []
    for effect in (effect_of(*call) for call in calls):
        is_replaced = outcome and outcome.original and effect.edit and effect.edit.old is None
        effects.append(foreseen(effect, folder, (lambda _: outcome and outcome.original) if is_replaced else None))
    files = [file for effect in effects for file in effect.files]
    result = outcome and ToolResult(
        outcome.text or " ", is_error=outcome.is_error, exit_code=outcome.exit_code, denied=outcome.denied
    )
    return replace(effects[0], result=result).with_files(files)


def _leaves(line: str, folder: Path, top: Path) -> bool:
    """Whether any of a line works somewhere else, such as in a scratch repository."""
    commands = parse(line).commands if line else ()
    moves: Iterable[str] = (
        it.words[2] if it.program == "git" else it.words[-1]
        for it in commands
        if (it.program in ("cd", "pushd") and it.operands) or (it.words[:2] == ("git", "-C") and it.words[2:])
    )
    places = [
        Path(os.path.normpath(folder / os.path.expanduser(move))) for move in moves if not move.startswith("$(")
    ] or [folder]
    return any("$" in str(place) or not place.is_relative_to(top) for place in places)


def _is_a_worktree(folder: Path) -> bool:
    return b"/worktrees/" in (folder / ".git").read_bytes()


@lru_cache(maxsize=256)
def _top_of(folder: str, root: Path) -> Path:
    """The top of the checkout that a session began in. That may be a worktree, or be gone, or be on another machine."""
    path = Path(folder or root)
    if worktree := next(
        (it for it in (path, *path.parents) if os.path.isfile(it / ".git") and _is_a_worktree(it)), None
    ):
        return worktree
    if path.is_relative_to(root) and "worktrees" not in str(path.relative_to(root)):
        return root
    for top in reversed(path.parents):
        rest = path.relative_to(top)
        if (root / rest).is_dir() and "worktrees" not in str(rest):
            return top
    return path
