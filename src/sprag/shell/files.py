"""The files that a line of shell runs as programs, and a guess at those that it writes."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from sprag.shell.line import SHELLS, Command, parse, text_of, walk, word_of

if TYPE_CHECKING:
    from tree_sitter import Node


_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|node|deno|bun|tsx|ruby|perl|php|bash|sh|zsh|dash|source|\.")
# A line with none of this isn't seen to write anything.
MAY_WRITE = r">|\b(rm|mv|cp|touch|truncate|sed|tee)\b"
_RECIPES = {"make": ("GNUmakefile", "makefile", "Makefile"), "just": ("justfile",)}


def scripts(line: str) -> list[str]:
    """The files that a line runs as programs, as opposed to those that it works on."""
    found = []
    for command in parse(line).commands:
        found += [os.path.join(folder, name) for name in _scripts(command) for folder in command.folders]
    return list(dict.fromkeys(map(os.path.normpath, found)))


def _scripts(command: Command) -> list[str]:
    program, words = command.program, command.words
    if program in _RECIPES:
        text = " ".join(words)
        folder = re.findall(r" (?:-C ?|--directory[= ])(\S+)", text)
        named = re.findall(r" (?:-f ?|--\w*file[= ])(\S+)", text)
        return [os.path.join(*folder, name) for name in named or _RECIPES[program]]
    if not _INTERPRETER.fullmatch(program):
        return [words[0]] if "/" in words[0] else []
    takes_a_value = r"[-+]\w*[oO]" if program in SHELLS else r"-[XWr]|--require|--import|--loader"
    for before, word in pairwise(words):
        if re.fullmatch(r"-[a-zA-Z]*c|-m|-n|--check", word) or (word == "-e" and program not in SHELLS):
            break
        if not (word.startswith(("-", "+")) or word == "run" or re.fullmatch(takes_a_value, before)):
            return [word]
    return []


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
    program, operands = command.program, command.operands
    gone = {"rm": operands, "mv": operands[:-1]}.get(program, [])
    written = {"cp": operands[-1:], "mv": operands[-1:], "touch": operands, "truncate": operands}.get(program, [])
    return [*((path, "", None) for path in gone), *((path, None, "") for path in written), *command.substitutions()]


def _redirected(statement: "Node") -> Iterator[tuple[str, None, str]]:
    targets, texts = [], []
    for node in walk(statement):
        words = [word_of(part) for part in node.named_children] if node.type in ("command", "file_redirect") else []
        if node.type == "heredoc_body":
            texts.append(text_of(node))
        elif node.type == "file_redirect" and any(part.type in (">", ">>", "&>", ">|") for part in node.children):
            targets += words[-1:]
        elif words[:1] == ["tee"]:
            targets += [word for word in words[1:] if not word.startswith("-")]
        elif words[:1] in (["echo"], ["printf"]):
            texts.append(" ".join(word for word in words[1:] if word not in ("-e", "-n")).replace("\\n", "\n"))
    yield from ((target, None, "\n".join(texts)) for target in targets)
