"""`sprag audit`: what a project's instructions cost, and how they have been kept. It writes nothing in the project."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from sprag.checks.guard import Guard
from sprag.core.protocols import Journal
from sprag.project import Project
from sprag.ratchet.adopt import Counts, commit_records, first_stated, proofs_by_pattern
from sprag.ratchet.instructions import Line, rule_lines, tokens_a_turn
from sprag.ratchet.records import recall, remember
from sprag.ratchet.replay import Record
from sprag.ratchet.sessions import Correction, Progress, Session, record_in, sessions
from sprag.ratchet.stale import Stale, stale_lines
from sprag.ratchet.transcripts import find_transcripts
from sprag.util.text import counted

NO_VERDICT = "A line with no breaks may be the very reason for that. Only `sprag ablate` can show that one can go."
_MOST_FAILURES = 10
_MOMENTS = {"stop": "stop", r"^git commit\b": "commit", r"^git push\b": "push", r"^gh pr create\b": "pull request"}


@dataclass(frozen=True)
class AuditedRule:
    """`chances` and `breaks` add up `sessions` and `commits`, from the time `since` which its line has been there.

    `unit` is what one chance in a session is. A rule that isn't `adopted` has a guard that a pattern drafted.
    """

    id: str
    text: str
    file: str | None
    line: int | None
    adopted: bool
    since: int | None
    tokens: int
    unit: str
    chances: int
    breaks: int
    sessions: Counts
    commits: Counts

    @property
    def tallies(self) -> list[tuple[Counts, str]]:
        """Each source that had a chance, with its figures in words."""
        sources = ((self.sessions, self.unit, "by agents"), (self.commits, "commit", "in git"))
        return [
            (it, f"{it.breaks} of {counted(it.chances, unit)} {where}") for it, unit, where in sources if it.chances
        ]


@dataclass(frozen=True)
class Failure:
    example: str
    runs: int
    times: int
    latest_run: str


@dataclass(frozen=True)
class Lead(Correction):
    """A correction, with the command that makes a rule of it."""

    learn: str


@dataclass(frozen=True)
class Audit:
    """`tokens` is what a turn costs in the dearest agent. `unguarded` counts the directives with no guard."""

    project: str
    tokens: int
    tokens_by_agent: dict[str, int]
    sessions: dict[str, int]
    calls: int
    rules: list[AuditedRule]
    unguarded: int
    stale: list[Stale]
    failures: list[Failure]
    corrections: list[Lead]

    @property
    def stale_lines(self) -> int:
        return len({(it.file, it.line) for it in self.stale})

    @property
    def source(self) -> str:
        read = ", ".join(f"{counted(count, 'session')} of {agent}" for agent, count in self.sessions.items())
        if not read:
            return "From git's history. No agent's transcripts of this project were found."
        return f"From {read}, with {self.calls:,} calls, and git's history."


def audit(journal: Journal, project: Project, path: Path | None, progress: Progress) -> Audit:
    """With a `path`, the transcripts are those there."""
    transcripts, lines = find_transcripts(project.root, path), list(rule_lines(project))
    if path and str(path.resolve()) not in [entry["path"] for entry in recall(project.root, "transcripts")]:
        remember(project.root, "transcripts", {"path": str(path.resolve())})
    marked = {id: line for line in lines for id in line.rules}
    guarded: list[tuple[Guard, Line | None]] = [
        (rule.guard, marked.get(rule.id)) for rule in project.rules if rule.guard
    ]
    guarded += [(proof.guard, proof.line) for proof in proofs_by_pattern(project, lines) if proof.guard]
    guards = [guard for guard, _ in guarded]
    past = list(sessions(journal, project, transcripts, guards, progress))
    commits, since = commit_records(project, guards), first_stated(project, guarded, lines)
    rules = [_audited(project, guard, line, since.get(guard.id), past, commits) for guard, line in guarded]
    tokens, spoken_for = tokens_a_turn(project), {line.place for _, line in guarded if line}
    corrections = sorted((it for session in past for it in session.corrections), key=lambda it: it.time, reverse=True)
    return Audit(
        project.root.name,
        max(tokens.values(), default=0),
        tokens,
        dict(Counter(session.agent for session in past)),
        sum(session.calls for session in past),
        sorted(rules, key=lambda rule: -rule.breaks),
        sum(line.is_directive and line.place not in spoken_for for line in lines),
        stale_lines(project, lines),
        _recurring(past),
        [Lead(**asdict(it), learn=_learn_command(it)) for it in corrections],
    )


def _audited(
    project: Project,
    guard: Guard,
    line: Line | None,
    since: int | None,
    past: Sequence[Session],
    commits: dict[str, Record],
) -> AuditedRule:
    in_sessions = record_in(past, guard)
    own, in_git = (Counts.of(it.since(since or 0)) for it in (in_sessions, commits.get(guard.fingerprint, Record())))
    units = {"command": "command", "message": "commit", "trail": _MOMENTS.get(guard.before or "stop", "chance")}
    return AuditedRule(
        id=guard.id,
        text=guard.message or (line.advice if line else guard.id),
        file=line.file if line else None,
        line=line.number if line else None,
        adopted=any(rule.id == guard.id for rule in project.rules),
        since=since,
        tokens=len(line.text) // 4 if line else 0,
        unit=units.get(guard.looks_at, "edit"),
        chances=own.chances + in_git.chances,
        breaks=own.breaks + in_git.breaks,
        sessions=own,
        commits=in_git,
    )


def _recurring(past: Sequence[Session]) -> list[Failure]:
    kinds = defaultdict(list)
    for session in past:
        for kind, (count, example) in session.failures.items():
            kinds[kind].append((count, example, session.run))
    found = [
        Failure(seen[-1][1], len(seen), sum(it[0] for it in seen), seen[-1][2])
        for seen in kinds.values()
        if len(seen) > 1
    ]
    return sorted(found, key=lambda it: (-it.runs, -it.times))[:_MOST_FAILURES]


def _learn_command(correction: Correction) -> str:
    step = ["--step", str(correction.step)] if correction.how == "refused" and correction.step else []
    words = "".join(filter(str.isprintable, correction.said[:160])).lstrip("- ")
    quoted = shlex.quote(words) if set(words) & set('$`\\!"') else f'"{words}"'
    return " ".join([shlex.join(["sprag", "learn", correction.run, *step]), *([quoted] if words else [])])
