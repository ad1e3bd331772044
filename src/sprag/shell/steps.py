"""The steps of a line of shell, and what its exit status says of each. `pytest | tail` hides how pytest ended."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from sprag.shell.executed import executed, replaced
from sprag.shell.line import Command, parse, readings, text_of, walk

if TYPE_CHECKING:
    from tree_sitter import Node

_BLOCKS = ("program", "subshell", "compound_statement")
_PACKAGE_MANAGERS = ("npm", "pnpm", "yarn", "bun", "pip", "pip3", "uv", "poetry", "cargo")
_ONLY_EXPLAINS = re.compile(r".* (-h|--(help|version|collect-only|co|fixtures|dry-run|list))( |$)")
_LAUNCHES = re.compile(
    r"\S+ (.* )?(run|exec|develop) "
    r"|(\S*/)?(python[\d.]*|node|deno|tsx|ruby|perl|php|java|bash|sh|zsh|source|\.) (?!-[ce] )"
    r"|(\S*/)?(npm|pnpm|yarn|bun|make|just|task|mise|rake|cargo|go|mvnw?|gradlew?|tox|nox|poe|dotnet|mix|composer"
    r"|swift|dart|flutter|bazel|turbo|nx|moon|hatch) "
)
_MANAGES_PACKAGES = re.compile(r"(\S+ ){1,3}(install|add|i|remove|uninstall|show|get|why) ")


@dataclass(frozen=True)
class Step:
    """One command, as each of its `commands`: with its wrappers, then without. `start` and `end` count bytes.

    If it `decides`, the line exits 0 only when it has succeeded. It runs only if the steps that start at `needs` did.
    """

    commands: Sequence[Command]
    start: int
    end: int
    decides: bool
    needs: frozenset[int]

    @property
    def texts(self) -> list[str]:
        """Each command as it is usually written. A package manager's comes without its first options too."""
        inner = self.commands[-1]
        has_options = inner.program in _PACKAGE_MANAGERS and inner.plain.startswith(f"{inner.program} -")
        return [*(command.plain for command in self.commands), *(inner.readings if has_options else ())]

    @property
    def doings(self) -> list[str]:
        """The texts, unless it only explains itself or hands over a script."""
        inner = self.commands[-1]
        if inner.script is not None or _ONLY_EXPLAINS.match(inner.plain):
            return []
        return list(dict.fromkeys([*self.texts, " ".join(inner.words)]))


def is_run_by(command: str, position: int) -> bool:
    """Whether a command runs what it names there. `uv run pytest` runs pytest, and `cat pytest.ini` doesn't."""
    if " " not in command[:position]:
        return True
    return bool(_LAUNCHES.match(command)) and not _MANAGES_PACKAGES.match(command[: position + 1])


@dataclass(frozen=True)
class Steps:
    """The `steps` of the `line` as it is executed."""

    line: str
    steps: Sequence[Step]

    def without(self, steps: Sequence[Step]) -> str:
        """The line less those steps, and less what their output is piped or redirected to."""
        return replaced(self.line, [(step.start, step.end, ":") for step in steps])

    def after(self, step: Step) -> str:
        return ":" + self.line.encode(errors="replace")[step.end :].decode(errors="replace")

    def before(self, step: Step) -> str:
        return self.line.encode(errors="replace")[: step.start].decode(errors="replace") + ":"


@lru_cache(maxsize=64)
def steps_of(line: str) -> Steps:
    line = executed(line)
    syntax = parse(line).syntax
    exits_on_error = re.search(r"\b(set|bash|sh) -[a-z]*e", line) and not re.search(r"\bset \+", line)
    logic = _Logic(bool(exits_on_error), bool(re.search(r" -[a-z]*o pipefail", line)))
    deciding = logic.implied(syntax)
    steps = [
        Step(commands, node.start_byte, _end(node), node.start_byte in deciding, frozenset(logic.needed(node)))
        for node in walk(syntax)
        if node.type == "command" and (commands := readings(node))
    ]
    return Steps(line, steps)


def _end(node: "Node") -> int:
    while node.parent and (
        node.parent.type in ("pipeline", "redirected_statement")
        or (node.parent.type == "list" and node.parent.end_byte == node.end_byte)
    ):
        node = node.parent
    return node.end_byte


def _gives_up(chain: "Node") -> bool:
    return chain.children[1].type == "||" and bool(re.search(r"\bexit [1-9]\d*[;\s}]*$", text_of(chain.children[-1])))


@dataclass(frozen=True)
class _Logic:
    exits_on_error: bool
    pipefail: bool

    def stops_at(self, statement: "Node") -> bool:
        """Whether the shell exits if this fails. `set -e` doesn't hold on the left of `&&`."""
        return _gives_up(statement) if statement.type == "list" else self.exits_on_error

    def implied(self, top: "Node") -> set[int]:
        """Where the commands start that must have succeeded, if this did."""
        found, pending = set(), [top]
        while pending:
            node = pending.pop()
            parts = [part for part in node.named_children if not (part.next_sibling and part.next_sibling.type == "&")]
            if node.type == "command":
                found.add(node.start_byte)
            elif node.type == "list":
                gives_up = _gives_up(node)
                pending += parts if node.children[1].type == "&&" else parts[:1] if gives_up else []
            elif node.type == "for_statement":
                pending += [it for it in parts[-1].named_children if self.stops_at(it)]
            elif node.type == "redirected_statement":
                pending += parts[:1]
            elif node.type == "pipeline":
                pending += parts if self.pipefail else parts[-1:]
            elif node.type in _BLOCKS:
                pending += [part for part in parts if self.stops_at(part) or part == node.named_children[-1]]
        return found

    def needed(self, node: "Node") -> Iterator[int]:
        while parent := node.parent:
            earlier = [part for part in parent.named_children if part.end_byte <= node.start_byte]
            is_chained = parent.type == "list" and parent.children[1].type == "&&"
            for part in earlier:
                if is_chained or (parent.type in _BLOCKS and self.stops_at(part)):
                    yield from self.implied(part)
            node = parent
