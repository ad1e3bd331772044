"""What stands in for the tracker where the kernel can't report writes: on macOS, and with no sandbox.

Whatever changes while the command runs counts as the agent's, except in git, which keeps a trace of the refs it writes.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from sprag.core.effects import GitChange
from sprag.shell.line import ShellLine
from sprag.util.awaiting import to_its_end
from sprag.util.paths import private_folder
from sprag.util.programs import script
from sprag.util.text import as_text, some
from sprag.workspace import protect
from sprag.workspace.authorship import Authorship
from sprag.workspace.boundary import Policy, Tier
from sprag.workspace.git_state import GitWrites

PUT_BACK = "The sandbox put back {paths}: read-only to you. The changed copy is in {folder}."
_PUT_BACK = script(Path(protect.__file__))
_REF_WRITTEN = re.compile(r"(?:\d+:|create_symref:|delete_ref\w*:|rename_ref:|->) (HEAD|refs/\S+)")


@dataclass
class Untracked:
    policy: Policy
    tier: Tier
    authorship: Authorship | None
    scratch: Path
    displaced: Path
    line: ShellLine
    is_a_job: bool = False
    spared: Sequence[str] = ()
    written: Collection[str] = ()
    unread: Collection[Path] = ()
    _undone: Sequence[Path] = ()

    @asynccontextmanager
    async def observing(self) -> AsyncIterator[tuple[int, list[str], dict[str, str]]]:
        """Give the tracker's descriptor (none), the command to run if Sprag dies meanwhile, and further variables."""
        # Jobs and read-only commands run side by side, so each has files of its own.
        name = "command" if self.policy.protected and not self.is_a_job else f"beside-{id(self)}"
        manifest = private_folder(self.scratch / "protected") / f"{name}.json"
        # While a job runs, the user may well edit these files. The sandbox itself keeps those that exist.
        watched = [path for path in self.tier.cannot_protect(self.policy) if not (self.is_a_job and path.exists())]
        await asyncio.to_thread(protect.remember, manifest, watched, list(self.policy.writable), self.displaced)
        git, trace = None, self.policy.temporary / f".git-refs-{name}"
        if self.authorship:
            commands = [command for command in self.line.commands if command.program == "git"]
            self.authorship.lose_track(git_ran=any(command.brings_files for command in commands))
            git = await asyncio.to_thread(GitWrites.from_now, self.authorship.repository_root, commands)
            trace.unlink(missing_ok=True)
        try:
            yield -1, [*_PUT_BACK, str(manifest)], {"GIT_TRACE_REFS": str(trace)} if git else {}
        finally:
            await to_its_end(lambda: self._settle(manifest, git, trace))

    def _settle(self, manifest: Path, git: GitWrites | None, trace: Path) -> None:
        self._undone = protect.put_back(manifest)
        # With no trace, the command ran no git, and what changed in the repository is someone else's doing.
        if git and self.authorship and trace.is_file():
            traced = as_text(trace.read_bytes())
            changes = git.end(_written_refs(traced))
            self.authorship.note_git([own for change in changes for own in _own_parts(change, traced)])

    def notes(self, root: Path) -> list[str]:
        names = [os.path.relpath(path, root) for path in self._undone]
        return [PUT_BACK.format(paths=some(names), folder=self.displaced)] if names else []


def _written_refs(trace: str) -> set[str]:
    """The refs in git's transactions. A write to HEAD is one to the branch that it was read to point at."""
    written = set(_REF_WRITTEN.findall(re.sub(r".*(read_raw_ref|iterator_\w+):.*", "", trace)))
    return written | (
        set(re.findall(r"read_raw_ref: HEAD: \w+ \(=> (refs/\S+)\)", trace)) if "HEAD" in written else set()
    )


def _own_parts(change: GitChange, trace: str) -> list[GitChange]:
    """Cut out the commits that someone else made on the same branch meanwhile. The trace shows none of them written."""
    own = {commit for commit in change.made if f"-> {commit}" in trace}
    if len(own) == len(change.made) or not change.name.startswith("refs/heads/"):
        return [change]
    steps = pairwise([change.before, *change.made])
    return [replace(change, before=before, after=it, made=(it,)) for before, it in steps if it and it in own]
