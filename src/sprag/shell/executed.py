"""A line of shell as it is executed: without the words that are only text, and with its inner scripts in the open.

`git commit -m "Drop npm"` runs no npm, and neither does `grep npm`, or a heredoc that is written to a file.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from sprag.shell.line import SHELLS, Command, arguments, parse, readings, text_of, walk, word_of

if TYPE_CHECKING:
    from tree_sitter import Node

Replacement = tuple[int, int, str]
_MOST_NESTING = 4
_PRINTERS = ("echo", "printf")
_SEARCHES = r"[ef]?grep|rg|ag|ack|git grep|sed|awk"
_COUNTS_AND_KINDS = re.compile(r"-[ABCmtTgf]|--(type|glob|include|exclude|exclude-dir|context|max-count|color)")
# For each command, the options whose value is a message or a pattern.
_TEXT_OPTIONS = {
    r"git (commit|tag|merge|stash|notes)|jj|hg": r"-[a-z]*?m|--message",
    r"git (log|show|diff|rev-list)": r"-[SG]|--grep",
    r"gh|glab": r"-[btmn]|--(body|title|message|notes|description|search)",
    r"find": r"-i?(name|path|regex)",
    _SEARCHES: r"-e|--regexp|--expression",
}
_LITERAL = ("word", "raw_string", "string_content", "ansi_c_string", "number")
_EXPANDED = ("command_substitution", "process_substitution", "simple_expansion", "expansion")


@lru_cache(maxsize=64)
def executed(line: str, depth: int = 0) -> str:
    parsed, replacements = parse(line), list[Replacement]()
    fed: list[str] = []
    for node in walk(parsed.syntax):
        if node.type == "comment":
            replacements.append((node.start_byte, node.end_byte, ""))
        elif node.type == "heredoc_body":
            kept = [text_of(part) for part in node.children if part.type == "command_substitution"]
            replacements.append((node.start_byte, node.end_byte, " ".join(kept) + "\n"))
        elif node.type == "command":
            replacements += _within(node, depth)
            fed += [executed(text, depth + 1) for text in _fed_to_a_shell(node)] if depth < _MOST_NESTING else []
        elif node.type == "herestring_redirect":
            replacements += [(part.start_byte, part.end_byte, "_") for part in _literals(node)]
    return "\n".join([*fed, replaced(line, replacements)])


def replaced(line: str, replacements: Sequence[Replacement]) -> str:
    """The line with other text in these ranges of bytes. One that lies in an earlier one is dropped."""
    data, pieces, position = line.encode(errors="replace"), [], 0
    for start, end, text in sorted(replacements, key=lambda it: (it[0], -it[1])):
        if start >= position:
            pieces += [data[position:start].decode(errors="replace"), text]
            position = end
    return "".join([*pieces, data[position:].decode(errors="replace")])


def _fed_to_a_shell(command: "Node") -> Iterator[str]:
    """If the command is a shell that runs its input, the texts that its pipeline and redirections give it."""
    inner = next(reversed(readings(command)), None)
    if not (inner and inner.program in SHELLS and inner.script is None):
        return
    if "-s" not in inner.words and set(inner.operands) - {"pipefail", "errexit", "nounset"}:
        return
    while command.parent and command.parent.type in ("pipeline", "redirected_statement", "heredoc_redirect", "list"):
        if command.parent.type == "list" and command.parent.end_byte != command.end_byte:
            break
        command = command.parent
    for node in walk(command):
        if node.type == "heredoc_body":
            yield text_of(node)
        elif node.type == "herestring_redirect":
            yield word_of(node.children[-1])
        elif node.type == "command" and (words := list(map(word_of, arguments(node))))[:1] in (["echo"], ["printf"]):
            yield " ".join(words[1:]).replace("\\n", "\n")


def _within(node: "Node", depth: int) -> Iterator[Replacement]:
    if not (commands := readings(node)):
        return
    command = commands[-1]
    parts = arguments(node)[-len(command.words) :]
    if command.script is not None and depth < _MOST_NESTING:
        script = executed(command.script, depth + 1)
        outer = [shlex.quote(script if word == command.script else word) for word in commands[0].words]
        yield node.start_byte, node.end_byte, f"{{ {' '.join(outer)} && ( {script}\n); }}"
        return
    for index, kept in _text_arguments(command):
        literals = list(_literals(parts[index]))
        for literal in literals:
            is_first = literal is literals[0] and literal.start_byte == parts[index].start_byte
            yield literal.start_byte, literal.end_byte, f"{kept if is_first else ''}_"


def _text_arguments(command: Command) -> Iterator[tuple[int, str]]:
    """The index of each word that is only text, with the option that it starts with, if any."""
    words, plain = command.words, command.plain
    if command.program in _PRINTERS:
        yield from ((index, "") for index in range(1, len(words)))
        return
    options = next((it for name, it in _TEXT_OPTIONS.items() if re.match(rf"({name}) ", plain)), None)
    found = []
    for index, (before, word) in enumerate(pairwise(words) if options else (), start=1):
        if re.fullmatch(str(options), before):
            found.append((index, ""))
        elif joined := re.match(rf"(?:(?=--)(?:{options})=|(?!--)(?:{options}))(?=.)", word, re.DOTALL):
            found += [] if re.fullmatch(str(options), word) else [(index, joined[0])]
    if re.match(rf"({_SEARCHES}) ", plain) and not found:
        start = words.index("grep", 1) + 1 if command.program == "git" else 1
        operands = (
            index
            for index in range(start, len(words))
            if not (words[index][:1] in ("", "-") or _COUNTS_AND_KINDS.fullmatch(words[index - 1]))
        )
        found = [(index, "") for index in operands][:1]
    yield from found


def _literals(node: "Node") -> Iterator["Node"]:
    if node.type in _LITERAL:
        yield node
    elif node.type not in _EXPANDED:
        for part in node.children:
            yield from _literals(part)


def commit_messages(line: str) -> Iterator[str]:
    """The message of each `git commit`, where the line itself gives all of it."""
    for node in walk(parse(line).syntax):
        commands = readings(node) if node.type == "command" else []
        if not (commands and commands[-1].plain.startswith("git commit ")):
            continue
        if any(word.startswith(("--fixup", "--squash")) for word in commands[-1].words):
            continue
        parts = arguments(node)[-len(commands[-1].words) :]
        texts = [_known_text(parts[index]) for index, _ in _text_arguments(commands[-1])]
        options = [kept for _, kept in _text_arguments(commands[-1])]
        if texts and None not in texts:
            yield "\n\n".join(str(text).removeprefix(kept) for text, kept in zip(texts, options, strict=True)).strip()


def _known_text(argument: "Node") -> str | None:
    """An argument's text, if it is literal or is the usual `"$(cat <<EOF ...)"`."""
    expanded = [node for node in walk(argument) if node.type in (*_EXPANDED, "ansi_c_string")]
    if not expanded:
        return word_of(argument)
    bodies = [node for node in walk(argument) if node.type == "heredoc_body"]
    return text_of(bodies[0]) if len(expanded) == 1 and bodies and text_of(argument).startswith('"$(cat <<') else None
