"""Parsing a line of shell into its commands. Each line is parsed once, however many parts of Sprag ask."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

SHELLS = {"bash", "sh", "zsh", "dash"}
_WRAPPERS = {"env", "sudo", "command", "exec", "nohup", "setsid", "nice", "time", "timeout", "xargs", "stdbuf", "npx"}
_WRAPPERS |= {"corepack", "bunx", "uvx", "doas"}
_RUNNERS = {"uv", "poetry", "pdm", "pipenv", "hatch"}
_QUOTING = re.compile(r"""["'\\\s]""")
_MAX_NESTING = 8
_MOST_FOLDERS = 64
_MOST_READINGS = 200
# Undo restores files. It can't restore git's history, or anything that has left the machine.
_IRREVERSIBLE = re.compile(
    r"git (push|rebase(?! --(continue|show-current-patch))|prune|remote (remove|rm|rename|set-url))( |$)"
    r"|git repack( .*)? -\w*a|git (filter-branch|filter-repo|stash (drop|clear)"
    r"|reflog (expire|delete)|worktree remove)( |$)"
    r"|git reset( .*)? --hard|git gc .*--prune|git (branch|tag|update-ref)( .*)? (-\w*[dDfM]\w*|--delete|--force)( |$)"
    r"|git (checkout( .*)? -B|switch( .*)? -C)"
    r"|git clean(?!.* (-\w*n|--dry-run))( .*)? -\w*([xX]|ff)"
    r"|(npm|pnpm|yarn|cargo|uv|poetry) publish|(python[\d.]* -m )?twine upload"
    r"|docker (image |compose )?push|gh (pr merge|release create|repo delete)"
    r"|(terraform|tofu) (apply|destroy)|kubectl (apply|delete)"
)
_BRINGS = re.compile(
    r"git (checkout|switch|restore|stash|merge|pull|rebase|reset|cherry-pick|revert|worktree|bisect|submodule"
    r"|am|clone|sparse-checkout|lfs (pull|checkout))( |$)"
)


@dataclass(frozen=True)
class Command:
    """One command. `folders` are those that it may run in: a `cd` can end with its subshell, so all count."""

    words: tuple[str, ...]
    folders: tuple[str, ...]

    @property
    def program(self) -> str:
        return self.words[0].rstrip("/").rpartition("/")[2] or self.words[0]

    @cached_property
    def plain(self) -> str:
        """The command as it is usually written: without its program's folder, or git's options before the verb."""
        rest = self.words[1:]
        while self.program == "git" and rest and rest[0].startswith("-"):
            rest = rest[2:] if rest[0] in ("-C", "-c", "--git-dir", "--work-tree", "--namespace") else rest[1:]
        return " ".join([self.program, *rest])

    @property
    def readings(self) -> list[str]:
        """`plain`, and the command without the options before its first two verbs, each of which may take a value."""
        words, found = self.plain.split(" "), {self.plain: None}
        pending: list[tuple[int, tuple[str, ...]]] = [(1, (words[0],))]
        seen: set[tuple[int, tuple[str, ...]]] = set()
        while pending and len(seen) < _MOST_READINGS:
            if (state := pending.pop()) in seen:
                continue
            seen.add(state)
            index, verbs = state
            if index < len(words) and words[index].startswith(("-", "+")):
                pending += [(index + 1, verbs)] if "=" in words[index] else [(index + 1, verbs), (index + 2, verbs)]
            elif index < len(words):
                found[" ".join([*verbs, *words[index:]])] = None
                if len(verbs) == 1 and self.program != "git":
                    pending.append((index + 1, (*verbs, words[index])))
        return list(found)

    @property
    def is_irreversible(self) -> bool:
        expires = self.program == "git" and any(re.match(r"(?i)gc\.\w*expire\w*=", word) for word in self.words)
        return expires or any(map(_IRREVERSIBLE.match, self.readings))

    @property
    def brings_files(self) -> bool:
        """Whether it is a git command that writes files as some commit or stash has them."""
        return bool(_BRINGS.match(self.plain))

    @property
    def script(self) -> str | None:
        """The line that it hands to `eval` or to a shell."""
        if self.program == "eval":
            return " ".join(self.words[1:])
        pairs = pairwise(self.words[1:] if self.program in SHELLS else ())
        return next((script for option, script in pairs if re.fullmatch(r"-[a-z]*c[a-z]*", option)), None)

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
        commands.append(Command(words, folders))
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


def text_of(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def word_of(node: "Node") -> str:
    text = text_of(node)
    try:
        return " ".join(shlex.split(text)) if _QUOTING.search(text) else text
    except ValueError:
        return text


def arguments(command: "Node") -> list["Node"]:
    return [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]


def readings(command: "Node") -> list[Command]:
    """A command as it is written, then as what each wrapper in it runs."""
    return [Command(tuple(words), (".",)) for words in _unwrap(list(map(word_of, arguments(command))), 0)]


def _words(syntax: "Node", depth: int) -> Iterator[tuple[str, ...]]:
    for node in walk(syntax):
        if node.type != "command":
            continue
        for command in readings(node):
            yield command.words
            if command.script is not None and depth < _MAX_NESTING:
                yield from _words(_syntax(command.script), depth + 1)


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
    elif start := next((index for index, word in enumerate(rest, start=1) if _runs_the_rest(program, rest, word)), 0):
        yield from _unwrap(rest[start:], depth + 1)


def _runs_the_rest(program: str, arguments: list[str], word: str) -> bool:
    """Whether a command follows this argument, as in `find -exec` or `mise exec --`."""
    if program == "find":
        return word in ("-exec", "-execdir")
    return word == "--" and arguments[0] in ("exec", "x")
