"""Judging the commits that a call made, whichever way it made them. One that fails is taken off its branch."""

import shlex
from collections.abc import Awaitable, Callable, Sequence

from sprag.core.calls import can_write
from sprag.core.commands import plain_commands
from sprag.core.layer import NextTool
from sprag.core.messages import Call, ToolResult
from sprag.core.run import Run

TAKEN_BACK = "The commit was taken back, and its changes are not lost (it was {commit}). {reports}"
PUSH_APART = "The command did not run. Commits are checked before they leave, so commit and push in separate calls."

# Given the files of a commit, it says what is wrong, or nothing.
Judge = Callable[[Sequence[str]], Awaitable[str]]


async def checking_commits(run: Run, call: Call, next: NextTool, judge: Judge) -> ToolResult:
    if not can_write(run, call):
        return await next(run, call)
    verbs = {" ".join(command.split()[:2]) for command in plain_commands(str(call.input.get("command", "")))}
    if {"git commit", "git push"} <= verbs:
        return ToolResult(PUSH_APART, is_error=True)
    before = await _tips(run)
    known = await _git(run, "rev-list --no-walk --all --reflog") if before else ""
    result = await next(run, call)
    for ref, tip in (await _tips(run)).items():
        if tip != before.get(ref) and (refusal := await _judge(run, ref, tip, before.get(ref), known, judge)):
            result = result.adding(refusal, is_error=True)
    return result


async def _judge(run: Run, ref: str, tip: str, old: str | None, known: str, judge: Judge) -> str | None:
    unknown = "".join(f"^{commit}\n" for commit in known.split())
    new = await _git(run, f"rev-list --parents --reverse --topo-order {tip} --stdin --not --remotes", stdin=unknown)
    if not new:
        return None
    # A new branch goes back to where it started from, and a first commit to nothing.
    base = old or next(iter(new.splitlines()[0].split()[1:]), None)
    names = await _git(run, f"log -z --format= --name-only --relative {tip} {f'^{base}' if base else ''}")
    # While the hooks run, the branch is as it was and the changes are staged: the moment before the commit.
    await _git(run, f"update-ref {shlex.quote(ref)} {base}" if base else f"update-ref -d {shlex.quote(ref)}")
    if reports := await judge(sorted(set(filter(None, names.split("\0"))))):
        await _git(run, f"tag --contains {new.split()[0]} | xargs -r git tag --delete")
        return TAKEN_BACK.format(commit=tip[:12], reports=reports)
    await _git(run, f"update-ref {shlex.quote(ref)} {tip}")
    return None


async def _tips(run: Run) -> dict[str, str]:
    """Each branch, and HEAD if it is on none."""
    listing = "for-each-ref --format='%(objectname) %(refname)' refs/heads"
    lines = await _git(run, f"{listing} && (git symbolic-ref -q HEAD >/dev/null || echo $(git rev-parse HEAD) HEAD)")
    return {ref: tip for tip, _, ref in (line.partition(" ") for line in lines.splitlines())}


async def _git(run: Run, arguments: str, stdin: str = "") -> str:
    output = await run.files.run(f"git {arguments}", timeout=120, stdin=stdin, errors_apart=True)
    return output.text.strip() if output.exit_code == 0 else ""
