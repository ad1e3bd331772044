"""Holding commits and uncommitted changes to the guards, whoever wrote them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sprag.checks.guard import STOP, Guard, Hit
from sprag.checks.trail import Trail
from sprag.core.effects import Change, Effect, FileEffect
from sprag.errors import RunFailed, UsageError
from sprag.project import Project
from sprag.project.offline_hooks import run_guard
from sprag.ratchet.replay import Record
from sprag.ratchet.working_tree import LARGEST_READ, WorkingTree
from sprag.util.git import GitError, Repository
from sprag.util.text import batched, valid
from sprag.workspace.diffs import texts_of
from sprag.workspace.provenance import RAW, changes_in, objects_in

MOST_COMMITS = 500
_AT_ONCE = 50


def why_not_in_git(guard: Guard) -> str:
    """Why commits can't show whether it was broken. Nothing, if they can."""
    if guard.looks_at == "command" or guard.requires:
        return "it is about commands, and commits don't record those"
    return "a matching command may do it, and commits don't say which one ran" if guard.unless else ""


def hits_in(guard: Guard, effect: Effect) -> list[Hit] | None:
    """The hits in a change that is judged as a whole, or None if the guard had no chance."""
    trail = Trail.of_changed(effect.paths)
    effect = STOP if guard.changes_with else effect
    return guard.hits(effect, trail) if guard.had_its_chance(effect, trail) else None


@dataclass(frozen=True)
class Commit:
    id: str
    time: int
    message: str
    changes: Sequence[Change]


def records_in_git(project: Project, guards: Sequence[Guard], span: str | None = None) -> dict[str, Record]:
    """Each guard's record in a range of commits, by default the latest. A first commit only imports, and is left out.

    `changes_with` is judged on the first-parent line, where a merged branch counts as one change.
    """
    repository = _repository(project)
    usable = [guard for guard in guards if not (guard.run or why_not_in_git(guard))]
    records = {guard.id: Record() for guard in usable}
    ways = {
        "--no-merges": [it for it in usable if not it.changes_with],
        "--first-parent": [it for it in usable if it.changes_with],
    }
    for way, judged in ways.items():
        commits = _log(project, repository, way, span) if judged and (span or repository.resolve("HEAD")) else []
        for commit, effect in _effects(repository, commits, judged):
            for guard in judged:
                if (hits := hits_in(guard, effect)) is not None:
                    subject = commit.message.partition("\n")[0]
                    evidence = subject if guard.commit_message or not hits else f"{hits[0].evidence} ({subject[:80]})"
                    records[guard.id].add(hits, commit.time, commit.id[:10], 0, evidence)
    return records


def is_shallow(project: Project) -> bool:
    return any((folder / "shallow").exists() for folder in Repository.at(project.root).folders)


def _repository(project: Project) -> Repository:
    if not (repository := Repository.at(project.root)).folders:
        raise UsageError(f"{project.root} is not a git repository, so it has no commits to judge.")
    repository.latest_commit()  # so that git says why, if it refuses the repository
    return repository


def _log(project: Project, repository: Repository, way: str, span: str | None) -> list[Commit]:
    options = [
        way,
        "--min-parents=1",
        "--diff-merges=first-parent",
        "--no-show-signature",
        "--format=%x00%x01%H %at%n%B%x00",
    ]
    which = ["--end-of-options", span, "--"] if span else [f"--max-count={MOST_COMMITS}", "HEAD", "--"]
    try:
        entries = os.fsdecode(repository.run("log", *RAW, *options, *which)).split("\0\x01")[1:]
    except GitError as error:
        raise UsageError(f"{span or 'HEAD'} is no range of this repository's commits. {error}") from None
    found, folder = [], os.path.relpath(project.base, project.root)
    for entry in entries:
        opening, _, raw = entry.partition("\0")
        header, _, message = opening.partition("\n")
        changes = [
            it for it in changes_in(raw.lstrip("\0\n") + "\0", folder) if not it.path.startswith(("../", ".sprag/"))
        ]
        found.append(Commit(header.split()[0], int(header.split()[1]), valid(message), changes))
    return found


def _effects(
    repository: Repository, commits: Sequence[Commit], guards: Sequence[Guard]
) -> Iterator[tuple[Commit, Effect]]:
    """Only the texts that a guard reads are fetched. What a partial clone lacks is passed over."""
    readers, objects = [guard for guard in guards if guard.looks_at == "texts"], objects_in(repository)
    for batch in batched(commits, _AT_ONCE):
        wanted = [it for commit in batch for it in commit.changes if any(guard.covers(it.path) for guard in readers)]
        blobs = list({entry.blob for it in wanted for entry in (it.before, it.after) if entry})
        sizes = (
            objects.git.ask("cat-file", "--batch-check=%(objectsize)", stdin="\n".join(blobs)).split("\n")
            if blobs
            else []
        )
        small = {blob for blob, size in zip(blobs, sizes, strict=False) if size.isdigit() and int(size) <= LARGEST_READ}
        read = [it for it in wanted if all(entry.blob in small for entry in (it.before, it.after) if entry)]
        texts, is_read = texts_of(read, objects), set(read)
        try:
            for commit in batch:
                files = [next(texts) if it in is_read else _unread(it) for it in commit.changes]
                yield commit, Effect(messages=[commit.message]).with_files(files)
        except RunFailed:
            continue


def _unread(change: Change) -> FileEffect:
    before, after = (f"\0{entry.blob}" if entry else None for entry in (change.before, change.after))
    return FileEffect(change.path, before, after)


@dataclass(frozen=True)
class Fault:
    guard: Guard
    hit: Hit
    number: int | None = None


def faults_since(project: Project, base: str) -> list[Fault]:
    """In all that has changed since this branch left `base`, committed or not, and in its commits' messages."""
    repository, tree = _repository(project), _tree(project)
    if base.startswith("-") or not (start := repository.ask("merge-base", base, "HEAD")):
        raise UsageError(f"{base} is no commit that shares history with HEAD. In a shallow clone, fetch more first.")
    messages = [commit.message for commit in _log(project, repository, "--no-merges", f"{start}..HEAD")]
    files = tree.changed_since(start, tree.status(ignored=False)[1])
    return _faults(project, tree, Effect(messages=messages).with_files(files))


def faults_staged(project: Project) -> list[Fault]:
    """In what the next commit would add. A merge adds nothing of its own. An unpushed commit may hold a companion."""
    repository, tree = _repository(project), _tree(project, os.environ.get("GIT_INDEX_FILE", ""))
    is_a_merge = repository.resolve("MERGE_HEAD")
    paths = [] if is_a_merge else tree.names_in("diff", "--cached", "--name-only", "-z", "--no-renames")
    before, after = tree.in_commit("HEAD", paths), tree.in_commit("", paths)
    files = [FileEffect(path, before[path], after[path]) for path in before if before[path] != after[path]]
    has_remotes = files and repository.ask("for-each-ref", "--count=1", "refs/remotes")
    unpushed = (
        tree.names_in("log", "--format=", "--name-only", "-z", "HEAD", "--not", "--remotes")
        if has_remotes and repository.resolve("HEAD")
        else []
    )
    companions = [it for it in unpushed if any(guard.is_companion(it) for guard in tree.guards)]
    return _faults(project, tree, Effect(files=files, paths=[*(file.path for file in files), *companions]))


def faults_in_message(project: Project, text: str) -> list[Fault]:
    rows = text.partition("# ------------------------ >8")[0].splitlines()
    # Git drops the comments only if the message was edited, and tells its hooks so in this way.
    is_edited = os.environ.get("GIT_EDITOR") != ":"
    effect = Effect(messages=["\n".join(row for row in rows if not (is_edited and row.startswith("#"))).strip()])
    return [Fault(guard, hit) for guard in _tree(project).guards if guard.commit_message for hit in guard.hits(effect)]


def _tree(project: Project, index: str = "") -> WorkingTree:
    guards = [rule.guard for rule in project.rules if rule.guard and not why_not_in_git(rule.guard)]
    return WorkingTree(project.base, guards, index and os.path.abspath(index))


def _faults(project: Project, tree: WorkingTree, effect: Effect) -> list[Fault]:
    effect = replace(effect, files=[file for file in effect.files if not file.path.startswith(".sprag/")])
    found, texts = [], {file.path: (file.after or "").split("\n") for file in effect.files}
    for guard in tree.guards:
        if guard.run:
            is_due = guard.on != "before_tool" and effect.files
            hits = run_guard(project, guard, effect, project.base) if is_due else []
        else:
            hits = hits_in(guard, effect) or []
        for hit in hits:
            rows = texts.get(hit.path or "", [])
            found.append(Fault(guard, hit, rows.index(hit.line) + 1 if guard.adds and hit.line in rows else None))
    return found
