"""The layer that drives every check, in a fixed order: rewrite, judge, ask, checkpoint, run, judge, revert once."""

import asyncio
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

from sprag.checks.aftermath import (
    Aftermath,
    judge_protected,
    reverted,
    taken_back_whole,
    with_hooks_changes,
    with_verdicts,
)
from sprag.checks.check import RULE, Ask, Check, Comment, Fail, Halt, Permit, Point, Rewrite, Verdict
from sprag.checks.foresight import foreseen, reader
from sprag.checks.patterns import Files
from sprag.checks.people import DENIED, ask, with_answer, with_permits
from sprag.core.effects import Change, Effect, FileEffect, GitChange, merged, of_command, of_edit, to_files
from sprag.core.events import CallHeld, FilesChanged, RunEnded
from sprag.core.layer import Layer, NextModel, NextRun, NextTool
from sprag.core.messages import Call, Reply, Request, ToolResult
from sprag.core.run import Run, Setup
from sprag.core.steps import masked
from sprag.errors import RunStopped, Stuck, ToolError
from sprag.shell.line import parse
from sprag.util.text import clip, some
from sprag.workspace.authorship import Authorship
from sprag.workspace.boundary import DESTROY, IF_APPROVED
from sprag.workspace.checkpoints import checkpoint, record_jobs, recorded_for, repository_of, store_of
from sprag.workspace.commits import NewCommits, new_commits
from sprag.workspace.diffs import texts_of
from sprag.workspace.git_state import GitWrites
from sprag.workspace.jobs import JobStarted, jobs_of, running_jobs, stop_jobs
from sprag.workspace.provenance import objects_in
from sprag.workspace.undo import apply_recorded

BLOCKED = "The call did not run. {reports}"
NOT_FINISHED = "You have not finished. {reports}\nFix the cause, then give your answer again."
LOST = "No copy exists of {paths}, so this change can't be undone. Tell the user."
COMMIT_STAYS = (
    "The commit {commit} fails a check. It stays, since it may not be yours alone, so fix it in a new one. {reports}"
)
COMMIT_REFUSED = "The commit was taken back, and its changes are not lost (it was {commit}). {reports}"
BY_A_JOB = "A background job wrote something that is refused, so it is no longer running. {reports}"
MAYBE_BY_A_JOB = "This changed while a job ran. If the job did it and not the user, stop the job and mend it. {reports}"
PUSH_APART = "Commits are checked before they leave, so commit and push in separate calls."
_AFTER: tuple[Point, ...] = ("after_tool", "after_edit")
_RECORDED: tuple[Point, ...] = (*_AFTER, "before_commit")
_KINDS = ("claude_permissions", "claude_hooks", "hooks", "guards", "approvals")


@dataclass(frozen=True)
class Checks(Layer):
    """Runs the checks, and takes checkpoints. With `checkpoints` off, it takes them only if a check needs them.

    If a run has several of these layers, as a subagent may, they act as one: the outermost judges the answer, and the
    innermost judges the calls. So no order of layers can hide anything from a check.
    """

    inherited = True
    checks: Sequence[Check] = ()
    checkpoints: bool = True

    def names(self) -> list[str]:
        return [self.name, *_KINDS, "checkpoints", *(name for check in self.checks for name in check.names())]

    def without(self, names: Collection[str]) -> Self | None:
        kept = [rest for check in self.checks if (rest := check.without(names))]
        checkpoints = self.checkpoints and "checkpoints" not in names
        return None if self.name in names else replace(self, checks=kept, checkpoints=checkpoints)

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        if self is not _layers(run)[0]:
            return await next(run, setup)
        for check in _checks(run):
            await check.prepare(run)
        for call in run.history.unanswered:
            if call.id in run.history.round.started:
                await _judge_interrupted(run, call, commits_too=True)
        await judge_jobs(run)
        await judge(run, "start", Effect())
        try:
            return await self._until_accepted(run, setup, next)
        finally:
            if run.parent is None and jobs_of(run):
                if not run.attended:
                    await stop_jobs(running_jobs(run))
                await judge_jobs(run)

    async def _until_accepted(self, run: Run, setup: Setup, next: NextRun) -> Any:
        refusals = 0
        while True:
            output = await next(run, setup)
            if await judge_jobs(run):
                continue
            reply = run.history.final_reply
            failures = await _judge_answer(run, Effect(answer=reply.text if reply else "", refusals=refusals))
            if not failures:
                return output
            refusals += 1
            reports = _reports(failure for _, failure in failures)
            if refusals >= min(check.most_refusals for check, _ in failures):
                raise Stuck(f"A stop hook refused the answer {refusals} times. {clip(reports, 1500)}")
            run.tell(NOT_FINISHED.format(reports=reports), source="hooks")

    async def wrap_model(self, run: Run, request: Request, next: NextModel) -> Reply:
        if request.purpose == "step":
            await judge_jobs(run)
        return await next(run, request)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if self is not _layers(run)[-1]:
            return await next(run, call)
        if _can_write(run, call) and call.id not in run.history.round.held:
            await judge_jobs(run)
        result = run.history.round.held.get(call.id) or await self._attempt(run, call, next)
        if any(permit.startswith(RULE) for permit in result.wanted):
            if call.id not in run.history.round.held:
                run.record(CallHeld(call_id=call.id, result=masked(run, result)))
            result = replace(await self._attempt(run, call, next), wanted=())
        if result.wanted and _asks(run):
            result = await with_permits(run, call, result, lambda permitted: self._attempt(run, permitted, next))
        return await _judge_edits(run, call, result) if run.effect_of(call).edit else result

    async def _attempt(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        effect = _before(run, call)
        verdicts: list[Verdict] = []
        for check in _checks(run, "rewrite"):
            _halt_if_asked(said := await check.judge(run, "rewrite", effect))
            verdicts += said
            for input in [it.input for it in said if isinstance(it, Rewrite) and it.input is not None]:
                call = replace(call, input=input)
                effect = _before(run, call)
        if not _reports(verdicts):
            verdicts += await judge(run, "before_tool", effect)
        if _checks(run, "before_commit") and _commits_and_pushes(effect.command):
            verdicts.append(Fail(PUSH_APART))
        if reports := _reports(verdicts):
            return ToolResult(BLOCKED.format(reports=reports), is_error=True)

        answer = None
        if asks := [verdict for verdict in verdicts if isinstance(verdict, Ask)]:
            reasons, kept = dict.fromkeys(it.reason for it in asks), [it.to_remember for it in asks]
            answer = await ask(run, call, "approval", ", and ".join(reasons), permits=kept if all(kept) else ())
            if not answer.approved:
                return with_answer(ToolResult(DENIED, is_error=True, denied=True), answer)
        call = replace(call, approved=answer is not None, permits=(*call.permits, *_permits(run, verdicts)))

        comments = [it for it in verdicts if isinstance(it, Comment)]
        result = await _run_and_judge(run, call, replace(effect, call=call), next, comments)
        return with_answer(result, answer) if answer else result


async def judge(run: Run, point: Point, effect: Effect, *, those_that_wait: bool | None = None) -> list[Verdict]:
    """Ask each check that has this point. A halt after a call waits, so that the call's result is recorded first."""
    verdicts: list[Verdict] = []
    for check in _checks(run, point):
        if those_that_wait is None or those_that_wait == check.can_wait:
            verdicts += await check.judge(run, point, effect)
        if point not in _AFTER:
            _halt_if_asked(verdicts)
    return verdicts


def recorded(run: Run, call: Call | None, cause: str) -> AbstractAsyncContextManager[Authorship | None]:
    """A checkpoint around a block that may write, if the run keeps them or some check needs one."""
    return checkpoint(run, call, cause) if _keeps_checkpoints(run) else nullcontext()


def _layers(run: Run) -> list[Checks]:
    return [layer for layer in run.setup.layers if isinstance(layer, Checks)]


def _checks(run: Run, point: Point | None = None) -> list[Check]:
    found: list[Check] = []
    for layer in _layers(run):
        found += [check for check in layer.checks if (point is None or point in check.points) and check not in found]
    return found


def _reports(verdicts: Iterable[Verdict]) -> str:
    return "\n".join(verdict.text for verdict in verdicts if isinstance(verdict, Fail))


def _halt_if_asked(verdicts: Iterable[Verdict]) -> None:
    for verdict in verdicts:
        if isinstance(verdict, Halt):
            raise RunStopped(verdict.reason)


def _can_write(run: Run, call: Call) -> bool:
    """Whether this call itself may change the workspace. A subagent's calls are looked at one by one."""
    tool = run.setup.tools.get(call.name)
    return bool(run.workspace and tool and not (run.read_only or run.is_read_only(call) or tool.resumable))


def is_tracked(run: Run, call: Call) -> bool:
    """Whether the tool writes only through the workspace, as the built-in ones do."""
    return run.setup.tools[call.name].describe in (of_command, of_edit)


def _commits_and_pushes(line: str) -> bool:
    return {"git commit", "git push"} <= {" ".join(command.plain.split()[:2]) for command in parse(line).commands}


def _reader_at(run: Run, point: Point) -> Callable[[str], bool]:
    """A test of whether any check reads a file's text."""
    checks = _checks(run, point)
    return lambda path: any(check.reads(run, path) for check in checks)


def _before(run: Run, call: Call) -> Effect:
    """The call's effect with the path that it names and, for a file tool, the text that it would write."""
    effect, path = run.effect_of(call), call.input.get("path")
    if run.workspace is None or not isinstance(path, str) or "\0" in path:
        return effect
    root = run.workspace.root
    effect = replace(effect, paths=[os.path.relpath(os.path.realpath(root / path), root)])
    with suppress(ToolError):
        if effect.edit and _reader_at(run, "before_tool")(effect.paths[0]):
            run.workspace.locate(path, write=True, call=IF_APPROVED)
            return foreseen(effect, root, reader(root))
    return effect


def _permits(run: Run, verdicts: Sequence[Verdict]) -> tuple[str, ...]:
    given = [permit for verdict in verdicts if isinstance(verdict, Ask | Permit) for permit in verdict.permits]
    return tuple(dict.fromkeys([*given, *([] if _asks(run) else [DESTROY])]))


def _asks(run: Run) -> bool:
    return any(check.kind == "approvals" for check in _checks(run))


async def _after(effect: Effect, done: Aftermath, result: ToolResult | None) -> Effect:
    """The call's effect with what it really changed. Texts are read only for the checks that want them."""
    run, brought = done.run, {change.path for change in done.changes} - {change.path for change in done.work}
    paths = result.changed if result else [change.path for change in to_files(done.work)]
    effect = replace(effect, result=result, paths=[path for path in paths if path not in brought])
    if effect.edit or not (done.events and _checks(run, "after_edit")):
        return effect

    is_read = _reader_at(run, "after_edit")

    def texts() -> Iterator[FileEffect]:
        yield from texts_of([it for it in done.work if is_read(it.path)], store_of(run).objects)
        if done.only_committed:
            committed = [it for it in done.only_committed if is_read(it.path)]
            yield from texts_of(committed, objects_in(done.commits[0].repository))

    return replace(effect, files=await asyncio.to_thread(Files, texts()))


async def _run_and_judge(run: Run, call: Call, effect: Effect, next: NextTool, said: Sequence[Verdict]) -> ToolResult:
    began, unseen = time.time(), await _watch_for_commits(run, call)
    result = await _run_recorded(run, call, effect, next)
    if not (said or _needs_judging(run, call)):
        return result
    done, named = await Aftermath.of(run, call), effect.paths
    effect = replace(await _after(effect, done, result), seconds=time.time() - began)
    verdicts = [*said, *judge_protected(effect, done), *await _judge_commits(effect, done, unseen)]
    verdicts += await judge(run, "after_tool", replace(effect, paths=effect.paths or named))
    if effect.paths or effect.files:
        verdicts += await judge(run, "after_edit", effect, those_that_wait=False if effect.edit else None)
    result = await reverted(run, call, verdicts, with_verdicts(result, verdicts))
    if all(wanted := [it.wanted for it in verdicts if isinstance(it, Fail)]):
        result = replace(result, wanted=(*result.wanted, *wanted))
    return with_hooks_changes(run, call, result, after=0)


async def _judge_edits(run: Run, call: Call, result: ToolResult) -> ToolResult:
    """After the last of several edits in a row, run the hooks that only report, so that they see the final state."""
    round, index = run.history.round, [it.id for it in run.history.round.calls].index(call.id)
    following = [it for it in round.calls[index + 1 : index + 2] if run.effect_of(it).edit]
    if any(not (it.problem or run.setup.tools[it.name].check(it.input)) for it in following):
        return result
    earlier = takewhile(lambda it: run.effect_of(it).edit, reversed(round.calls[:index]))
    paths = sorted({*result.changed, *(path for it in earlier for path in round.results[it.id].changed)})
    if not paths:
        return result
    effect, seq = replace(run.effect_of(call), paths=paths, result=result), run.top.seq
    if reports := _reports(await judge(run, "after_edit", effect, those_that_wait=True)):
        result = result.adding(reports)
    return with_hooks_changes(run, call, result, after=seq)


async def judge_jobs(run: Run) -> bool:
    """Record and judge what background jobs have written. Return whether the model has been told of a fault."""
    if run.read_only or not (run.workspace and run.top.events(JobStarted)):
        return False
    call = Call(f"job-{run.top.seq}", "run_bash", {"command": run.top.events(JobStarted)[-1].command})
    if not await record_jobs(run, call):
        return False
    effect = await _after(run.effect_of(call), done := await Aftermath.of(run, call), None)
    verdicts = [*await _judge_commits(effect, done), *await judge(run, "after_interruption", effect)]
    if not (reports := _reports(verdicts)):
        return False
    if done.guessed:
        run.tell(MAYBE_BY_A_JOB.format(reports=reports), source="guards")
        return True
    refused = {
        str(run.files.root / path) for it in verdicts if isinstance(it, Fail) for path in it.paths or effect.paths
    }
    await stop_jobs(
        it for it in running_jobs(run) if it.call.observer and refused.intersection(it.call.observer.written)
    )
    await record_jobs(run, call)
    result = await reverted(run, call, verdicts, ToolResult(BY_A_JOB.format(reports=reports)))
    run.tell(result.text, source="guards")
    return True


def _needs_judging(run: Run, call: Call) -> bool:
    """Whether a check looks at calls that have run, or else a hook or git has been at work."""
    if any(_checks(run, point) for point in _RECORDED):
        return True
    events = recorded_for(run, call) if _can_write(run, call) else []
    names = [change.name for event in events for change in event.changes]
    return any(it.git or it.cause == "hook" for it in events) or bool(
        names and store_of(run).boundary.only_for_git(names)
    )


async def _watch_for_commits(run: Run, call: Call) -> GitWrites | None:
    """Nothing tracks a tool that runs outside the sandbox, so its commits are found by looking before and after."""
    if is_tracked(run, call) or not (_can_write(run, call) and _checks(run, "before_commit")):
        return None
    return await asyncio.to_thread(GitWrites.from_now, store_of(run).repository.root, [])


async def _run_recorded(run: Run, call: Call, effect: Effect, next: NextTool) -> ToolResult:
    if not _can_write(run, call):
        return await next(run, call)
    if effect.edit:
        store_of(run).pin(effect.paths)
    try:
        async with recorded(run, call, call.name) as authorship:
            if authorship and not is_tracked(run, call):
                authorship.lose_track()
            result = await next(run, call)
    except asyncio.CancelledError:
        await _judge_interrupted(run, call, commits_too=False)
        raise

    if authorship and authorship.out_of_reach:
        return await taken_back_whole(run, call, authorship.out_of_reach)
    changes = merged(change for event in recorded_for(run, call) if event.cause != "hook" for change in event.changes)
    if lost := [change.path for change in changes if change.is_lost]:
        result = result.adding(LOST.format(paths=some(lost)))
    files = to_files(changes)
    if files and effect.command:
        result = result.adding(_described(files), gap="\n")
    return replace(result, changed=tuple(change.path for change in files) or result.changed)


def _described(files: Sequence[Change]) -> str:
    """Name what a command changed. Most write in silence, whether they hit the right files or not."""
    by_verb = {
        "Created": [change.path for change in files if change.before is None],
        "Changed": [change.path for change in files if change.before and change.after],
        "Deleted": [change.path for change in files if change.after is None],
    }
    return " ".join(f"{verb} {some(paths)}." for verb, paths in by_verb.items() if paths)


async def _judge_answer(run: Run, effect: Effect) -> list[tuple[Check, Fail]]:
    """A child does only part of the work, so the stop checks that it inherited wait for the run that has them."""
    if run.parent is None and (run.summary.planning or (run.attended and _has_only_talked(run))):
        run.checked = False
        return []
    inherited = _checks(run.parent) if run.parent else []
    failures = []
    for check in _checks(run):
        point: Point = "subagent_stop" if check in inherited else "before_stop"
        if point in check.points:
            _halt_if_asked(verdicts := await check.judge(run, point, effect))
            failures += [(check, verdict) for verdict in verdicts if isinstance(verdict, Fail)]
    run.checked = not failures and any(it.vouches(run) for it in _checks(run, "before_stop") if it not in inherited)
    return failures


def _has_only_talked(run: Run) -> bool:
    """Whether nothing has changed since the last turn that came to an end."""
    ended = max((it.seq for it in run.events(RunEnded) if it.status in ("completed", "stopped")), default=0)
    if not (run.workspace and _keeps_checkpoints(run)):
        return False
    return not any(it.seq > ended and it.cause != "undo" and (it.changes or it.git) for it in run.events(FilesChanged))


def _keeps_checkpoints(run: Run) -> bool:
    return any(layer.checkpoints for layer in _layers(run)) or any(_checks(run, point) for point in _RECORDED)


async def _judge_commits(effect: Effect, done: Aftermath, unseen: GitWrites | None = None) -> list[Verdict]:
    run, verdicts = done.run, list[Verdict]()
    if not _checks(run, "before_commit"):
        return []

    def made_under(watch: GitWrites) -> list[NewCommits]:
        return new_commits(repository_of(run), run.files.root, watch.end(any_name=True))

    def dropping(commits: NewCommits) -> list[GitChange]:
        return commits.taking_back(done.git) if commits in done.commits and commits.is_still_on_top else []

    others = await asyncio.to_thread(made_under, unseen) if unseen else []
    for commits in (*done.commits, *others):
        if reports := _reports(await judge(run, "before_commit", await asyncio.to_thread(commits.as_part_of, effect))):
            if changes := await asyncio.to_thread(dropping, commits):
                await apply_recorded(run, done.call, [], changes, "rollback")
            text = COMMIT_REFUSED if changes else COMMIT_STAYS
            verdicts.append(Fail(text.format(commit=str(commits.change.after)[:12], reports=reports)))
    return verdicts


async def _judge_interrupted(run: Run, call: Call, *, commits_too: bool) -> None:
    """Judge what a call changed before it was cancelled or its process died. Commit hooks wait for the resumption."""
    if not (run.workspace and (done := await Aftermath.of(run, call)).events):
        return
    effect = await _after(run.effect_of(call), done, None)
    verdicts = [*judge_protected(effect, done), *(await _judge_commits(effect, done) if commits_too else [])]
    verdicts += await judge(run, "after_interruption", effect)
    if reports := _reports(verdicts):
        run.tell((await reverted(run, call, verdicts, ToolResult(reports))).text, source="guards")
