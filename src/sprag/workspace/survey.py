"""Looking through a project once, at the start of a run, for what the boundary must hide or protect."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

from sprag.util.git import Repository, steering_files_of_nested
from sprag.util.paths import CACHES, DEPENDENCIES, HARNESS_FILES, inside

_NOT_ENTERED = {".git", ".claude", ".sprag", *CACHES, *(DEPENDENCIES - {"venv"})}
# An ignored folder may be data of any size. Past this many of its folders, the rest of it is not looked at.
_MOST_IGNORED_FOLDERS = 2_000


@dataclass
class Survey:
    """`repositories` are the git directories of nested repositories, and `steering` their settings and hooks."""

    secrets: set[Path] = field(default_factory=set)
    harness: list[Path] = field(default_factory=list)
    repositories: list[Path] = field(default_factory=list)
    steering: list[Path] = field(default_factory=list)


def survey(top: Path, repository: Repository, holds_secrets: Callable[[str], bool]) -> Survey:
    found, harness = Survey(), {name.lower() for name in HARNESS_FILES}
    for folder, folders, files in _walk(top, repository):
        found.secrets.update(Path(folder, name) for name in files if holds_secrets(f"{folder}/{name}"))
        found.harness += [Path(folder, name) for name in (*files, *folders) if name.lower() in harness]
        if folder != str(repository.root) and ".git" in (*files, *folders):
            found.steering += steering_files_of_nested(Path(folder, ".git"))
            found.repositories.append(Path(folder, ".git"))
    return found


def _walk(top: Path, repository: Repository) -> Iterator[tuple[str, list[str], list[str]]]:
    """Breadth first, so that what lies near the top of a huge ignored folder is still seen."""
    pending, visited = deque([str(top)]), 0
    ignored: set[str] | None = None
    entered: Counter[str] = Counter()
    while pending:
        folder, visited = pending.popleft(), visited + 1
        if ignored is None and visited > _MOST_IGNORED_FOLDERS:
            ignored = {f"{repository.root}/{name}" for name in repository.ignored()}
        if ignored and (owner := next((str(it) for it in Path(folder).parents if str(it) in ignored), None)):
            entered[owner] += 1
            if entered[owner] > _MOST_IGNORED_FOLDERS:
                continue
        for _, folders, files in islice(os.walk(folder), 1):
            yield folder, folders, files
            if "pyvenv.cfg" not in files:
                below = (f"{folder}/{name}" for name in folders if name not in _NOT_ENTERED)
                pending += [path for path in below if not os.path.islink(path)]


def matching(base: Path, glob: str, matches: Callable[[str], bool], top: Path, visible: Sequence[Path]) -> set[Path]:
    """The files and whole folders that a gitignore-style glob matches today, as far as the sandbox can see them."""
    fixed = list(takewhile(lambda part: not re.search(r"[*?\[]", part), glob.strip("/").split("/")))
    start = base.joinpath(*fixed) if "/" in glob.rstrip("/") else base
    if matches(str(start)) or (glob.endswith("/**") and len(fixed) == glob.strip("/").count("/")):
        return {start}
    if top.is_relative_to(start):
        start = top
    found: set[Path] = set()
    if not inside(start, visible):
        return found
    for folder, folders, files in os.walk(start):
        matched = {name for name in (*folders, *files) if matches(f"{folder}/{name}")}
        found.update(Path(folder, name) for name in matched)
        folders[:] = [name for name in folders if name not in matched and name not in _NOT_ENTERED]
    return found
