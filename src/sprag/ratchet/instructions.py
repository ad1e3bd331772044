"""A project's instruction files and their lines. A change to one leaves every other byte as it was."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from sprag.errors import UsageError
from sprag.project import Project
from sprag.ratchet import agents
from sprag.util.edits import rewrite
from sprag.util.front_matter import Document
from sprag.util.git import Repository
from sprag.util.markers import MARKER, Item, items, with_marker
from sprag.util.paths import NOT_SOURCE, child, from_root, read_text
from sprag.workspace.setup_files import imported_by

_NAMES = ("agents.md", "agents.override.md", "claude.md", "claude.local.md", "gemini.md")
_NOT_OURS = NOT_SOURCE | {"testdata", "fixtures", "third_party", "worktrees", ".worktrees", ".sprag"}
_LONGEST = 400
_DIRECTIVE = re.compile(
    r"\b(never|always|must|should|do not|don['\u2019]t|avoid|make sure|ensure|required|forbidden|instead of|before)\b"
    r"|^\W*no (`|bare |wildcard )|^\W*(any|every|each) .*\b(needs|requires)\b"
    r"|(^|[.:;] )\W*(use|run|prefer|keep|write|add|update|follow|only|put|name|include|commit|call|ask)\b(?!\W*:)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Line(Item):
    """`file` is the path from the project's root. `scope` has the globs that its file is for, if not for everything."""

    path: Path = Path()
    file: str = ""
    scope: tuple[str, ...] = ()

    @property
    def number(self) -> int:
        return self.lines[0] + 1

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def is_directive(self) -> bool:
        """Whether it tells an agent what to do, and doesn't only describe the project."""
        return bool(_DIRECTIVE.search(self.advice)) and not (self.is_heading and not self.code)


def instruction_files(project: Project) -> list[Path]:
    """Those of every agent, with what they import. A file that two names lead to is listed once."""
    repository = Repository.at(project.root)
    tracked = repository.names("ls-files", "-z", "--", ":(icase)*.md") if repository.folders else []
    nested = [
        project.root / it
        for it in tracked
        if PurePath(it).name.lower() in _NAMES and _NOT_OURS.isdisjoint(PurePath(it).parts)
    ]
    found = []
    for folder in from_root(project.root, project.workspace):
        found += _present(folder, [*_NAMES, ".claude/CLAUDE.md"]) + _claude_rules(folder)
    return _with_imports(project, [*found, *filter(_is_readable, nested)])


def _is_readable(path: Path) -> bool:
    """A bad file far from here must not stop every command."""
    with suppress(UsageError):
        return bool(read_text(path))
    return False


def _present(folder: Path, names: Sequence[str]) -> list[Path]:
    found = (child(folder / PurePath(name).parent, PurePath(name).name) for name in names)
    return [path for path in found if path and path.is_file()]


def _claude_rules(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / ".claude/rules").rglob("*") if path.suffix.lower() == ".md")


def _with_imports(project: Project, paths: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    pending = sorted(paths, key=Path.is_symlink)
    while pending:
        path = pending.pop(0)
        if (real := path.resolve()) not in found and real.is_relative_to(project.root) and path.is_file():
            found[real] = path
            pending += [
                it
                for it in imported_by(path, read_text(path)).values()
                if it and it.suffix.lower() == ".md" and _is_readable(it)
            ]
    return list(found.values())


def _scope(project: Project, path: Path) -> tuple[str, ...]:
    if path in _claude_rules(project.root):
        return tuple(Document.read(path).items("paths"))
    folder = os.path.relpath(path.parent.parent if path.parent.name == ".claude" else path.parent, project.base)
    return (f"/{folder}/**",) if path.name.lower() in _NAMES and not folder.startswith(".") else ()


def rule_lines(project: Project) -> Iterator[Line]:
    for path in instruction_files(project):
        file, scope = os.path.relpath(path, project.root), _scope(project, path)
        for item in items(read_text(path)):
            yield Line(**vars(item), path=path, file=file, scope=scope)


def line_at(lines: Sequence[Line], project: Project, file: str, number: int) -> Line:
    """The line at a place. A place in a code block stands for the line that leads into it."""
    path = (project.root / file).resolve()
    own = [line for line in lines if line.path.resolve() == path or line.file.lower() == file.lower()]
    if not own:
        raise UsageError(f"{file} is not one of the project's instruction files, or has no lines.")
    if found := next((line for line in own if number - 1 in (*line.lines, *line.code_lines)), None):
        return found
    raise UsageError(f"{file} has no instruction at line {number}. `sprag adopt --list` gives the lines.")


def tokens_a_turn(project: Project) -> dict[str, int]:
    """For each agent, what the project's files that it always loads cost, at four characters a token."""
    found = {}
    for agent in map(agents.named, agents.NAMES):
        folders = from_root(project.root, project.workspace)
        groups = ([path for folder in folders for path in _present(folder, names)] for names in agent.instructions)
        rules = [it for it in _claude_rules(project.root) if agent.name == "claude-code" and not _scope(project, it)]
        paths = _with_imports(project, [*next(filter(None, groups), []), *rules])
        found[agent.title] = sum(len(read_text(path)) for path in paths) // 4
    return {title: tokens for title, tokens in found.items() if tokens}


def written_at(project: Project, lines: Sequence[Line]) -> dict[str, int]:
    """When each line was first committed, by its place. Moving it or marking it doesn't count."""
    repository, first, time = Repository.at(project.root), dict[str, int](), 0
    if not (repository.folders and lines):
        return {}
    files = sorted({*(line.file for line in lines), "AGENTS.md", "CLAUDE.md"})
    plain = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-show-signature")
    for row in repository.ask("log", "--reverse", "-p", "-U0", *plain, "--format=%x01%at", "--", *files).split("\n"):
        if row.startswith("\x01"):
            time = int(row[1:])
        elif row.startswith("+"):
            first.setdefault(_bare(row[1:]), time)
    times = {line.place: [first.get(_bare(row)) for row in line.text.splitlines()] for line in lines}
    return {place: max(it or 0 for it in each) for place, each in times.items() if None not in each}


def _bare(row: str) -> str:
    return " ".join(re.findall(r"\w+", MARKER.sub("", row)))


def line_for(id: str, advice: str) -> str:
    text = " ".join(advice.split()).removeprefix("- ")
    if not text or len(text) > _LONGEST or "<!--" in text or "-->" in text or not text.isprintable():
        raise UsageError(f"A rule is one line of at most {_LONGEST} printable characters, with no HTML comment in it.")
    return f"- {text} <!-- sprag:{id} -->"


def file_for_lines(project: Project) -> Path:
    """The file for new lines: AGENTS.md, or CLAUDE.md if there is only that."""
    path = child(project.base, "AGENTS.md") or child(project.base, "CLAUDE.md") or project.base / "AGENTS.md"
    if not path.resolve().is_relative_to(project.root):
        raise UsageError(f"{path} is a link that leads out of the project, so Sprag won't write to it.")
    if path.exists():
        read_text(path)
    return path


def append_line(path: Path, line: str) -> None:
    before = path.read_bytes() if path.exists() else b""
    newline = "\r\n" if b"\r\n" in before else "\n"
    ends_open = before.removeprefix(b"\xef\xbb\xbf") and not before.endswith(b"\n")
    with path.open("ab") as file:
        file.write((newline + line if ends_open else line + newline).encode())


def mark(line: Line, id: str) -> None:
    """Tie a line to a rule. It is looked for again, since the user may have edited its file meanwhile."""

    def marked(text: str) -> str:
        same = [item for item in items(text) if item.advice == line.advice]
        if not same:
            raise UsageError(f"{line.place} has changed since it was read, so it was not marked as {id}.")
        return with_marker(text, min(same, key=lambda item: abs(item.lines[0] - line.lines[0])).lines[-1], id)

    rewrite(line.path, marked)
