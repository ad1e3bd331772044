"""A check looks at an effect at some point of a run, and gives verdicts. To pass, it gives none."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from sprag.core.effects import Effect
from sprag.core.run import Run

HookPoint = Literal["before_tool", "after_tool", "after_edit", "before_commit", "before_stop"]
_OwnPoint = Literal["start", "rewrite", "after_interruption", "subagent_stop", "before_compaction", "after_compaction"]
Point = HookPoint | _OwnPoint
# The start of the permit for one call to break a rule.
RULE = "rule:"


@dataclass(frozen=True)
class Fail:
    """Refuse, with `text` for the model. After a call, `revert` takes back its changes: all, or those to `paths`."""

    text: str
    revert: bool = False
    paths: Collection[str] | None = None
    # A permit that a person could give. With it, the call is made again once it has been taken back.
    wanted: str = ""


@dataclass(frozen=True)
class Ask:
    """Let a person decide. `reason` completes "This needs approval, because". A yes gives the call the `permits`.

    If the answer is "always", and no other check asks, the permit `to_remember` is kept.
    """

    reason: str
    permits: tuple[str, ...] = ()
    to_remember: str = ""


@dataclass(frozen=True)
class Permit:
    """Let the call do something that the sandbox would otherwise stop."""

    permits: tuple[str, ...]


@dataclass(frozen=True)
class Rewrite:
    """Replace the call's `input` before it runs, or its `output` after."""

    input: dict[str, Any] | None = None
    output: str | None = None


@dataclass(frozen=True)
class Comment:
    """Add `text` to the call's result."""

    text: str


@dataclass(frozen=True)
class Halt:
    """Stop the run."""

    reason: str


Verdict = Fail | Ask | Permit | Rewrite | Comment | Halt


class Check:
    """Give `kind`, `points` and `judge`. Like a layer, a check holds settings only."""

    kind: ClassVar[str]
    # How often it may send the model back to work before the run is stopped.
    most_refusals = 5

    @property
    def points(self) -> Collection[Point]:
        raise NotImplementedError

    async def judge(self, run: Run, point: Point, effect: Effect) -> list[Verdict]:
        raise NotImplementedError

    async def prepare(self, run: Run) -> None:
        """Called when a run starts or resumes."""

    def reads(self, run: Run, path: str) -> bool:
        """Whether it needs this file's text in `effect.files`."""
        return False

    @property
    def can_wait(self) -> bool:
        """Whether, after several edits in one reply, it need only see the last state."""
        return False

    def vouches(self, run: Run) -> bool:
        """Whether its silence at a stop means that the work has been checked."""
        return True

    def names(self) -> list[str]:
        """The names by which `without` leaves it out."""
        return [self.kind]

    def without(self, names: Collection[str]) -> Self | None:
        return self if set(self.names()).isdisjoint(names) else None
