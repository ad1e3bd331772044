"""Finding the commands in a line of shell, and the scripts that they run."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_SHELLS = {"bash", "sh", "zsh", "dash"}
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|node|deno|bun|tsx|ruby|perl|php|bash|sh|zsh|dash|source|\.")
_WRAPPERS = {"env", "sudo", "command", "exec", "nohup", "setsid", "nice", "time", "timeout", "xargs", "stdbuf", "npx"}
_RUNNERS = {"uv", "poetry", "pdm", "pipenv", "hatch"}
_RECIPES = {"make": ("GNUmakefile", "makefile", "Makefile"), "just": ("justfile",)}
_MAX_NESTING = 8


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def commands(line: str, depth: int = 0) -> Iterator[list[str]]:
    """The words of each command: in pipes, lists and substitutions, behind `env` and the like, and in `bash -c`."""
    pending = [_parser().parse(line.encode(errors="replace")).root_node]
    while pending:
        node = pending.pop()
        pending += reversed(node.children)
        if node.type == "command":
            parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            yield from _unwrap([_word(part) for part in parts], depth)


def _word(node: "Node") -> str:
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
    elif program in _SHELLS:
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


def written_files(line: str) -> Iterator[tuple[str, str | None, str | None]]:
    """A guess at what a line writes, for where it can't be run: each path, with the text that goes and that comes."""
    listed = list(with_folders(line))
    for words, folders in listed:
        yield from ((os.path.join(folders[-1], path), old, new) for path, old, new in _written_by(words))
    pending = [_parser().parse(line.encode(errors="replace")).root_node] if ">" in line or "tee" in line else []
    while pending:
        node = pending.pop()
        pending += node.children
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
    targets, texts, pending = [], [], [statement]
    while pending:
        node = pending.pop()
        pending += node.children
        words = [_word(part) for part in node.named_children] if node.type in ("command", "file_redirect") else []
        if node.type == "heredoc_body":
            texts.append((node.text or b"").decode(errors="replace"))
        elif node.type == "file_redirect" and any(part.type in (">", ">>", "&>", ">|") for part in node.children):
            targets += words[-1:]
        elif words[:1] == ["tee"]:
            targets += [word for word in words[1:] if not word.startswith("-")]
        elif words[:1] in (["echo"], ["printf"]):
            texts.append(" ".join(word for word in words[1:] if word not in ("-e", "-n")).replace("\\n", "\n"))
    yield from ((target, None, "\n".join(texts)) for target in targets)


def with_folders(line: str) -> Iterator[tuple[list[str], list[str]]]:
    """Each command's words, with the folders that it may run in. A `cd` can end with its subshell, so all count."""
    folders = ["."]
    for words in commands(line):
        yield words, list(folders)
        if words[0] in ("cd", "pushd") and len(words) > 1 and len(folders) < 64:
            folders += [os.path.join(folder, words[-1]) for folder in folders]


def scripts(line: str) -> list[str]:
    """The files that a line runs as programs, as opposed to those that it works on."""
    found = (
        os.path.join(folder, name)
        for words, folders in with_folders(line)
        for name in _scripts(words)
        for folder in folders
    )
    return list(dict.fromkeys(map(os.path.normpath, found)))


def _scripts(words: Sequence[str]) -> list[str]:
    program = PurePath(words[0]).name or words[0]
    if program in _RECIPES:
        text = " ".join(words)
        folder, named = (
            re.findall(r" (?:-C ?|--directory[= ])(\S+)", text),
            re.findall(r" (?:-f ?|--\w*file[= ])(\S+)", text),
        )
        return [os.path.join(*folder, name) for name in named or _RECIPES[program]]
    if not _INTERPRETER.fullmatch(program):
        return [words[0]] if "/" in words[0] else []
    takes_a_value = r"[-+]\w*[oO]" if program in _SHELLS else r"-[XWr]|--require|--import|--loader"
    for before, word in pairwise(words):
        if re.fullmatch(r"-[a-zA-Z]*c|-m|-n|--check", word) or (word == "-e" and program not in _SHELLS):
            break
        if not (word.startswith(("-", "+")) or word == "run" or re.fullmatch(takes_a_value, before)):
            return [word]
    return []
