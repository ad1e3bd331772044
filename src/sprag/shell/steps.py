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
_ONLY_LOOKS = re.compile(
    r"(cat|less|head|tail|ls|wc|which|type|man|find|echo|printf|[ef]?grep|rg|sed|awk|touch|chmod|rm|mv|cp|cd|mkdir"
    r"|command -v|git (add|log|diff|show|grep))( |$)|.* --(help|version|collect-only|co|dry-run)( |$)"
)
_INSTALLS = re.compile(
    r"(pip[\d.x]*|uv( pip| tool)?|npm|pnpm|yarn|bun|brew|python[\d.]* -m pip) (install|add|i|show) +\S"
)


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
        return [command.plain for command in self.commands]

    @property
    def doings(self) -> list[str]:
        """The texts, if it does more than mention a program. Of `pip install pytest`, only the start counts."""
        inner = self.commands[-1]
        if inner.script is not None or any(map(_ONLY_LOOKS.match, self.texts)):
            return []
        if installs := _INSTALLS.match(inner.plain):
            return [inner.plain if inner.words[-1].startswith("-") else installs[0][:-1].strip()]
        return [*self.texts, " ".join(inner.words)]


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
    logic = _Logic(bool(re.search(r"\bset -\w*e", line)), bool(re.search(r"\bset [^;&\n]*o pipefail", line)))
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


@dataclass(frozen=True)
class _Logic:
    exits_on_error: bool
    pipefail: bool

    def implied(self, top: "Node") -> set[int]:
        """Where the commands start that must have succeeded, if this did."""
        found, pending = set(), [top]
        while pending:
            node = pending.pop()
            parts = [part for part in node.named_children if not (part.next_sibling and part.next_sibling.type == "&")]
            if node.type == "command":
                found.add(node.start_byte)
            elif node.type == "list":
                gives_up = re.fullmatch(r"false|exit [1-9]\d*", text_of(node.children[-1]))
                pending += parts if node.children[1].type == "&&" else parts[:1] if gives_up else []
            elif node.type == "redirected_statement":
                pending += parts[:1]
            elif node.type == "pipeline":
                pending += parts if self.pipefail else parts[-1:]
            elif node.type in _BLOCKS:
                pending += [part for part in parts if self.exits_on_error or part == node.named_children[-1]]
        return found

    def needed(self, node: "Node") -> Iterator[int]:
        while parent := node.parent:
            earlier = [part for part in parent.named_children if part.end_byte <= node.start_byte]
            is_chained = parent.type == "list" and parent.children[1].type == "&&"
            if is_chained or (parent.type in _BLOCKS and self.exits_on_error):
                yield from (start for part in earlier for start in self.implied(part))
            node = parent
