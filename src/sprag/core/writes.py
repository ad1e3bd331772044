"""A guess at what a line of shell writes, from its words alone."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from sprag.core.commands import parse, walk, with_folders, word_of

if TYPE_CHECKING:
    from tree_sitter import Node


def written_files(line: str) -> Iterator[tuple[str, str | None, str | None]]:
    """Each path, with the text that goes and the text that comes."""
    listed = list(with_folders(line))
    for words, folders in listed:
        yield from ((os.path.join(folders[-1], path), old, new) for path, old, new in _written_by(words))
    for node in walk(parse(line)) if ">" in line or "tee" in line else ():
        for path, before, after in _redirected(node) if node.type in ("redirected_statement", "pipeline") else ():
            yield os.path.join(listed[-1][1][-1] if listed else ".", path), before, after


def _written_by(words: Sequence[str]) -> Iterator[tuple[str, str | None, str | None]]:
    program, operands = words[0], [word for word in words[1:] if word and not word.startswith("-")]
    if program in ("rm", "mv", "touch", "truncate"):
        yield from ((path, "", None) for path in operands)
    elif program == "cp":
        yield from ((path, None, "") for path in operands[-1:])
    elif program == "sed" and operands and any(word.startswith(("-i", "--in-place")) for word in words):
        programs = [word for option, word in pairwise(words) if option == "-e"] or operands[:1]
        for script in programs:
            added = [("", re.sub(r"^[\d$]*[aic]\\?", "", script))]
            for old, new in [found[1:] for found in re.findall(r"s([/|#@,])(.*?)\1(.*?)\1", script)] or added:
                yield from ((path, old, new) for path in operands if path not in programs)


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
