"""Finding the commands in a line of shell."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

SHELLS = {"bash", "sh", "zsh", "dash"}
_WRAPPERS = {"env", "sudo", "command", "exec", "nohup", "setsid", "nice", "time", "timeout", "xargs", "stdbuf", "npx"}
_RUNNERS = {"uv", "poetry", "pdm", "pipenv", "hatch"}
_MAX_NESTING = 8


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def parse(line: str) -> "Node":
    return _parser().parse(line.encode(errors="replace")).root_node


def walk(top: "Node") -> Iterator["Node"]:
    """Each node, in the order written."""
    pending = [top]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def commands(line: str, depth: int = 0) -> Iterator[list[str]]:
    """The words of each command: in pipes, lists and substitutions, behind `env` and the like, and in `bash -c`."""
    for node in walk(parse(line)):
        if node.type == "command":
            parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            yield from _unwrap([word_of(part) for part in parts], depth)


def word_of(node: "Node") -> str:
    text = (node.text or b"").decode(errors="replace")
    try:
        return " ".join(shlex.split(text))
    except ValueError:
        return text


def _unwrap(words: list[str], depth: int) -> Iterator[list[str]]:
    if not words or depth > _MAX_NESTING:
        return
    yield words
    program, rest = PurePath(words[0]).name, words[1:]
    if program in _WRAPPERS or (program in _RUNNERS and rest[:1] == ["run"]):
        # Which options take a value differs by wrapper, so any word that follows an option may be the program.
        rest = rest[1:] if program in _RUNNERS else rest
        for index, word in enumerate(rest[:8]):
            if not re.fullmatch(r"-.*|\w+=.*|[\d.]+[smh]?|\{\}", word):
                yield from _unwrap(rest[index:], depth + 1)
                if index == 0 or not rest[index - 1].startswith("-"):
                    break
    elif program == "eval":
        yield from commands(" ".join(rest), depth + 1)
    elif program in SHELLS:
        for option, script in pairwise(rest):
            if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                yield from commands(script, depth + 1)


def plain_commands(line: str) -> list[str]:
    """Each command as it is usually written: without its program's folder, or git's options before the verb."""
    found = []
    for program, *rest in commands(line):
        program = PurePath(program).name
        while program == "git" and rest and rest[0].startswith("-"):
            rest = rest[2:] if rest[0] in ("-C", "-c", "--git-dir", "--work-tree", "--namespace") else rest[1:]
        found.append(" ".join([program, *rest]))
    return found


def with_folders(line: str) -> Iterator[tuple[list[str], list[str]]]:
    """Each command's words, with the folders that it may run in. A `cd` can end with its subshell, so all count."""
    folders = ["."]
    for words in commands(line):
        yield words, list(folders)
        if words[0] in ("cd", "pushd") and len(words) > 1 and len(folders) < 64:
            folders += [os.path.join(folder, words[-1]) for folder in folders]
