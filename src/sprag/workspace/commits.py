"""The agent's own commits: finding them, showing a hook the moment before them, and taking them back."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from sprag.core.effects import Change, Effect, GitChange, merged
from sprag.core.protocols import Workspace
from sprag.errors import SpragError
from sprag.util.git import Repository
from sprag.util.text import valid
from sprag.workspace.git_state import INDEX, STASH, UNDER_WAY, net, read_index, read_refs
from sprag.workspace.provenance import RAW, changes_in, objects_in

# Given a ref, its commit before and its commit after: make a second git directory in which the change is staged and
# not yet committed. Print a folder whose `git` uses that one for this repository, and is plain git for any other.
_BEFORE_THE_COMMIT = r"""set -e
view=$(mktemp -d) real=$(git rev-parse --absolute-git-dir) top=$(git rev-parse --show-toplevel)
common=$(git rev-parse --path-format=absolute --git-common-dir)
git init -q --bare --template= --object-format="$(git rev-parse --show-object-format)" "$view/git"
in_view() { git --git-dir="$view/git" --work-tree="$top" -c core.hooksPath=/dev/null "$@"; }
in_view config include.path "$common/config"; in_view config --unset core.bare
echo "$common/objects" > "$view/git/objects/info/alternates"
for name in info shallow lfs modules; do ! [ -e "$common/$name" ] || ln -s "$common/$name" "$view/git/$name"; done
git for-each-ref --format='%(objectname) %(refname)' | awk -v ref="$1" '$2 != ref' > "$view/git/packed-refs"
if [ "$1" = HEAD ]; then echo "$2"; else echo "ref: $1"; fi > "$view/git/HEAD"
[ -z "$2" ] || in_view update-ref "$1" "$2"
cp -p "$real/index" "$real"/sharedindex.* "$view/git" 2>/dev/null || true
in_view read-tree -i --reset "$3"
mkdir "$view/bin"
{ printf '#!%s\ngit=%q real=%q view=%q top=%q\n' "$BASH" "$(command -v git)" "$real" "$view/git" "$top"
  cat <<'END'
words=("$@") options=()
while [[ $1 == -* ]]; do [[ $1 != -[Cc] ]] || { options+=("$1"); shift; }; options+=("$1"); shift; done
if [[ $1 != init && $1 != clone && $("$git" "${options[@]}" rev-parse --absolute-git-dir 2>&1) == "$real" ]]; then
  exec "$git" --git-dir="$view" --work-tree="$top" "${words[@]}"
fi
exec "$git" "${words[@]}"
END
} > "$view/bin/git"
chmod +x "$view/bin/git"; echo "$view/bin"
"""
_KEEP_GIT = "Add --keep .git to leave git as it is, and undo only the files."


@dataclass(frozen=True)
class NewCommits:
    """Commits that the agent made one after another, and that took a ref to where it is."""

    repository: Repository
    workspace: Path
    change: GitChange

    @cached_property
    def as_a_whole(self) -> GitChange:
        """The ref's move by these commits alone: a fast-forward that came first is no part of it."""
        before, parent = self.change.before, self._parent(self.change.made[0])
        is_replaced = before and not before.startswith("ref: ") and self._merge_base(before, parent) != before
        return replace(self.change, before=before if is_replaced else parent)

    @cached_property
    def changes(self) -> dict[str, list[Change]]:
        """What each commit changes in the workspace, from its first parent."""
        folder, found = os.path.relpath(self.workspace, self.repository.root), {}
        for commit in self.change.made:
            diff = self.repository.ask("diff-tree", "--root", "--diff-merges=first-parent", *RAW, commit)
            found[commit] = [change for change in changes_in(diff, folder) if not change.name.startswith("../")]
        return found

    @property
    def net_changes(self) -> list[Change]:
        return merged(change for changes in self.changes.values() for change in changes)

    def as_part_of(self, effect: Effect) -> Effect:
        """A call's effect as a check of these commits sees it. A merge or a rebase has no messages of the agent's."""
        paths = sorted({change.path for changes in self.changes.values() for change in changes})
        messages = [] if self.change.by_git else [self.repository.message_of(commit) for commit in self.change.made]
        return replace(effect, paths=paths, result=None, commits=self.as_a_whole, messages=messages)

    def taking_back(self, own: Sequence[GitChange], paths: Collection[str] | None = None) -> list[GitChange]:
        """What drops the commits, or those from the first that changes one of the paths, and their `own` tags."""
        made = self.change.made
        holding = [it for it in made if paths is None or any(change.path in paths for change in self.changes[it])]
        if not holding:
            return []
        base = self.as_a_whole.before if holding[0] == made[0] else self._parent(holding[0])
        if base is None and self.change.name == "HEAD":
            return []
        tagged = self.repository.ask("for-each-ref", "--format=%(refname)", "--contains", holding[0], "refs/tags")
        tags = [change.reversed() for name, change in net(own).items() if name in tagged.split()]
        # A merge that is taken back is under way again, so that the next commit still has both parents.
        merged_in = self.repository.resolve(f"{holding[0]}^2")
        merge = [GitChange("MERGE_HEAD", None, merged_in)] if merged_in and self.is_checked_out else []
        return [GitChange(self.change.name, self.change.after, base), *merge, *tags]

    @property
    def is_checked_out(self) -> bool:
        return self.change.name in ("HEAD", self.repository.head().removeprefix("ref: "))

    @property
    def is_still_on_top(self) -> bool:
        return read_refs(self.repository).get(self.change.name) == self.change.after

    def _parent(self, commit: str) -> str | None:
        return self.repository.resolve(f"{commit}^") or None

    def _merge_base(self, one: str, other: str | None) -> str:
        return self.repository.ask("merge-base", one, other) if other else ""


def new_commits(repository: Repository, workspace: Path, changes: Sequence[GitChange]) -> list[NewCommits]:
    """Each branch's new commits. If someone else committed between them, each stretch is apart, the latest first."""
    stretches: list[GitChange] = []
    for change in changes:
        if change.name == "HEAD" or change.name.startswith("refs/heads/"):
            earlier = next((it for it in stretches if (it.name, it.after) == (change.name, change.before)), None)
            if earlier:
                stretches.remove(earlier)
                by_git = all(it.by_git for it in (earlier, change) if it.made)
                change = GitChange(change.name, earlier.before, change.after, earlier.made + change.made, by_git)
            stretches.insert(0, change)
    found, own = [], {commit for change in changes for commit in change.made}
    for stretch in (it for it in stretches if own and it.after and not it.after.startswith("ref: ")):
        # One that was amended away is on the branch no longer. One made on another branch may have been merged in.
        since = [f"^{stretch.before}"] if stretch.before and not stretch.before.startswith("ref: ") else []
        listing = ["rev-list", "--first-parent", f"--max-count={len(own) + 1000}", str(stretch.after), *since]
        if made := tuple(commit for commit in reversed(repository.ask(*listing).split()) if commit in own):
            found.append(NewCommits(repository, workspace, replace(stretch, made=made)))
    return found


async def git_before(commits: GitChange, workspace: Workspace) -> str:
    """A folder with a `git` that shows the repository as it was just before the commits. The real one isn't touched."""
    args = [commits.name, commits.before or "", commits.after or ""]
    env = {"TMPDIR": str(workspace.checkpoints.boundary.temporary)}  # a path that also holds outside the sandbox
    output = await workspace.run(_BEFORE_THE_COMMIT, timeout=120, args=args, env=env, errors_apart=True)
    if output.exit_code != 0:
        raise SpragError(f"The commit can't be shown to the hook: {output.errors.strip()}")
    return output.text.strip()


def unstaging(repository: Repository, paths: Iterable[Path], own: Sequence[GitChange], *, head: str) -> list[GitChange]:
    """What takes the agent's staging of these files back: to what was staged before, or else to the commit `head`."""
    changed, now = net(own), read_index(repository)
    has_moved = any(it.by_git or (it.name == "HEAD" and it.before != it.after) for it in own)
    committed = objects_in(repository).listing(head) if has_moved and head else {}
    found = []
    for path in (os.path.relpath(path, repository.root) for path in paths):
        if (change := changed.get(name := INDEX + valid(path))) and now.get(name) == change.after:
            entry = committed.get(path)
            before = change.before if not has_moved else f"H {entry.mode:o} {entry.blob} 0" if entry else None
            found += [GitChange(name, change.after, before)] if before != change.after else []
    return found


def for_undo(repository: Repository, changes: Sequence[GitChange], *, redo: bool = False) -> list[GitChange]:
    """What takes these changes back, or with `redo` makes them again. If that would cost anyone anything, raise."""
    wanted = {name: it if redo else it.reversed() for name, it in net(changes).items() if name != "refs/stash"}
    # No stash is ever dropped: it may be the only copy.
    wanted = {name: it for name, it in wanted.items() if it.after or not name.startswith(STASH)}
    if not (wanted and repository.folders):
        return []
    now = read_refs(repository) | read_index(repository)
    pending = [
        change for name, change in wanted.items() if now.get(name) != change.after and change.before != change.after
    ]
    if problem := _obstacle(repository, changes, pending, wanted.get("HEAD"), now):
        raise SpragError(f"Nothing was changed, because {problem}. {'' if redo else _KEEP_GIT}".strip())
    return [change for change in pending if now.get(change.name) == change.before]


def _obstacle(
    repository: Repository,
    made: Sequence[GitChange],
    pending: Sequence[GitChange],
    head: GitChange | None,
    now: dict[str, str],
) -> str | None:
    changing = {change.name for change in pending}
    for name, verb in UNDER_WAY.items():
        if name in now and (name not in changing or verb == "rebase"):
            return f"a {verb} is under way. Finish it, or run `git {verb} --abort`"
        if name in changing and verb == "rebase":
            return "the run ended a rebase that was under way, and that can't be taken up again"
    refs = [change for change in pending if change.name == "HEAD" or change.name.startswith("refs/")]
    if refs and head and now["HEAD"] != head.before:
        return f"the run left {short(head.before)} checked out, and now {short(now['HEAD'])} is"
    listed = repository.ask("for-each-ref", "--format=%(refname) %(worktreepath)", "refs/heads").splitlines()
    worktrees = {name: path for name, _, path in (line.partition(" ") for line in listed) if path}
    for change in refs:
        chain = [it for it in made if it.name == change.name]
        is_broken = any(one.after != other.before for one, other in pairwise(chain))
        if is_broken or now.get(change.name) != change.before:
            return f"someone else has also committed to or moved {short(change.name)}"
        if Path(worktrees.get(change.name, repository.root)) != repository.root:
            return f"{short(change.name)} is checked out in {worktrees[change.name]}"
        commits = [commit for it in chain for commit in it.made]
        unpushed = repository.ask("rev-list", "--ignore-missing", *commits, "--not", "--remotes").split()
        if change.before in commits and not set(commits) <= set(unpushed):
            return f"the run's commits on {short(change.name)} have been pushed"
    return None


def described(change: GitChange) -> str | None:
    """What was done to a ref, in words."""
    if change.name.startswith(STASH):
        return f"stash {str(change.after)[:12]} is in the list again"
    if change.name.startswith(INDEX):
        return None
    if change.name in UNDER_WAY:
        return f"the {UNDER_WAY[change.name]} is {'under way again' if change.after else 'called off'}"
    if change.name == "HEAD":
        return f"switched from {short(change.before)} to {short(change.after)}"
    was = f" (it was at the commit {short(change.before)})" if change.before else ""
    return f"{short(change.name)} is {f'now at {short(change.after)}' if change.after else 'deleted'}{was}"


def short(name: str | None) -> str:
    name = (name or "nothing").removeprefix("ref: ")
    return name.split("/", 2)[2] if name.startswith("refs/") else name[:12]
