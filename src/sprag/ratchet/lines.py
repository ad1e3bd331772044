"""A rule's line in AGENTS.md. Adding or removing one leaves every other byte of the file as it was."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sprag.project import Project
from sprag.util.errors import UsageError
from sprag.util.markers import items, without_rules
from sprag.util.paths import from_root, instructions_file, read_text

_LONGEST = 400


@dataclass(frozen=True)
class Line:
    path: Path
    number: int
    text: str
    advice: str
    rule: str | None


def instruction_files(project: Project) -> list[Path]:
    found = (instructions_file(folder) for folder in from_root(project.root, project.workspace))
    return [path for path in found if path and path.is_file()]


def rule_lines(project: Project) -> Iterator[Line]:
    """Each marked line, and each list item outside code blocks."""
    for path in instruction_files(project):
        for item in items(read_text(path)):
            yield Line(path, item.lines.start + 1, item.text, item.advice, item.rule)


def line_for(id: str, advice: str) -> str:
    text = " ".join(advice.split()).removeprefix("- ")
    if not text or len(text) > _LONGEST or "<!--" in text or "-->" in text or not text.isprintable():
        raise UsageError(f"A rule is one line of at most {_LONGEST} printable characters, with no HTML comment in it.")
    return f"- {text} <!-- sprag:{id} -->"


def target(project: Project) -> Path:
    """A new AGENTS.md would hide a CLAUDE.md, so where there is only that, the line goes there."""
    path = instructions_file(project.base) or project.base / "AGENTS.md"
    if not path.resolve().is_relative_to(project.root):
        raise UsageError(f"{path} is a link that leads out of the project, so Sprag won't write to it.")
    if path.exists():
        read_text(path)
    return path


def append(path: Path, line: str) -> None:
    before = path.read_bytes() if path.exists() else b""
    newline = "\r\n" if b"\r\n" in before else "\n"
    ends_open = before.removeprefix(b"\xef\xbb\xbf") and not before.endswith(b"\n")
    with path.open("ab") as file:
        file.write((newline + line if ends_open else line + newline).encode())


def remove(path: Path, id: str) -> None:
    real = path.resolve()
    draft = real.with_name(f".{real.name}.new")
    draft.write_bytes(without_rules(real.read_bytes().decode(), [id]).encode())
    draft.chmod(real.stat().st_mode)
    draft.replace(real)
