"""When the model fails at a task, undoes its work and lets it start again with a fresh context."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sprag.checks.layer import is_tracked, judge_jobs
from sprag.core import events
from sprag.core.effects import GitChange, to_files
from sprag.core.history import History
from sprag.core.layer import Layer, NextRun
from sprag.core.messages import Note
from sprag.core.run import Run, Setup, View
from sprag.errors import GaveUp, RunStopped, SpragError, Stuck, UsageError
from sprag.util.text import clip, some
from sprag.workspace.checkpoints import repository_of
from sprag.workspace.commands import shell_of
from sprag.workspace.git_state import INDEX
from sprag.workspace.jobs import JobEnded, JobStarted, jobs_of, stop_jobs
from sprag.workspace.undo import RunChanges, take_back

AFRESH = "You have tried this before, and failed. {state}\n{failures}\nStart again, and take another way."
UNDONE = "The changes to files have been undone{but}."
LASTING = "What these calls did may last, so check before you repeat one: {calls}."
NO_MORE = "{error}\nThere was no further attempt, because {why}"
MAYBE_YOURS = "some changes may be yours and not the agent's: {paths}. With --branch, none can be."
COMMITTED = "you have committed files that this one changed: {paths}."
_MOST_CALLS = 30


class AttemptFailed(events.Event):
    """The work since the event `since`, after step `to_step`, is to be undone. `lasting` are calls that can't be."""

    type: Literal["attempt_failed"] = "attempt_failed"
    reason: str
    since: int
    to_step: int
    changed: str = ""
    lasting: tuple[str, ...] = ()


class _Turn(View):
    """The work on the user's latest message: where it began, and the attempts that failed."""

    sees = (
        *(events.RunStarted, events.RunResumed, events.RunEnded),
        *(events.ModelCalled, events.PrefixStarted, AttemptFailed),
    )

    def __init__(self) -> None:
        self.steps = self.first_step = self.since = self.attempt_since = 0
        self.failures: list[AttemptFailed] = []
        # A failure after which the run has not yet started afresh.
        self.pending: AttemptFailed | None = None

    def apply(self, event: events.Event) -> None:
        match event:
            case events.ModelCalled():
                self.steps += 1
            case events.RunStarted() | events.RunResumed(message=str(), order=None) if not self.pending:
                self.first_step, self.since, self.attempt_since, self.failures = self.steps, event.seq, event.seq, []
            case AttemptFailed():
                self.pending = event
            case events.PrefixStarted(cause="attempt") if self.pending:
                self.failures.append(self.pending)
                self.pending, self.attempt_since = None, event.seq
            case events.RunEnded(status="failed" | "stopped"):
                self.pending = None


@dataclass(frozen=True)
class Attempts(Layer):
    """It goes around the agent's own layers, so one budget covers all attempts. The last one's work stays."""

    count: int
    is_spent: Callable[[Run], bool]

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if run.parent:
            return await next(run, setup)
        turn = run.view(_Turn)
        while True:
            if turn.pending:
                await self._start_afresh(run, turn.pending, turn.failures)
            try:
                return await next(run, setup)
            except (GaveUp, Stuck) as error:
                if (made := len(turn.failures) + 1) >= self.count:
                    raise type(error)(f"All {made} attempts failed. {error}") from None
                if self.is_spent(run):
                    raise type(error)(NO_MORE.format(error=error, why="the budget is spent.")) from None
                run.record(_failure(run, turn, str(error)), durable=True)
                await run.saved()

    async def _start_afresh(self, run: Run, failure: AttemptFailed, earlier: Sequence[AttemptFailed]) -> None:
        try:
            left = await _undo(run, failure) if run.workspace else []
        except SpragError as error:
            why = f"this one could not be undone. {error}" if not isinstance(error, UsageError) else str(error)
            raise RunStopped(NO_MORE.format(error=failure.reason, why=why)) from None
        failures = [*earlier, failure]
        before, said_since = _without_the_attempts(run, failure.since)
        note = Note(_what_failed(run, failures, left), self.name, topic=self.name)
        run.record(before.restarted("attempt", [*before.messages, *said_since, note]), durable=True)
        undone = f" {_undone(left)}" if failure.changed else ""
        news = f"Attempt {len(failures)} of {self.count} failed. {clip(failure.reason, 300)}"
        run.record(events.Notice(text=f"{news}\nStarting again with a fresh context.{undone}"))


def _failure(run: Run, turn: _Turn, reason: str) -> AttemptFailed:
    changed = [change.path for change in to_files(run.view(RunChanges).since(turn.first_step))]
    return AttemptFailed(
        reason=clip(reason, 1500),
        since=turn.since,
        to_step=turn.first_step,
        changed=some(list(dict.fromkeys(changed))),
        lasting=tuple(_lasting_calls(run, turn.attempt_since)),
    )


def _lasting_calls(run: Run, since: int) -> Iterator[str]:
    """The calls, a subagent's too, that may have done something outside the workspace."""
    tools = run.setup.tools
    children = [it.child for it in run.events(events.ChildStarted) if it.seq > since]
    for run_id, after in ((run.id, since), *((child, 0) for child in dict.fromkeys(children))):
        for call in (it.call for it in run.journal.read(run_id, after=after, only=[events.CallStarted])):
            is_harmless = call.name in tools and (
                run.is_read_only(call) or tools[call.name].resumable or is_tracked(run, call)
            )
            if call.approved or not is_harmless:
                yield clip(call.describe(), 200)


async def _undo(run: Run, failure: AttemptFailed) -> list[str]:
    """End the attempt's jobs and take back its changes. Return the paths that had to be left as they are."""

    def refuse(paths: Sequence[str]) -> None:
        raise UsageError(MAYBE_YOURS.format(paths=some(paths)))

    started = [it.job for it in run.events(JobStarted) if it.seq > failure.since]
    await stop_jobs(job for job in jobs_of(run) if job.id in started)
    await judge_jobs(run)
    for job in sorted(set(started) - {it.job for it in run.events(JobEnded)}):
        run.record(JobEnded(job=job))
    is_a_copy = shell_of(run).sandbox.original is not None
    if committed := await asyncio.to_thread(_committed_by_the_user, run, failure.to_step):
        raise UsageError(COMMITTED.format(paths=some(committed)))
    undone = events.Undone(to_step=failure.to_step, final=True)
    return (await take_back(run, undone, None if is_a_copy else refuse)).left


def _committed_by_the_user(run: Run, step: int) -> list[str]:
    """The attempt's files that someone else has committed. If the attempt has commits too, undo itself refuses."""
    made, heads = run.view(RunChanges), [it.commits[0] for it in run.events(events.CheckpointTaken) if it.commits]
    in_git = [it for at, it in made.standing if at > step and isinstance(it, GitChange)]
    if not heads or any(not it.name.startswith(INDEX) for it in in_git):
        return []
    since_then = ["-C", str(run.files.root), "diff-tree", "-r", "--relative", "--name-only", "-z", heads[-1], "HEAD"]
    return sorted({it.name for it in made.since(step)}.intersection(repository_of(run).names(*since_then)))


def _without_the_attempts(run: Run, since: int) -> tuple[History, list[Note]]:
    """The conversation as it was before the model first answered the event `since`, and the user's words after."""
    before, said, has_answered = History(), list[Note](), False
    for event in run.journal.read(run.id):
        has_answered |= event.seq > since and isinstance(event, events.Replied)
        if not has_answered:
            before.apply(event)
            continue
        match event:
            case events.RunResumed(message=str(text)):
                said.append(Note.of(text, event.attached))
            case events.NoteAdded(note=note) if note.is_the_users:
                said.append(note)
            case events.CallFinished(result=result) if result.from_user:
                said.append(Note(result.from_user))
    return before, said


def _undone(left: Sequence[str]) -> str:
    return UNDONE.format(but=f", except in {some(left)}" if left else "")


def _what_failed(run: Run, failures: Sequence[AttemptFailed], left: Sequence[str]) -> str:
    lines = [
        f"Attempt {number}{f' changed {it.changed}' if it.changed else ''}. {it.reason}"
        for number, it in enumerate(failures, start=1)
    ]
    if calls := list(dict.fromkeys(call for it in failures for call in it.lasting)):
        more = f"; and {len(calls) - _MOST_CALLS} more" if len(calls) > _MOST_CALLS else ""
        lines.append(LASTING.format(calls="; ".join(calls[-_MOST_CALLS:]) + more))
    return AFRESH.format(state=_undone(left) if run.workspace else "", failures="\n".join(lines))
