"""The layer that drives every check, in a fixed order: rewrite, judge, ask, checkpoint, run, judge, revert once."""

import asyncio
import os
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from sprag.checks.check import Ask, Check, Comment, Fail, Halt, Point, Rewrite, Verdict
from sprag.checks.foresight import foreseen, reader
from sprag.checks.people import DENIED, ask, with_answer
from sprag.core.effects import Change, Effect
from sprag.core.layer import Layer, NextRun, NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run, Setup
from sprag.errors import RunStopped, ToolError
from sprag.shell.line import parse
from sprag.util.text import clip, some
from sprag.workspace.checkpoints import changes_by, checkpoint, store_of
from sprag.workspace.commits import Branches, take_out_of_git
from sprag.workspace.diffs import texts_of
from sprag.workspace.undo import Origins, revert

BLOCKED = "The call did not run. {reports}"
NOT_FINISHED = "You have not finished. {reports}\nFix the cause, then give your answer again."
LOST = "No copy exists of {paths}, so this change can't be undone. Tell the user."
REVERTED = "So this call's changes to these files were taken back: {paths}"
UNCOMMITTED = "The commit that held them was taken back too, and its other changes are still staged."
COMMIT_REFUSED = "The commit was taken back, and its changes are not lost (it was {commit}). {reports}"
PUSH_APART = "Commits are checked before they leave, so commit and push in separate calls."
_AFTER: tuple[Point, ...] = ("after_tool", "after_edit")
_KINDS = ("claude_hooks", "hooks", "guards", "approvals")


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
            check.prepare(run)
        for call in run.history.unanswered:
            if call.id in run.history.round.started:
                await _judge_interrupted(run, call)
        await judge(run, "start", Effect())

        refusals = 0
        while True:
            output = await next(run, setup)
            reply = run.history.final_reply
            failures = await _judge_answer(run, Effect(answer=reply.text if reply else "", refusals=refusals))
            if not failures:
                return output
            refusals += 1
            reports = _reports(failure for _, failure in failures)
            if refusals >= min(check.most_refusals for check, _ in failures):
                raise RunStopped(f"A stop hook refused the answer {refusals} times. {clip(reports, 1500)}")
            run.tell(NOT_FINISHED.format(reports=reports), source="hooks")

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if self is not _layers(run)[-1]:
            return await next(run, call)

        effect = _before(run, call)
        verdicts = await judge(run, "rewrite", effect)
        for verdict in verdicts:
            if isinstance(verdict, Rewrite) and verdict.input is not None:
                call = replace(call, input=verdict.input)
                effect = _before(run, call)
        if not _reports(verdicts):
            verdicts += await judge(run, "before_tool", effect)
        checks_commits = _can_write(run, call) and bool(_checks(run, "before_commit"))
        if checks_commits and _commits_and_pushes(effect.command):
            verdicts.append(Fail(PUSH_APART))
        if reports := _reports(verdicts):
            return ToolResult(BLOCKED.format(reports=reports), is_error=True)

        answer = None
        if reasons := [verdict.reason for verdict in verdicts if isinstance(verdict, Ask)]:
            answer = await ask(run, call, "approval", ", and ".join(dict.fromkeys(reasons)))
            if not answer.approved:
                return with_answer(ToolResult(DENIED, is_error=True, denied=True), answer)
            call = replace(call, approved=True)

        branches, began = Branches(run) if checks_commits else None, time.time()
        result = await _run_recorded(run, call, effect, next)
        changes = changes_by(run, call)
        effect = replace(_after(run, effect, changes, result), seconds=time.time() - began)
        verdicts = [verdict for verdict in verdicts if isinstance(verdict, Comment)]
        if branches:
            verdicts += await _judge_commits(run, effect, branches)
        verdicts += await judge(run, "after_tool", effect)
        if result.changed:
            verdicts += await judge(run, "after_edit", effect)

        result = await _revert(run, call, changes, began, verdicts, _with_verdicts(result, verdicts))
        return with_answer(result, answer) if answer else result


async def judge(run: Run, point: Point, effect: Effect) -> list[Verdict]:
    """Ask each check that has this point. A halt after a call waits, so that the call's result is recorded first."""
    verdicts: list[Verdict] = []
    for check in _checks(run, point):
        verdicts += await check.judge(run, point, effect)
        if point not in _AFTER:
            _halt_if_asked(verdicts)
    return verdicts


def recorded(run: Run, call: Call | None, cause: str) -> AbstractAsyncContextManager[None]:
    """A checkpoint around a block that may write, if the run keeps them or some check needs one."""
    wanted = any(layer.checkpoints for layer in _layers(run)) or any(_checks(run, point) for point in _AFTER)
    return checkpoint(run, call, cause) if wanted else nullcontext()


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


def _commits_and_pushes(line: str) -> bool:
    return {"git commit", "git push"} <= {" ".join(command.plain.split()[:2]) for command in parse(line).commands}


def _is_read(run: Run, point: Point, path: str) -> bool:
    return any(check.reads(run, path) for check in _checks(run, point))


def _before(run: Run, call: Call) -> Effect:
    """The call's effect with the path that it names and, for a file tool, the text that it would write."""
    effect, path = run.effect_of(call), call.input.get("path")
    if run.workspace is None or not isinstance(path, str) or "\0" in path:
        return effect
    root = run.workspace.root
    effect = replace(effect, paths=[os.path.relpath(os.path.realpath(root / path), root)])
    with suppress(ToolError):
        if effect.edit and _is_read(run, "before_tool", effect.paths[0]):
            run.workspace.locate(path, write=True, approved=True)
            return foreseen(effect, root, reader(root))
    return effect


def _after(run: Run, effect: Effect, changes: Sequence[Change], result: ToolResult | None) -> Effect:
    """The call's effect with what it really changed."""
    paths = result.changed if result else [change.path for change in changes if not change.of_a_folder]
    effect = replace(effect, result=result, paths=paths or effect.paths)
    if effect.edit or not (wanted := [change for change in changes if _is_read(run, "after_edit", change.path)]):
        return effect
    return replace(effect, files=list(texts_of(wanted, store_of(run).objects)))


async def _run_recorded(run: Run, call: Call, effect: Effect, next: NextTool) -> ToolResult:
    if not _can_write(run, call):
        return await next(run, call)
    if effect.edit:
        store_of(run).pin(path for path in effect.paths if not path.startswith("../"))
    try:
        async with recorded(run, call, call.name):
            result = await next(run, call)
    except asyncio.CancelledError:
        await _judge_interrupted(run, call)
        raise

    changes = changes_by(run, call)
    if lost := [change.path for change in changes if change.before and change.before.skipped]:
        result = result.adding(LOST.format(paths=some(lost)))
    files = [change for change in changes if not change.of_a_folder]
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
    inherited = _checks(run.parent) if run.parent else []
    failures = []
    for check in _checks(run):
        point: Point = "subagent_stop" if check in inherited else "before_stop"
        if point in check.points:
            _halt_if_asked(verdicts := await check.judge(run, point, effect))
            failures += [(check, verdict) for verdict in verdicts if isinstance(verdict, Fail)]
    return failures


async def _judge_commits(run: Run, effect: Effect, branches: Branches) -> list[Verdict]:
    verdicts: list[Verdict] = []
    for commits in list(branches.new_commits()):
        # While the hooks run, the branch is as it was and the changes are staged: the moment before the commit.
        commits.move_ref(commits.base)
        if reports := _reports(await judge(run, "before_commit", replace(effect, paths=commits.paths, result=None))):
            commits.delete_tags()
            verdicts.append(Fail(COMMIT_REFUSED.format(commit=commits.tip[:12], reports=reports)))
        else:
            commits.move_ref(commits.tip)
    return verdicts


async def _judge_interrupted(run: Run, call: Call) -> None:
    """Judge what a call changed before it was cancelled or its process died."""
    if not (run.workspace and (changes := changes_by(run, call))):
        return
    verdicts = await judge(run, "after_interruption", _after(run, run.effect_of(call), changes, None))
    if reports := _reports(verdicts):
        began = run.top.view(Origins).last_call
        run.tell((await _revert(run, call, changes, began, verdicts, ToolResult(reports))).text, source="guards")


def _with_verdicts(result: ToolResult, verdicts: Sequence[Verdict]) -> ToolResult:
    for verdict in verdicts:
        if isinstance(verdict, Rewrite) and verdict.output is not None:
            result = result.with_output(verdict.output)
        elif isinstance(verdict, Halt):
            result = replace(result, halt=verdict.reason)
    said = [verdict.text for verdict in verdicts if isinstance(verdict, Fail | Comment)]
    return result.adding("\n".join(said), is_error=bool(_reports(verdicts))) if said else result


async def _revert(
    run: Run, call: Call, changes: Sequence[Change], began: float, verdicts: Sequence[Verdict], result: ToolResult
) -> ToolResult:
    """Take back, in one go, all that the failures ask for. `changes` are the call's own, before any hook's."""
    failures = [verdict for verdict in verdicts if isinstance(verdict, Fail) and verdict.revert]
    if not (failures and changes):
        return result
    everything = any(failure.paths is None for failure in failures)
    reverted = await revert(run, call, None if everything else {path for it in failures for path in it.paths or ()})
    paths = {change.path for change in reverted}
    result = result.adding(REVERTED.format(paths=some(sorted(paths)) or "none"), gap="\n")
    if await take_out_of_git(run, [change for change in changes if change.path in paths], began):
        result = result.adding(UNCOMMITTED, gap="\n")
    return replace(result, changed=tuple(path for path in result.changed if path not in paths))
