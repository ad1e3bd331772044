"""The scripts that a line of shell runs, which is what a hook or an MCP server needs protected."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath

from sprag.core.commands import SHELLS, with_folders

_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|node|deno|bun|tsx|ruby|perl|php|bash|sh|zsh|dash|source|\.")
_RECIPES = {"make": ("GNUmakefile", "makefile", "Makefile"), "just": ("justfile",)}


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
    takes_a_value = r"[-+]\w*[oO]" if program in SHELLS else r"-[XWr]|--require|--import|--loader"
    for before, word in pairwise(words):
        if re.fullmatch(r"-[a-zA-Z]*c|-m|-n|--check", word) or (word == "-e" and program not in SHELLS):
            break
        if not (word.startswith(("-", "+")) or word == "run" or re.fullmatch(takes_a_value, before)):
            return [word]
    return []
