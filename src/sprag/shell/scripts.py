"""The scripts that a line of shell runs, which is what a hook or an MCP server needs protected."""

import os
import re
from itertools import pairwise

from sprag.shell.line import SHELLS, Command, parse

_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|node|deno|bun|tsx|ruby|perl|php|bash|sh|zsh|dash|source|\.")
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
        folder, named = (
            re.findall(r" (?:-C ?|--directory[= ])(\S+)", text),
            re.findall(r" (?:-f ?|--\w*file[= ])(\S+)", text),
        )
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
