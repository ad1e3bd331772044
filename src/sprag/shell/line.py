"""Parsing a line of shell into its commands. Each line is parsed once, however many parts of Sprag ask."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

SHELLS = {"bash", "sh", "zsh", "dash"}
_WRAPPERS = {"env", "sudo", "command", "exec", "nohup", "setsid", "nice", "time", "timeout", "xargs", "stdbuf", "npx"}
_RUNNERS = {"uv", "poetry", "pdm", "pipenv", "hatch"}
_MAX_NESTING = 8
_MOST_FOLDERS = 64


@dataclass(frozen=True)
class Command:
    """One command. `folders` are those that it may run in: a `cd` can end with its subshell, so all count."""

    words: tuple[str, ...]
    folders: tuple[str, ...]

    @property
    def program(self) -> str:
        return PurePath(self.words[0]).name or self.words[0]

    @property
    def plain(self) -> str:
        """The command as it is usually written: without its program's folder, or git's options before the verb."""
        rest = self.words[1:]
        while self.program == "git" and rest and rest[0].startswith("-"):
            rest = rest[2:] if rest[0] in ("-C", "-c", "--git-dir", "--work-tree", "--namespace") else rest[1:]
        return " ".join([self.program, *rest])

    @property
    def operands(self) -> list[str]:
        return [word for word in self.words[1:] if word and not word.startswith("-")]

    def substitutions(self) -> list[tuple[str, str, str]]:
        """For a `sed -i`: each path, with the text that goes and the text that comes."""
        if self.program != "sed" or not any(word.startswith(("-i", "--in-place")) for word in self.words):
            return []
        scripts = [word for option, word in pairwise(self.words) if option == "-e"] or self.operands[:1]
        paths, found = [path for path in self.operands if path not in scripts], []
        for script in scripts:
            replaced = [match[1:] for match in re.findall(r"s([/|#@,])(.*?)\1(.*?)\1", script)]
            added = [("", re.sub(r"^[\d$]*[aic]\\?", "", script))]
            found += [(path, old, new) for old, new in replaced or added for path in paths]
        return found


@dataclass(frozen=True)
class ShellLine:
    """A parsed line. `commands` includes those in pipes, lists, substitutions and `bash -c`, and behind `env`."""

    syntax: "Node"
    commands: tuple[Command, ...]


@lru_cache(maxsize=64)
def parse(line: str) -> ShellLine:
    syntax, commands = _syntax(line), []
    folders: tuple[str, ...] = (".",)
    for words in _words(syntax, 0):
        commands.append(Command(tuple(words), folders))
        if words[0] in ("cd", "pushd") and len(words) > 1 and len(folders) < _MOST_FOLDERS:
            folders += tuple(os.path.join(folder, words[-1]) for folder in folders)
    return ShellLine(syntax, tuple(commands))


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def _syntax(line: str) -> "Node":
    return _parser().parse(line.encode(errors="replace")).root_node


def walk(top: "Node") -> Iterator["Node"]:
    """Each node, in the order written."""
    pending = [top]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def word_of(node: "Node") -> str:
    text = (node.text or b"").decode(errors="replace")
    try:
        return " ".join(shlex.split(text))
    except ValueError:
        return text


def _words(syntax: "Node", depth: int) -> Iterator[list[str]]:
    for node in walk(syntax):
        if node.type == "command":
            parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            yield from _unwrap([word_of(part) for part in parts], depth)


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
        yield from _words(_syntax(" ".join(rest)), depth + 1)
    elif program in SHELLS:
        for option, script in pairwise(rest):
            if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                yield from _words(_syntax(script), depth + 1)
