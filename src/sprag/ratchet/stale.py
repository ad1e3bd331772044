"""The lines of the instructions that name a path or a script that is gone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from sprag.project import Project
from sprag.ratchet.instructions import Line
from sprag.util.git import Repository, files_in
from sprag.util.paths import NOT_SOURCE
from sprag.util.text import as_text

_PATH = re.compile(r"(?:\./)?([\w@.-]+(?:/[\w@.-]+)*/?)(?::\d+)?")
_MADE_UP = re.compile(r"(?i)foo|bar\b|example|\bmy[A-Z_-]|your|xxx|name\b|path/to|\.\.|\bnew[_-]")
_NOT_MEANT_TO_EXIST = re.compile(
    r"(?i)\b(creat|add|remov|delet|renam|generat|written|writes|legacy|old|no longer|never|not|don't)|e\.g\."
)
# Each runner, with the files that define its scripts. A script is gone if its name is nowhere in them.
_RUNNERS = {
    r"(?:npm|pnpm|yarn|bun) run": r"package\.json",
    r"make": r"(?i)(gnu)?makefile|.*\.mk",
    r"just": r"(?i)\.?justfile|.*\.just",
    r"mise run": r"\.?mise.*\.toml",
}


@dataclass(frozen=True)
class Stale:
    file: str
    line: int
    name: str
    why: str


class _Names:
    def __init__(self, project: Project) -> None:
        self.root, self.git = project.root, Repository.at(project.root)
        self.files = files_in(self.root)
        self.present = self._as_text([name for name in self.files if (self.root / name).exists()])

    @staticmethod
    def _as_text(names: Sequence[str]) -> str:
        return "".join(f"/{name}/\n" for name in names)

    @cached_property
    def deleted(self) -> str:
        options = ("--max-count=5000", "--diff-filter=D", "--no-renames", "--name-only", "--format=", "-z")
        return self._as_text(self.git.ask("log", *options).replace("\n", "\0").split("\0") if self.git.folders else [])

    def why_gone(self, name: str, line: Line) -> str:
        """A path may be written from any folder, so it is there if some path ends that way."""
        part, places = f"/{name.strip('/')}/", (self.root, line.path.parent)
        if (
            not re.search(r"/|\w\.[a-z]{1,5}$", name)
            or part in self.present
            or any((it / name).exists() for it in places)
        ):
            return ""
        if not (NOT_SOURCE | {".git"}).isdisjoint(PurePath(name).parts) or (
            self.git.folders and self.git.ask("check-ignore", name)
        ):
            return ""
        if part in self.deleted:
            return "it was deleted or moved"
        has_a_home = "/" in name.strip("/") and any((it / PurePath(name).parts[0]).is_dir() for it in places)
        is_plain = not (_MADE_UP.search(name) or _NOT_MEANT_TO_EXIST.search(line.advice))
        return "there is no such path" if has_a_home and is_plain and re.search(r"/$|\.[a-z]{1,5}$", name) else ""

    def lacks_script(self, files: str, script: str) -> bool:
        paths = [self.root / name for name in self.files if re.fullmatch(files, PurePath(name).name)]
        text = "\n".join(as_text(path.read_bytes()) for path in paths if path.is_file())
        is_open_ended = (
            re.search(r"(?m)^(-?include |%|\$\(\w+\):)", text) or f"/{script.replace(':', '/')}/" in self.present
        )
        return (
            bool(paths)
            and not is_open_ended
            and not re.search(
                rf"(?m)(^|[\"'.]|^[\w -]* ){re.escape(script)}[\"'\]]?( [^\n:]*)?\s*[:=\]]|{re.escape(script)}[\"']?\]",
                text,
            )
        )


def stale_lines(project: Project, lines: Sequence[Line]) -> list[Stale]:
    names = _Names(project)
    return list(dict.fromkeys(stale for line in lines for stale in _stale_in(line, names)))


def _stale_in(line: Line, names: _Names) -> Iterator[Stale]:
    spans = re.findall(r"`([^`]+)`", line.advice)
    for span in [*spans, *re.findall(r"\]\(([^)#\s]+)", line.advice)]:
        words = span.split()
        # In a command, only what it runs is sure to be a path.
        for word in words[:2] if len(words) > 1 else words:
            found = _PATH.fullmatch(word)
            if found and (len(words) == 1 or "/" in word) and (why := names.why_gone(found[1], line)):
                yield Stale(line.file, line.number, found[1], why)
    rows = enumerate(line.code.splitlines(), start=line.code_lines.start + 2)
    for number, code in [*((line.number, span) for span in spans), *rows]:
        for runner, files in _RUNNERS.items():
            for found in re.finditer(rf"(?:^\s*|&& )({runner} ([a-z][\w:-]*))(?=\s|$)", code):
                if not _MADE_UP.search(found[2]) and names.lacks_script(files, found[2]):
                    yield Stale(line.file, number, found[1], "there is no such script")
