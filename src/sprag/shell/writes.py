"""A guess at what a line of shell writes, from its words alone."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sprag.shell.line import Command, parse, walk, word_of

if TYPE_CHECKING:
    from tree_sitter import Node


def written_files(line: str) -> Iterator[tuple[str, str | None, str | None]]:
    """Each path, with the text that goes and the text that comes."""
    parsed, folder = parse(line), "."
    for command in parsed.commands:
        folder = command.folders[-1]
        yield from ((os.path.join(folder, path), old, new) for path, old, new in _written_by(command))
    for node in walk(parsed.syntax):
        if node.type in ("redirected_statement", "pipeline"):
            yield from ((os.path.join(folder, path), old, new) for path, old, new in _redirected(node))


def _written_by(command: Command) -> Sequence[tuple[str, str | None, str | None]]:
    if command.program in ("rm", "mv", "touch", "truncate"):
        return [(path, "", None) for path in command.operands]
    if command.program == "cp":
        return [(path, None, "") for path in command.operands[-1:]]
    return command.substitutions()


def _redirected(statement: "Node") -> Iterator[tuple[str, None, str]]:
    targets, texts = [], []
    for node in walk(statement):
        words = [word_of(part) for part in node.named_children] if node.type in ("command", "file_redirect") else []
        if node.type == "heredoc_body":
            texts.append((node.text or b"").decode(errors="replace"))
        elif node.type == "file_redirect" and any(part.type in (">", ">>", "&>", ">|") for part in node.children):
            targets += words[-1:]
        elif words[:1] == ["tee"]:
            targets += [word for word in words[1:] if not word.startswith("-")]
        elif words[:1] in (["echo"], ["printf"]):
            texts.append(" ".join(word for word in words[1:] if word not in ("-e", "-n")).replace("\\n", "\n"))
    yield from ((target, None, "\n".join(texts)) for target in targets)
