"""The commits that a call made, whichever way it made them, and taking them off their branch."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sprag.core.effects import Change
from sprag.core.run import Run
from sprag.util.git import Repository
from sprag.workspace.checkpoints import store_of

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
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}")


async def take_out_of_git(run: Run, changes: Sequence[Change], since: float) -> bool:
    """Unstage these changes, and take back the commits made since that hold them. Return whether there were any."""
    pairs = [word for it in changes[:_MOST_UNSTAGED] for word in (it.name, it.after.blob if it.after else "")]
    return bool((await run.files.run(_OUT_OF_GIT, timeout=120, args=[str(int(since)), *pairs], errors_apart=True)).text)


@dataclass(frozen=True)
class NewCommits:
    """Commits that took a ref from `base` to `tip`. `paths` are the files that they change."""

    repository: Repository
    ref: str
    base: str | None
    first: str
    tip: str
    paths: Sequence[str]

    def move_ref(self, commit: str | None) -> None:
        self.repository.ask(*_NO_HOOKS, "update-ref", *([self.ref, commit] if commit else ["-d", self.ref]))

    def delete_tags(self) -> None:
        tags = self.repository.ask("for-each-ref", "--format=delete %(refname)", "--contains", self.first, "refs/tags")
        self.repository.ask(*_NO_HOOKS, "update-ref", "--stdin", stdin=f"{tags}\n")


class Branches:
    """The repository's branches before a call."""

    def __init__(self, run: Run) -> None:
        self._workspace, self._root = run.files.root, store_of(run).repository.root
        repository = Repository.at(self._root)
        self._tips = _tips(repository)
        self._known = repository.ask("rev-list", "--no-walk", "--all", "--reflog").split() if self._tips else []

    def new_commits(self) -> Iterator[NewCommits]:
        repository, known = Repository.at(self._root), "".join(f"^{commit}\n" for commit in self._known)
        for ref, tip in _tips(repository).items():
            if tip == self._tips.get(ref):
                continue
            listing = ["rev-list", "--parents", "--reverse", "--topo-order", tip, "--stdin", "--not", "--remotes"]
            if not (new := repository.ask(*listing, stdin=known)):
                continue
            # A new branch goes back to where it started from, and a first commit to nothing.
            first, *parents = new.splitlines()[0].split()
            base = self._tips.get(ref) or next(iter(parents), None)
            log = ["log", "-z", "--format=", "--name-only", "--no-show-signature", f"{base}..{tip}" if base else tip]
            names = filter(None, repository.ask(*log, "--", str(self._workspace)).split("\0"))
            paths = sorted({os.path.relpath(self._root / name, self._workspace) for name in names})
            yield NewCommits(repository, ref, base, first, tip, paths)


def _tips(repository: Repository) -> dict[str, str]:
    """Each branch, and HEAD if it is on none."""
    if not repository.folders:
        return {}
    lines = repository.ask("for-each-ref", "--format=%(refname) %(objectname)", "refs/heads").splitlines()
    if not repository.ask("symbolic-ref", "--quiet", "HEAD"):
        lines.append(f"HEAD {repository.ask('rev-parse', 'HEAD')}")
    return dict(line.split(" ") for line in lines)
