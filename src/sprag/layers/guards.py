"""Stops known mistakes by their effects. File tools are judged before they write; any other call, by its diff."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sprag.core import state
from sprag.core.effects import FILE_TOOLS, Effect, as_text, foreseen, reader, recorded
from sprag.core.errors import ToolError
from sprag.core.events import CheckpointTaken, Event, FilesChanged, GuardFired, GuardPassed
from sprag.core.files import Change, Entry
from sprag.core.guard import Guard, Hit, explain
from sprag.core.history import View
from sprag.core.hook import BLOCKED, Hook
from sprag.core.layer import Layer, NextRun, NextTool, Setup
from sprag.core.messages import Call, ToolResult
from sprag.core.restored import not_restored
from sprag.core.run import Run
from sprag.core.text import some
from sprag.core.watching import changes_by, take_back

PUT_BACK = (
    "{reports}\nSo these files were put back as they were before this call: {paths}. Do it the way the rule says."
)
UNCOMMITTED = " The commit that held them was taken back too, and its other changes are still staged."
# Given a time, then each path with its offending blob: drop the newer commits that hold one, and unstage it.
_OUT_OF_GIT = """since=$1; shift; git rev-parse --git-dir >/dev/null || exit
at() { git rev-parse -q --verify "$1:./$2"; }
while (($#)); do
  while [ "$(at HEAD "$1")" = "$2" ] && [ -n "$2$(at HEAD^ "$1")" ] && (($(git log -1 --format=%ct) >= since)); do
    git reset -q --soft HEAD^ || git update-ref -d HEAD || exit; echo taken back
  done
  [ "$(at "" "$1")" != "$2" ] || git --literal-pathspecs reset -q -- "$1"
  shift 2
done"""
_MOST_UNSTAGED = 500
_Fired = dict[str, tuple[Guard, list[Hit]]]


class _Origins(View):
    """What was there before the run: the repository's commits, and the first version of each file that changed."""

    sees = (CheckpointTaken, FilesChanged)

    def __init__(self) -> None:
        self.commits: Sequence[str] = ()
        self.last_call = datetime.now(UTC)
        self.files: dict[str, Entry | None] = {}

    def apply(self, event: Event) -> None:
        if isinstance(event, CheckpointTaken):
            self.commits = event.commits or self.commits
            self.last_call = self.last_call if event.cause in ("guard", "hook") else event.time
        elif isinstance(event, FilesChanged):
            for change in event.changes:
                self.files.setdefault(change.path, change.before)


@dataclass(frozen=True)
class Guards(Layer):
    """Globs are relative to `folder`, by default the workspace. The guards in `watched` only record what they see."""

    inherited = True
    guards: Sequence[Guard] = ()
    folder: Path | None = None
    watched: Sequence[str] = ()

    def hooks(self) -> list[Hook]:
        """The `run` guards, which are commands and so run as hooks do."""
        return [
            Hook.for_guard(guard, self.folder, watched=guard.id in self.watched) for guard in self.guards if guard.run
        ]

    async def wrap_run(self, run: Run, setup: Setup, next: NextRun) -> Any:
        for call in run.history.unanswered if self.guards and run.workspace else ():
            if call.id in run.history.round.started:
                await self._mend_interrupted(run, call)
        return await next(run, setup)

    async def wrap_tool(self, run: Run, call: Call, next: NextTool) -> ToolResult:
        if not self.guards:
            return await next(run, call)
        if fired := await self._judge(run, call, self._foreseen(run, call), "blocked"):
            return ToolResult(BLOCKED.format(reports=_reports(fired)), is_error=True)
        if call.name in FILE_TOOLS or run.workspace is None:
            return await next(run, call)
        if not run.checkpointing:
            run.notify("Without the checkpoints layer, guards can't see what commands do to files.")
        try:
            result = await next(run, call)
        except asyncio.CancelledError:
            await self._mend_interrupted(run, call)
            raise
        told, paths = await self._mend(run, call)
        if not told:
            return result
        return replace(result.adding(told, is_error=True), changed=tuple(p for p in result.changed if p not in paths))

    async def _mend_interrupted(self, run: Run, call: Call) -> None:
        if told := (await self._mend(run, call))[0]:
            run.tell(told, source=self.name)

    async def _mend(self, run: Run, call: Call) -> tuple[str, list[str]]:
        """Judge what a call changed, and put back what offends. Return what to tell the model, and those files."""
        changes = changes_by(run, call)
        if not (fired := await self._judge(run, call, self._recorded(run, call, changes), "put back")):
            return "", []
        offending = self._offending(run, changes, fired)
        _keep_copies(run, [change for change in offending if change.moved_in])
        run.checkpointing = True
        paths = await take_back(run, call, [replace(change, moved_in=False) for change in offending], "guard")
        files = [change for change in offending if not change.of_a_folder][:_MOST_UNSTAGED]
        pairs = [word for change in files for word in (change.name, change.after.blob if change.after else "")]
        since = str(int(run.top.view(_Origins).last_call.timestamp()))
        uncommitted = (await run.files.run(_OUT_OF_GIT, timeout=120, args=[since, *pairs], errors_apart=True)).text
        return PUT_BACK.format(reports=_reports(fired), paths=some(paths) or "none") + UNCOMMITTED * bool(
            uncommitted
        ), paths

    def _prefix(self, run: Run) -> str:
        return os.path.relpath(run.files.root, run.folder(self.folder))

    def _foreseen(self, run: Run, call: Call) -> Effect | None:
        if call.name not in FILE_TOOLS or run.workspace is None:
            return Effect(call.name, call.input)
        try:
            run.files.locate(call.input["path"], write=True, approved=True)
        except ToolError:
            return None
        return foreseen(call.name, call.input, run.files.root, run.folder(self.folder), reader(run.files.root))

    def _recorded(self, run: Run, call: Call, changes: Sequence[Change]) -> Effect | None:
        prefix = self._prefix(run)
        covered = [c for c in changes if any(g.covers(os.path.normpath(f"{prefix}/{c.path}")) for g in self.guards)]
        files = list(recorded(changes if self.watched else covered, run.files.checkpoints.contents, prefix))
        return Effect(call.name, call.input, files) if files else None

    async def _judge(self, run: Run, call: Call, effect: Effect | None, action: str) -> _Fired:
        fired: _Fired = {}
        for guard in self.guards:
            if effect is None or guard.run or (guard.command and action != "blocked"):
                continue
            hits = await asyncio.to_thread(guard.hits, effect)
            hits = not_restored(hits, effect, lambda path, line: self._was_there(run, path, line))
            watched = guard.id in self.watched
            if hits:
                evidence = run.mask("\n".join(hit.evidence for hit in hits[:10]))
                outcome = "watched" if watched else action
                run.top.record(GuardFired.at(run, call, guard.id, evidence, outcome))
                fired |= {} if watched else {guard.id: (guard, hits)}
            elif watched and guard.had_its_chance(effect):
                run.top.record(GuardPassed(rule=guard.id))
        return fired

    def _was_there(self, run: Run, path: str, line: str) -> bool:
        origins, own = run.top.view(_Origins), os.path.relpath(path, self._prefix(run))
        [first] = run.files.checkpoints.contents([origins.files.get(own)])
        return line in as_text(first).splitlines() or run.files.checkpoints.was_committed(origins.commits, own, line)

    def _offending(self, run: Run, changes: Sequence[Change], fired: _Fired) -> list[Change]:
        paths = {
            hit.path and os.path.relpath(hit.path, self._prefix(run)) for _, hits in fired.values() for hit in hits
        }
        if None in paths:
            return list(changes)
        # If the call moved a file, removing the new one alone would lose it. So deletions are taken back too.
        arrived = {change.after.blob for change in changes if change.path in paths and change.after}
        moved = any(
            c.before is None if c.after else c.before and c.before.blob in arrived
            for c in changes
            if c.path in paths or not c.after
        )
        above = {str(folder) for path in paths if path for folder in Path(path).parents}
        return [c for c in changes if c.path in paths or (c.of_a_folder and c.path in above) or (moved and not c.after)]


def _keep_copies(run: Run, changes: Sequence[Change]) -> None:
    """A file that was moved in can't go back to where it came from, so the user gets it somewhere else."""
    for change in changes:
        folder = Path(tempfile.mkdtemp(dir=state.private_folder(state.run_folder(run.top.id) / "displaced")))
        copy = shutil.copy(run.files.root / change.name, folder)
        run.top.notify(f"A guard removed {change.path}, which had been moved there. It is kept as {copy}.")


def _reports(fired: _Fired) -> str:
    return "\n".join(explain(guard, hits) for guard, hits in fired.values())
